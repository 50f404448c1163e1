"""Fully sharded training on XLA devices, through SPMD: we mark tensors, and XLA does the rest.

    torch_xla.runtime.use_spmd()
    model = shardwise.xla.shard(MyModel(), precision="bf16")

`shardwise.clip_grad_norm_`, `save`, `load` and `export` take such a model too.
"""

from shardwise.xla._shard import shard
from shardwise.xla._wrapper import SpmdFullyShardedDataParallel

__all__ = ["SpmdFullyShardedDataParallel", "shard"]
