"""Tensor parallelism, on torch's `ParallelStyle`s. Start reading at `parallelism.py`."""
