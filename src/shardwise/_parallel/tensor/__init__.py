"""Tensor parallelism, on torch's `ParallelStyle`s."""
