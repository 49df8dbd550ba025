"""Small helpers that know nothing of configs, runs or training."""
