"""Using a trained run: scoring, predicting and exporting."""
