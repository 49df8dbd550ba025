"""Runs: stages in order, their folder, and the commands that are built on them."""
