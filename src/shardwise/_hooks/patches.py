"""The changes that shardwise makes to torch, or to Python, for the whole process.

`import shardwise` makes none. Each group is installed once, by the first call that needs it, and
stays. `docs/architecture.md` lists them, together with those to signals and to transformers.
"""

import functools
import gc
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shardwise import _private
from shardwise._deferred import recording
from shardwise._eager import plain_tensors
from shardwise._hooks import backward, optimizers, saving, unaveraged
from shardwise._modules import late_parameters, weak_methods
from shardwise._transforms.precision import late_casts, master_weights
from shardwise._weights.shard_tensor import ShardTensor

_tensor: Any = Tensor


@functools.cache
def for_sharding() -> None:
    # A backward runs on the calling thread, once its graph has been checked.
    _private.wrap_backward(backward.around)
    _private.guard_unpack_hooks()

    # Optimizers follow sharded parameters, reduce what was put off, and may use foreach kernels.
    register_optimizer_step_pre_hook(optimizers.before_step)
    register_optimizer_step_post_hook(optimizers.after_step)
    _private.wrap_steps(optimizers.around_step)
    _private.allow_foreach(ShardTensor)

    # Edits through `.data` and `.numpy()` are noticed.
    _tensor.data, _tensor.numpy = plain_tensors.DataAttribute(), plain_tensors.NumpyAttribute()

    torch.save = saving.reading_ahead(torch.save)

    # Safetensors and Accelerate write a tensor's memory, so they are given full tensors.
    if importlib.util.find_spec("safetensors") is not None:
        writer = importlib.import_module("safetensors.torch")
        for name in ("_flatten", "_flatten_as_ptr", "_remove_duplicate_names"):
            if (function := getattr(writer, name, None)) is not None:
                setattr(writer, name, saving.given_full_tensors(function, in_place="names" in name))
    if (other := sys.modules.get("accelerate.utils.other")) is not None:
        name = "clean_state_dict_for_safetensors"
        setattr(other, name, saving.given_full_tensors(getattr(other, name)))

    # Parameters that are added to a sharded model are noticed.
    register_module_parameter_registration_hook(late_parameters.on_registration)
    register_module_module_registration_hook(late_parameters.on_registration)

    # DDP around a sharded model is refused.
    register_module_module_registration_hook(unaveraged.refuse_ddp)

    # `del model` frees its memory at once, although its wrapped methods refer to it.
    if not hasattr(nn.Module, "__del__"):
        nn.Module.__del__ = weak_methods.finalize  # type: ignore[attr-defined]
        gc.callbacks.append(weak_methods.around_collection)


@functools.cache
def for_new_submodules(hook: Callable[[nn.Module, str, Any], None]) -> None:
    """`shard` notices a module that is built around its model, and `shardwise.hf` one in DDP."""
    register_module_module_registration_hook(hook)


@functools.cache
def for_mixed_precision() -> None:
    # A recomputation casts as its forward did.
    _private.wrap_backward(late_casts.around_backward)

    # Optimizer state follows a weight that gets an fp32 shard.
    register_optimizer_step_pre_hook(master_weights.before_step)
    Optimizer.load_state_dict = master_weights.around_load_state_dict(Optimizer.load_state_dict)  # type: ignore[method-assign]


def for_model_parallelism(mesh: DeviceMesh) -> None:
    """DTensor leaves each rank its own random seed."""
    _private.keep_seeds_apart(mesh)


@functools.cache
def for_deferred_init() -> None:
    _private.wrap_trunc_normal(recording.around_trunc_normal)


@functools.cache
def for_xla(mark_state: Callable[..., None]) -> None:
    """Optimizer state is sharded as its parameter is."""
    register_optimizer_step_pre_hook(mark_state)
    register_optimizer_step_post_hook(mark_state)
