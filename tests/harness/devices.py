"""The device that the tests' ranks compute on, and the backend that connects them.

`SHARDWISE_TEST_DEVICE` is `cpu`, `cuda`, or `sim` for the simulated device. Each rank then has a
card of its own, unless `SHARDWISE_TEST_BACKEND=gloo` has all of them share the first.
"""

import os

import torch
import torch.distributed as dist

from shardwise import _private
from shardwise._spec import layout

DEVICE = os.environ.get("SHARDWISE_TEST_DEVICE", "cpu")
BACKEND = os.environ.get("SHARDWISE_TEST_BACKEND", dist.Backend.default_device_backend_map[DEVICE])
IS_SIMULATED = DEVICE == "sim"

_collectives = torch.library.Library("_c10d_functional", "IMPL")


def cards():
    return torch.get_device_module(DEVICE).device_count()


def most_ranks():
    return 4 if BACKEND == "gloo" else min(cards(), 4)


def take_device(rank):
    """Returns the backend for the default process group."""
    if DEVICE == "cpu":
        return "gloo"
    torch.accelerator.set_device_index(0 if BACKEND == "gloo" else rank)
    torch.backends.cudnn.allow_tf32 = False
    if BACKEND == "gloo":
        key = torch._C._dispatch_key_for_device(DEVICE)
        _collectives.impl("all_gather_into_tensor", _all_gather, key)
    return f"cpu:gloo,{DEVICE}:{BACKEND}"


def _all_gather(piece, ranks, group):
    """DTensor's own is a coalesced one, on which gloo crashes if the tensors are on a GPU."""
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)
    whole = piece.new_empty(ranks * len(piece), *piece.shape[1:])
    _private.all_gather(whole, piece.contiguous(), group).wait()
    return whole


def before_test(module):
    if DEVICE != "cpu" and most_ranks() == 1:
        layout.has_peers = lambda ranks: True  # So that the one rank there is goes through NCCL.
    if DEVICE != "cpu":
        # These build their models and batches on the host, as users do.
        is_like_users = module.startswith(("tests.hf.", "tests.device."))
        torch.set_default_device(None if is_like_users else DEVICE)


def after_test():
    if IS_SIMULATED:
        torch.sim.synchronize()  # Uploads are checked as they land.
        races = torch.sim.races()
        assert not races, "\n".join([f"{len(races)} races, of which the first are:", *races[:10]])
