"""Telling which unsharded weight a tensor is a view of, and keeping that weight's buffer in use."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils import dlpack

from shardwise import _private
from shardwise._comm.pool import Lease
from shardwise._weights.unit import ShardedWeight

T = TypeVar("T")
_DLPACK_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Origin(NamedTuple):
    """Attached to the storage of an unsharded weight, and so seen through every view of it."""

    weight: ShardedWeight
    leaf: int
    """Which of the plain tensors inside the weight this is, if the weight is a tensor subclass."""
    version: int
    """The shard's version counter at the all-gather."""


def leased(views: Sequence[Tensor | None], lease: Lease) -> list[Tensor]:
    """Each view of a pooled buffer under a storage of its own, which tells it from its neighbours.

    The buffer stays out of the pool for as long as anything points into such a storage.
    """
    found = []
    for view in views:
        if view is None:
            continue
        if view.dtype in _DLPACK_DTYPES and view.numel():
            tensor = _private.from_capsule(dlpack.to_dlpack(view))  # The quickest way.
        else:
            start = view.storage_offset() * view.itemsize
            own = view.untyped_storage()[start : start + view.nbytes]
            tensor = view.new_empty(0).set_(own).view(view.shape)
        tensor.untyped_storage().shardwise_lease = lease  # type: ignore[attr-defined]
        found.append(tensor)
    return found


def mark(
    tensors: Sequence[Tensor], weights: Sequence[ShardedWeight], versions: Sequence[int]
) -> None:
    for tensor, weight, version in zip(tensors, weights, versions, strict=True):
        for index, leaf in enumerate([tensor] if type(tensor) is Tensor else leaves(tensor)):
            leaf.untyped_storage().shardwise_origin = Origin(weight, index, version)  # type: ignore[attr-defined]


def with_origins(saved: Sequence[tuple[T, Any]]) -> list[tuple[T, Tensor, list[Origin]]]:
    """Those of the pairs whose tensor is a view of an unsharded weight, or has one inside."""
    found = []
    origins: Any
    for key, tensor in saved:
        if tensor is None or _has_inner(type(tensor)):  # type: ignore[arg-type]
            origins = tensor is not None and list(filter(None, map(origin_of, leaves(tensor))))
        elif isinstance(tensor, Tensor) and _private.has_memory(tensor):
            origin = getattr(tensor.untyped_storage(), "shardwise_origin", None)
            origins = origin and [origin]
        else:
            continue
        if origins:
            found.append((key, tensor, origins))
    return found


def origin_of(tensor: Tensor) -> Origin | None:
    try:
        return getattr(tensor.untyped_storage(), "shardwise_origin", None)
    except RuntimeError:  # Sparse tensors and those of torch.func have no storage.
        return None


@functools.cache
def _has_inner(kind: type) -> bool:
    """Quicker than asking each tensor, of which a step has thousands."""
    return hasattr(kind, "__tensor_flatten__")


def leaves(tensor: Any) -> list[Tensor]:
    """The plain tensors inside a tensor subclass, or the tensor itself."""
    if _has_inner(type(tensor)) and _private.is_wrapper_subclass(tensor):  # type: ignore[arg-type]
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [leaf for each in inner for leaf in leaves(each)]
    return [tensor] if isinstance(tensor, Tensor) else []
