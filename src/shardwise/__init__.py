"""Fully sharded training for PyTorch: any model, as in one process, from one line.

import shardwise as sw                  # torchrun --nproc-per-node 8 train.py

model = sw.shard(MyModel(), precision="bf16")
"""

from shardwise import _torch_check  # noqa: F401  (first, before any other module needs torch)
from shardwise._api.clip import clip_grad_norm_
from shardwise._api.contexts import join, no_sync
from shardwise._api.cross_entropy import linear_cross_entropy
from shardwise._api.deferred import deferred_init
from shardwise._api.gathered import gathered
from shardwise._api.memory import memory
from shardwise._api.shard import shard
from shardwise._api.state import full_state_dict
from shardwise._api.stats import stats
from shardwise._checkpoint.checkpointer import Checkpointer
from shardwise._checkpoint.export import export
from shardwise._checkpoint.iterating import iter_weights
from shardwise._checkpoint.load import load
from shardwise._checkpoint.pretrained import from_pretrained
from shardwise._checkpoint.save import save
from shardwise._optim.muon import Muon
from shardwise._options import Precision
from shardwise._parallel.context.attention import context_attention
from shardwise._parallel.expert.parallelism import mark_experts
from shardwise._planner.plan import plan
from shardwise._setup.world import mesh

__all__ = [
    "Checkpointer",
    "Muon",
    "Precision",
    "clip_grad_norm_",
    "context_attention",
    "deferred_init",
    "export",
    "from_pretrained",
    "full_state_dict",
    "gathered",
    "iter_weights",
    "join",
    "linear_cross_entropy",
    "load",
    "mark_experts",
    "memory",
    "mesh",
    "no_sync",
    "plan",
    "save",
    "shard",
    "stats",
]
