"""`segue predict` and `segue.load`."""
