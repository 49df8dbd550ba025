"""The run folder: its layout, records, logs and lock. Nothing here imports torch."""
