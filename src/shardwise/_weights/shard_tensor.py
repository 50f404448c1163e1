"""The DTensor subclass of shards, their gradients, and whatever is computed from those.

Other DTensors in the process keep torch's behaviour. The subclass gets its own from `_eager`.

Each such tensor has a *lineage*: a hash of the weight that it comes from, and of the operations and
numbers that have gone into it. Ranks that did the same have the same lineage. So ranks can check
that they hold parts of one tensor, without looking at any values.
"""

import copy
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private

T = TypeVar("T")
LINEAGE = "shardwise_lineage"


class Lineage:
    """Shared by a tensor and its aliases, such as `.data` and `detach()`."""

    __slots__ = ("__weakref__", "born", "is_gradient", "is_outdated", "recipe", "value", "weight")

    def __init__(self, value: int) -> None:
        self.value = value
        self.weight: weakref.ref[Any] | None = None
        """The `ShardedWeight`, if these are its shard and the shard's aliases."""
        self.is_gradient = False
        self.is_outdated: Callable[[], bool] = bool
        """Whether it is a `.grad` to which other ranks have added a term, and this one not yet."""
        self.born: tuple[int, int] | None = None
        """For a tensor that the user has computed: the epoch of `Holdings` at its last change."""
        self.recipe: Any = None
        """How it was computed, as a `Recipe`."""

    def note(self, *changes: int) -> None:
        self.value = hash((self.value, *changes))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Lineage":
        return Lineage(self.value)


def digest(value: object) -> int:
    """The same in every process, which the `hash` of a string, `None` or NaN is not."""
    return zlib.crc32(repr(value).encode())


class ShardTensor(DTensor):
    __slots__ = ()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached from autograd and from `_eager`, for what DTensor itself does right."""
        result = super().__torch_dispatch__(func, types, args, kwargs)
        return _private.map_leaves(marked, result)

    @staticmethod
    def __tensor_unflatten__(*parts: Any) -> DTensor:  # type: ignore[override]
        return marked(DTensor.__tensor_unflatten__(*parts))

    def module_load(self, other: Tensor, assign: bool = False) -> Tensor:
        """What `load_state_dict` calls when it swaps tensors."""
        return (other if assign else self.copy_(other)).detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> DTensor:
        if id(self) not in memo:
            if not self.is_leaf:
                raise RuntimeError(
                    "Only Tensors created explicitly by the user (graph leaves) support the "
                    "deepcopy protocol at the moment."
                )
            with torch.no_grad():
                values = self.clone()
            values.requires_grad_(self.requires_grad)
            new = memo[id(self)] = marked(values)
            vars(new).update(copy.deepcopy(tags_of(self), memo))
            new.grad = copy.deepcopy(self.grad, memo)
        return memo[id(self)]

    def pickled_as_shard(self, protocol: Any) -> Any:
        """As a plain DTensor, which `torch.load` accepts under `weights_only`."""
        with torch.no_grad():
            part = self.to_local().detach()
        part = part.clone() if part.storage_offset() else part  # A DTensor cannot save an offset.
        plain = _private.like(self, part).requires_grad_(self.requires_grad)
        vars(plain).update(tags_of(self))
        return plain.__reduce_ex__(protocol)


def marked(value: T, lineage: Lineage | None = None) -> T:
    """`value` itself, which becomes a `ShardTensor` if it is a DTensor."""
    if type(value) is DTensor:
        value.__class__ = ShardTensor  # type: ignore[assignment]
    if lineage is not None and isinstance(value, ShardTensor):
        value.__dict__[LINEAGE] = lineage
    return value


def has_lineage(tensor: Tensor) -> bool:
    return LINEAGE in tensor.__dict__


def lineage_of(tensor: Tensor) -> Lineage:
    found = tensor.__dict__.get(LINEAGE)
    if found is None:
        found = tensor.__dict__[LINEAGE] = Lineage(0)
    return found


def lineages_of(tensors: Iterable[Tensor]) -> list[Lineage]:
    return [each.__dict__.get(LINEAGE) or lineage_of(each) for each in tensors]


def as_gradient(tensor: DTensor, weight_id: int) -> DTensor:
    """Mark a new DTensor as a weight's gradient."""
    lineage = tensor.__dict__[LINEAGE] = Lineage(weight_id and hash((weight_id, 1)))
    tensor.__class__, lineage.is_gradient = ShardTensor, True
    return tensor


def tags_of(tensor: Tensor) -> dict[str, Any]:
    """Its attributes, without the lineage."""
    return {name: value for name, value in vars(tensor).items() if name != LINEAGE}


def is_host_number(tensor: Tensor) -> bool:
    """Whether `describe` reads this plain tensor's value."""
    is_number = type(tensor) is Tensor and tensor.is_cpu and not tensor.dim()
    return is_number and not _private.is_transformed(tensor)


def describe(value: Any) -> int:
    """What an argument adds to a lineage. Of plain tensors, only numbers on the host are read."""
    if isinstance(value, ShardTensor):
        return lineage_of(value).value
    if isinstance(value, (list, tuple)):
        return hash(tuple(map(describe, value)))
    if isinstance(value, Tensor):
        return digest(value.item()) if is_host_number(value) else 0
    if isinstance(value, slice):
        return describe((value.start, value.stop, value.step))
    value = value.item() if isinstance(value, numpy.generic) else value
    return digest(value) if isinstance(value, (int, float, complex, torch.dtype)) else 0
