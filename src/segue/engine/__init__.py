"""The loop, the step and evaluation. They work on built objects, and know neither configs nor files."""
