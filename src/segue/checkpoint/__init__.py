"""State on disk as safetensors and JSON: checksummed, committed by rename, and never a pickle."""
