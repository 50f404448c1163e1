"""The device that the tests' ranks compute on, and the backend that connects them.

`SHARDWISE_TEST_DEVICE` is `cpu`, `cuda`, or `sim` for the simulated device. Each rank then has a
card of its own, unless `SHARDWISE_TEST_BACKEND=gloo` has all of them share the first.
"""

import os

import torch
import torch.distributed as dist

DEVICE = os.environ.get("SHARDWISE_TEST_DEVICE", "cpu")
BACKEND = os.environ.get("SHARDWISE_TEST_BACKEND", dist.Backend.default_device_backend_map[DEVICE])
IS_SIMULATED = DEVICE == "sim"


def most_ranks():
    return 4 if BACKEND == "gloo" else min(torch.get_device_module(DEVICE).device_count(), 4)


def take_device(rank):
    """Returns the backend for the default process group."""
    if DEVICE == "cpu":
        return "gloo"
    torch.accelerator.set_device_index(0 if BACKEND == "gloo" else rank)
    torch.backends.cudnn.allow_tf32 = False
    return "gloo" if BACKEND == "gloo" else f"cpu:gloo,{DEVICE}:{BACKEND}"


def before_test():
    if DEVICE != "cpu":
        torch.set_default_device(DEVICE)


def after_test():
    if IS_SIMULATED:
        torch.sim.synchronize()  # Uploads are checked as they land.
        races = torch.sim.races()
        assert not races, "\n".join([f"{len(races)} races, of which the first are:", *races[:10]])
