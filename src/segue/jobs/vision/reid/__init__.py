"""Re-identification: finding the same identity in other pictures."""
