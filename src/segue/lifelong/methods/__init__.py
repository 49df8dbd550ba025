"""Built-in methods against forgetting."""
