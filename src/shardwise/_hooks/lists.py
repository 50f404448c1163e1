"""An optimizer's operations on lists of shards, without DTensor's dispatch for each tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._engine.grid import is_partial
from shardwise._engine.lazy import is_in_place
from shardwise._engine.unit import weight_of
from shardwise._hooks import operations, wholes
from shardwise._hooks.meshes import use_of


def on_shards(func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    """`NotImplemented`, unless the work is elementwise and the lists pair up equal layouts."""
    is_fused = name.startswith("_fused_")
    if torch.is_grad_enabled() or not (is_fused or operations.is_elementwise(name)):
        return NotImplemented
    first = args[0] if args and isinstance(args[0], (list, tuple)) else ()
    if not first or not all(type(each) is DTensor for each in first) or not _are_plain(first):
        return NotImplemented
    own = [_local(each, first) for each in args]
    named = {key: _local(each, first) for key, each in kwargs.items()}
    if any(each is NotImplemented for each in (*own, *named.values())):
        return NotImplemented
    results = func(*own, **named)
    if not is_in_place(name):
        return tuple(map(_private.like, first, results))
    torch.autograd.graph.increment_version(first)
    for unit in {weight.unit for weight in map(weight_of, first) if weight is not None}:
        unit.runtime.invalidate(unit)
    return None if is_fused else first


def _are_plain(tensors: Any) -> bool:
    """Whether they are on our meshes, and each is a shard or a copy with memory of its own."""
    layouts = {(id(each.device_mesh), each.placements): each for each in tensors}.values()
    if any(use_of(each) is None or is_partial(each) for each in layouts):
        return False
    return not (any(map(wholes.is_whole, layouts)) and any(map(wholes.is_view, tensors)))


def _is_spread(value: Any) -> bool:
    """Whether it is more than a number or a plain scalar, such as a count of steps."""
    return isinstance(value, Tensor) and (type(value) is not Tensor or value.dim() > 0)


def _local(value: Any, first: Any) -> Any:
    if not isinstance(value, (list, tuple)):
        return NotImplemented if _is_spread(value) else value
    if not any(map(_is_spread, value)):
        return value
    if len(value) != len(first) or not all(map(_private.is_laid_out_as, value, first)):
        return NotImplemented
    return [_private.local(each) for each in value]
