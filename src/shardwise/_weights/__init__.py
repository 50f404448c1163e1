"""A sharded weight and its unit, and the tensors that stand for it. Nothing here runs a pass."""
