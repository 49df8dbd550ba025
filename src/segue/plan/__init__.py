"""Decides what is to be trained, resumed or reused, by comparing each stage's identity with the run folder's."""
