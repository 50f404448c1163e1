"""Telling which full weight a tensor is a view of."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise import _private
from shardwise._engine.unit import Weight
from shardwise._wire.pool import Lease


class Origin(NamedTuple):
    """Attached to the storage of a full weight, and so seen through every view of it.

    It keeps the buffer out of the pool for as long as anything points into that storage.
    """

    weight: Weight
    leaf: int
    version: int
    lease: Lease | None


def over(storage: Any, dtype: torch.dtype, *geometry: Any) -> Tensor:
    """A tensor with this offset, shape and strides in a storage."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *geometry)


def mark(storage: Any, origin: Origin) -> None:
    storage.shardwise_origin = origin


def origin_of(tensor: Tensor) -> Origin | None:
    try:
        return getattr(tensor.untyped_storage(), "shardwise_origin", None)
    except RuntimeError:  # Sparse tensors and those of torch.func have no storage.
        return None


def leaves(tensor: Any) -> list[Tensor]:
    """The plain tensors inside a tensor subclass, or the tensor itself."""
    if type(tensor) is not Tensor and _private.is_wrapper_subclass(tensor):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [leaf for each in inner for leaf in leaves(each)]
    return [tensor] if isinstance(tensor, Tensor) else []
