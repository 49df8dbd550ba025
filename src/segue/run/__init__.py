"""Drives a plan's stages: `api` loads the config, `runner` goes through the stages, and `stage` through the steps."""
