"""Parameters and what changes them: patterns, freezing, groups, optimizers, schedules and averages."""
