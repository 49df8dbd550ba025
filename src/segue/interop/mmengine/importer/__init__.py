"""Translates an OpenMMLab config into a Segue config."""
