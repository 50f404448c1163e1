"""Kinds of model parallelism, a folder each. CONTRIBUTING.md says how to add one."""
