"""`segue verify`."""
