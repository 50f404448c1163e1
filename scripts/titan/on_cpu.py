"""Importing this lets torchtitan 0.3.0 run on a CPU. Both engines get the same changes."""

import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torchtitan.tools import utils

# It takes the device for CUDA where it finds none, and asks it for its name and its memory.
utils.device_type = "cpu"
utils.device_module = SimpleNamespace(
    set_device=torch.cpu.set_device,
    device_count=torch.cpu.device_count,
    synchronize=torch.cpu.synchronize,
    current_device=lambda: 0,
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: SimpleNamespace(total_memory=1),
    memory_stats=lambda device: {},
    reset_peak_memory_stats=lambda: None,
    empty_cache=lambda: None,
)

# It imports these Triton kernels even where it does not use them. Calling one raises.
sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = type(
    "Kernels", (), {"__getattr__": lambda self, name: _missing(name)}
)()


def _missing(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return mock.Mock(side_effect=RuntimeError(f"{name} needs Triton and a GPU."))


# torch 2.13 has this function under a private name.
if not hasattr(dist, "set_timeout"):
    dist.set_timeout = dist.distributed_c10d._set_pg_timeout


# torchtitan has FSDP2 divide gradients by 1, for which FSDP2 picks a reduction that gloo lacks.
def _sum_gradients(model):
    _disable_division(model)
    for module in model.modules():
        if isinstance(module, fsdp.FSDPModule):
            module.set_force_sum_reduction_for_comms(True)


fsdp = importlib.import_module("torchtitan.distributed.fsdp")  # It reads the device, set above.
_disable_division = fsdp.disable_fsdp_gradient_division
fsdp.disable_fsdp_gradient_division = _sum_gradients


def use_sdpa(model):
    """FlexAttention has no backward on a CPU, so this selects torchtitan's other attention."""
    from torchtitan.models.common.attention import ScaledDotProductAttention

    for layer in model.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
