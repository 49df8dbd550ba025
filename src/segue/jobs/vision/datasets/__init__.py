"""Datasets of images and clips."""
