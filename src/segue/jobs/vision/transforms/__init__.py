"""Batch transforms for images, with a random draw for each sample."""
