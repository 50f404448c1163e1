"""Weights in and out: `from_pretrained`, `save`, `load` and `export`."""
