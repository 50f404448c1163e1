"""Tensor file formats, and partial reads from them. Nothing here knows about ranks."""
