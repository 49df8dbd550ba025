"""OpenMMLab: an importer for its configs, and adapters that run its parts."""
