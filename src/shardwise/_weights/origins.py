"""Telling which full weight a tensor is a view of."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import dlpack

from shardwise import _private
from shardwise._comm.pool import Lease
from shardwise._weights.unit import ShardedWeight

_EXCHANGED = (torch.bfloat16, torch.float16, torch.float32)


class Origin(NamedTuple):
    """Attached to the storage of a full weight, and so seen through every view of it.

    It keeps the buffer out of the pool for as long as anything points into that storage.
    """

    weight: ShardedWeight
    leaf: int
    version: int
    lease: Lease | None


def alias(view: Tensor) -> Tensor:
    """The same memory under a storage of its own, which tells a weight from its neighbours."""
    if view.dtype in _EXCHANGED and view.numel():
        return dlpack.from_dlpack(dlpack.to_dlpack(view))  # The quickest way, for these dtypes.
    start = view.storage_offset() * view.itemsize
    own = view.untyped_storage()[start : start + view.nbytes]
    return view.new_empty(0).set_(own).view(view.shape)


def mark(tensor: Tensor, origin: Origin) -> None:
    tensor.untyped_storage().shardwise_origin = origin  # type: ignore[attr-defined]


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
