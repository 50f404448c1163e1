"""Two repairs to DTensor that `mixing` cannot make: `.data =`, and the check of GradScaler.

They apply only to DTensors on a mesh that shardwise shards over.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._engine.grid import is_partial
from shardwise._engine.unit import weight_of
from shardwise._hooks import growth
from shardwise._hooks.meshes import is_offloaded, use_of

_plain: Any = torch.Tensor


def _set_data(tensor: DTensor, value: Any) -> None:
    """`tensor.data = value` leaves a DTensor's local tensor as it was."""
    weight = weight_of(tensor)
    if use_of(tensor) is None:
        return _plain.data.__set__(tensor, value)
    with _private.hidden():
        if isinstance(value, DTensor):
            value = _private.like(value, _private.local(value))
        else:
            value = DTensor.from_local(value.detach(), tensor.device_mesh, run_check=False)
        if weight is not None:
            weight.unit.runtime.invalidate(weight.unit)
            if value.shape != tensor.shape:
                return growth.replace(weight, value.full_tensor())
        if value.shape == tensor.shape and not is_partial(tensor):
            value = value.redistribute(placements=tensor.placements)
            value = _private.like(tensor, _private.local(value).contiguous())
        _plain.data.__set__(tensor, value)
        _private.replace_local(tensor, value)


def _checking_all_ranks(original: Callable[..., None]) -> Callable[..., None]:
    """Torch shares an overflow only if the first gradient is sharded, and refuses plain ones."""

    def check(op: Any, args: Any, kwargs: Any) -> None:
        grads, found, scale = args
        grids = dict.fromkeys(use.grid for use in map(use_of, grads) if use is not None)
        if not grids:
            return original(op, args, kwargs)
        if any(map(is_offloaded, grads)):
            # The scaler has asked for `found` and `scale` on the host, and not waited for them.
            torch.accelerator.current_stream().synchronize()
        parts = [_private.local(each) if isinstance(each, DTensor) else each for each in grads]
        op(parts, found, scale)
        for grid in grids:
            found.copy_(grid.stacked(found, "the check for overflows").amax(0))
        others = (each for each in grads if isinstance(each, DTensor) and use_of(each) is None)
        for mesh in dict.fromkeys(each.device_mesh for each in others):
            for axis in range(mesh.ndim):
                dist.all_reduce(found, dist.ReduceOp.MAX, mesh.get_group(axis))

    return check


@functools.cache
def watch() -> None:
    kind: Any = DTensor
    kind.data = property(_plain.data.__get__, _set_data)
    _private.wrap_overflow_check(_checking_all_ranks)
