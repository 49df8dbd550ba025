"""Streams: the batches of a split from a given position, the same for any number of workers and processes."""
