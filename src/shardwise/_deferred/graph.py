"""The record of a constructor: storages, and the operations that wrote to each.

Views are not recorded. A tensor is a shape and strides over a storage, so an edit through a view,
through `.data` or through a tied name is a write to the same storage.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardwise import _private

_clock = itertools.count()


@dataclass(eq=False)
class Storage:
    """Memory that has not been allocated."""

    nbytes: int
    device: torch.device
    """The device that the constructor sees."""
    writes: list["Step"] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class View:
    """A tensor, as it was laid out when an operation used it."""

    storage: Storage
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_conj: bool
    is_neg: bool

    @classmethod
    def of(cls, tensor: Tensor, storage: Storage) -> "View":
        layout = (int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())
        return cls(storage, tensor.dtype, *layout, tensor.is_conj(), tensor.is_neg())

    def over(self, memory: torch.UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=memory.device)
        tensor.set_(memory, self.offset, self.shape, self.strides)  # type: ignore[call-overload]
        tensor = tensor.conj() if self.is_conj else tensor
        return _private.negated_view(tensor) if self.is_neg else tensor

    @property
    def is_whole(self) -> bool:
        """Whether it covers every byte of its storage."""
        covered = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size != 1 and stride != covered:
                return False
            covered *= size
        return covered * self.dtype.itemsize == self.storage.nbytes


@dataclass(eq=False)
class Draw:
    """A random operation's position in its generator's sequence."""

    seed: int
    """The seed for replaying it on an accelerator."""
    start: "Tensor | Step" = field(repr=False)
    """The CPU generator's state before it, or the random operation that leaves that state."""
    end: Tensor | None = None
    """The state afterwards, once the operation has run on the CPU."""
    was_read: bool = False
    """Whether the constructor has read these numbers, so that a replay must repeat them."""


@dataclass(eq=False)
class Step:
    """One operation. In `arguments`, a `View` stands for each deferred tensor."""

    function: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]
    reads: list[Storage]
    """The storages whose earlier contents matter."""
    results: list[View | None]
    """For each leaf of the result, the new tensor if it is one."""
    draw: Draw | None = None
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    time: int = field(default_factory=lambda: next(_clock))

    def storages(self) -> set[Storage]:
        views = (*_private.leaves_of(self.arguments), *self.results)
        return {each.storage for each in views if isinstance(each, View)}


def steps_behind(storages: Iterable[Storage], last: Step | None = None) -> list[Step]:
    """In order, the steps that give the storages their contents: now, or just before `last`."""
    found: set[Step] = set()
    wanted = [(each, next(_clock) if last is None else last.time) for each in storages]
    # How far back each storage's writes have been followed, which keeps long histories linear.
    followed: set[tuple[Storage, Step]] = set()
    while wanted:
        storage, time = wanted.pop()
        for step in (each for each in reversed(storage.writes) if each.time < time):
            if (storage, step) in followed:
                break
            followed.add((storage, step))
            found.add(step)
            wanted += [(each, step.time) for each in step.reads if each is not storage]
            if storage not in step.reads:
                break
    return sorted(found, key=lambda step: step.time)
