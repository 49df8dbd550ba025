"""What changes parameters: optimizers with their schedules, freezing, and weight averages."""
