"""An optimizer's elementwise operations, straight on shards and without DTensor's dispatch."""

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
    """`NotImplemented`, unless the work is elementwise and pairs up equal layouts."""
    is_fused = name.startswith("_fused_")
    if torch.is_grad_enabled() or not args or "out" in kwargs:
        return NotImplemented
    is_list = isinstance(args[0], (list, tuple))
    first = args[0] if is_list else args[:1]
    if not (operations.is_elementwise(name) or (is_fused and is_list)) or not _are_plain(first):
        return NotImplemented
    own = [_local(each, first, is_list) for each in args]
    named = {key: _local(each, first, is_list) for key, each in kwargs.items()}
    if any(each is NotImplemented for each in (*own, *named.values())):
        return NotImplemented
    before = None if is_list else _private.version(own[0])
    result = func(*own, **named)
    # Not every edit shows in the name: `silu(x, inplace=True)`.
    if is_in_place(name) or (not is_list and _private.version(own[0]) != before):
        torch.autograd.graph.increment_version(first)
        for unit in {weight.unit for weight in map(weight_of, first) if weight is not None}:
            unit.runtime.invalidate(unit)
        return None if is_fused else args[0]
    if is_list:
        return tuple(map(_private.like, first, result))
    if result is own[0]:
        return args[0]
    # A conjugate is a view, and `equal` gives no tensor.
    is_new = type(result) is Tensor and not _private.is_view(result)
    return _private.like(args[0], result) if is_new else NotImplemented


def _are_plain(tensors: Any) -> bool:
    """Whether they are on our meshes, and each is a shard or a copy with memory of its own."""
    if not tensors or any(type(each) is not DTensor or each.is_meta for each in tensors):
        return False
    layouts = {(id(each.device_mesh), each.placements): each for each in tensors}.values()
    if any(use_of(each) is None or is_partial(each) for each in layouts):
        return False
    return not (any(map(wholes.is_whole, layouts)) and any(map(wholes.is_view, tensors)))


def _is_spread(value: Any) -> bool:
    """Whether it is more than a number or a plain scalar, such as a count of steps."""
    return isinstance(value, Tensor) and (type(value) is not Tensor or value.dim() > 0)


def _local(value: Any, first: Any, is_list: bool) -> Any:
    if isinstance(value, (list, tuple)):
        if not any(map(_is_spread, value)):
            return value
        if len(value) == len(first) and all(map(_private.is_laid_out_as, value, first)):
            return [_private.local(each) for each in value]
    elif not _is_spread(value):
        return value
    elif not is_list and _private.is_laid_out_as(value, first[0]):
        return _private.local(value)
    return NotImplemented
