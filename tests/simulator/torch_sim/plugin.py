"""Telling torch of the device and its backend."""

import atexit
import functools
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torch_sim.build import native


def _backend(group, options):
    gloo = dist.ProcessGroupGloo(group.store, group.group_rank, group.group_size, group.timeout)
    options = options or native.Options()
    options._timeout = group.timeout
    return native.Backend(gloo, options)


def _with_gloo_on_device(new_group):
    """Gloo takes CUDA tensors, and knows no other device."""

    @functools.wraps(new_group)
    def new_group_for_device(*args, **kwargs):
        group, store = new_group(*args, **kwargs)
        device = torch.device("sim")
        if isinstance(group, dist.ProcessGroup) and device in group._device_types:
            gloo = group._get_backend(device)
            if isinstance(gloo, dist.ProcessGroupGloo):
                name, backend = group.group_name, native.Backend(gloo, None)
                group._register_backend(device, group.BackendType.CUSTOM, backend)
                group._set_group_name(name)
        return group, store

    return new_group_for_device


def _fail_on_races():
    """So that a program which a test launches fails too."""
    if races := native.races():
        print("Races on the simulated device:", *races[:20], sep="\n", file=sys.stderr, flush=True)
        os._exit(1)


def register():
    torch.utils.rename_privateuse1_backend("sim")
    from torch_sim import api

    torch._register_device_module("sim", api)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    dist.Backend.register_backend("simccl", _backend, extended_api=True, devices=["sim"])
    dist.Backend.default_device_backend_map["sim"] = "simccl"
    dist.Backend.backend_capability["gloo"].append("sim")
    c10d._new_process_group_helper = _with_gloo_on_device(c10d._new_process_group_helper)
    atexit.register(_fail_on_races)
