"""Repairs for what plain tensors do and DTensors drop in silence.

They apply only to DTensors on a mesh that shardwise shards over.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._engine.lending import shard_of
from shardwise._engine.unit import weight_of
from shardwise._hooks.meshes import use_of

_plain: Any = torch.Tensor


def _is_ours(tensor: Any) -> bool:
    return type(tensor) in (DTensor, _Copy) and use_of(tensor) is not None


def _whole(value: Any) -> Any:
    return value.full_tensor() if isinstance(value, DTensor) else value


def _set_data(tensor: DTensor, value: Tensor) -> None:
    """`parameter.data = value` leaves a DTensor's local tensor as it was."""
    weight = weight_of(tensor)
    if weight is None:
        return _plain.data.__set__(tensor, value)
    if value.shape != weight.split.shape:
        raise RuntimeError(
            f"{weight.name} is sharded, so `.data = ` cannot change its shape from "
            f"{list(weight.split.shape)} to {list(value.shape)}. Assign a new nn.Parameter."
        )
    weight.unit.runtime.invalidate(weight.unit)
    with _private.hidden():
        if isinstance(value, DTensor):
            value = _private.like(value, _private.local(value))
            value = value.redistribute(placements=tensor.placements)
            value = _private.like(tensor, _private.local(value).contiguous())
        else:
            value = shard_of(weight, value)
        _plain.data.__set__(tensor, value)
        _private.replace_local(tensor, value)


def _set_item(tensor: DTensor, index: Any, value: Any) -> None:
    """`tensor[index] = value` writes into a gathered copy, or has no rule."""
    if not _is_ours(tensor) or (torch.is_grad_enabled() and tensor.requires_grad):
        return _plain.__setitem__(tensor, index, value)
    with _private.hidden():
        full = tensor.full_tensor().clone()
        full[_private.map_leaves(_whole, index)] = _whole(value)
        new = DTensor.from_local(full, tensor.device_mesh, run_check=False)
        if any(each.is_partial() for each in tensor.placements):
            _private.local(tensor).copy_(full)  # The parts of an unreduced gradient are averaged.
        else:
            _plain.copy_(tensor, new.redistribute(placements=tensor.placements))
    if type(tensor) is _Copy:
        tensor.write_through()


class _Copy(DTensor):
    """What indexing a sharded dim gives. It would be a view in one process, so edits go back."""

    source: tuple[DTensor, Any]

    def write_through(self) -> None:
        with _private.no_torch_function():
            tensor, index = self.source
            _set_item(tensor, index, _private.like(self, _private.local(self)))

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = (args, kwargs or {})
        copies: list[Any] = [each for each in _private.leaves_of(given) if type(each) is cls]
        with _private.no_subclass_torch_function(), _private.plain_as_replicated():
            before = [_private.version(each) for each in copies]
            for each in copies:
                each.__class__ = DTensor
            try:
                result = func(*args, **given[1])
            finally:
                for each in copies:
                    each.__class__ = cls
            for each, version in zip(copies, before, strict=True):
                if _private.version(each) != version:
                    each.write_through()
        if type(result) is DTensor and func in (_plain.data.__get__, _plain.detach):
            _link(result, *copies[0].source)
        return result


def _link(part: DTensor, tensor: Tensor, index: Any) -> None:
    vars(part)["source"] = (tensor, index)
    part.__class__ = _Copy


def _is_basic(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(each is None or each is ... or type(each) in (int, slice) for each in parts)


def _get_item(tensor: DTensor, index: Any) -> Tensor:
    if not _is_ours(tensor):
        return _plain.__getitem__(tensor, index)
    with _private.no_subclass_torch_function(), _private.plain_as_replicated():
        plain = _private.like(tensor, _private.local(tensor)) if type(tensor) is _Copy else tensor
        part = _plain.__getitem__(plain, index)
        if _is_basic(index) and (type(tensor) is _Copy or _is_copied(tensor, part)):
            _link(part, tensor if type(tensor) is _Copy else tensor.detach(), index)
    return part


def _is_copied(tensor: DTensor, part: DTensor) -> bool:
    return [type(each) for each in part.placements] != [type(each) for each in tensor.placements]


def _checking_all_ranks(original: Callable[..., None]) -> Callable[..., None]:
    """Torch shares an overflow only if the first gradient is sharded, and refuses plain ones."""

    def check(op: Any, args: Any, kwargs: Any) -> None:
        grads, found, scale = args
        meshes = dict.fromkeys(each.device_mesh for each in grads if isinstance(each, DTensor))
        if not any(map(use_of, grads)):
            return original(op, args, kwargs)
        op(
            [_private.local(each) if isinstance(each, DTensor) else each for each in grads],
            found,
            scale,
        )
        for mesh in meshes:
            dist.all_reduce(found, dist.ReduceOp.MAX, mesh.get_group())

    return check


@functools.cache
def watch() -> None:
    kind: Any = DTensor
    kind.data = property(_plain.data.__get__, _set_data)
    kind.__setitem__, kind.__getitem__ = _set_item, _get_item
    _private.wrap_overflow_check(_checking_all_ranks)
