"""Where and how a stage runs: device, precision, processes and signals."""
