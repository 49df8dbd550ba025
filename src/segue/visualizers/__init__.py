"""Built-in visualizers. Each draws the first batch of an evaluation."""
