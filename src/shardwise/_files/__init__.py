"""Tensors in files: the formats, and reading parts of them. Nothing here knows of ranks."""
