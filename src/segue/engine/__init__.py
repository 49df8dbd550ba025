"""The loop, the step and evaluation. Nothing here touches a file."""
