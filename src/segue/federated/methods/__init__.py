"""Built-in federated methods."""
