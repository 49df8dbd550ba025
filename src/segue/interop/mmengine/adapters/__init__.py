"""OpenMMLab's parts as Segue components. `segue.mmengine` is their public name."""
