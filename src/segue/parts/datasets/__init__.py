"""Datasets of arrays, and datasets made of others."""
