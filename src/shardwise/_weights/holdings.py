"""The sharded tensors that this rank has, under keys that mean the same tensor on every rank.

A rank that reads alone asks the others for tensors by these keys. A key says what the tensor is and
what has been done to it, so a rank that has edited its part does not find it, and no read is torn.
"""

import gc
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from shardwise import _private
from shardwise._weights import memory_usage
from shardwise._weights.grads import as_gradient_of
from shardwise._weights.shard_tensor import Lineage, ShardTensor, has_lineage, lineage_of, marked
from shardwise._weights.unit import ShardedWeight, UnitRegistry

Key = tuple[Any, ...]


class Part(NamedTuple):
    """This rank's part of a sharded tensor. It does not keep the memory alive."""

    key: Key
    lineage: Lineage
    value: int
    """The lineage's, when the key was made."""
    local: "weakref.ref[Tensor]"
    shape: tuple[int, ...]
    mesh: DeviceMesh
    placements: tuple[Placement, ...]

    @classmethod
    def of(cls, tensor: DTensor, *name: Any) -> "Part":
        lineage, shape, placements = lineage_of(tensor), tuple(tensor.shape), tensor.placements
        key = (*name, lineage.value, shape, repr(placements))
        local = weakref.ref(_private.local(tensor))
        return cls(key, lineage, lineage.value, local, shape, tensor.device_mesh, placements)

    @property
    def is_current(self) -> bool:
        return self.local() is not None and self.lineage.value == self.value


class Holdings:
    """Owns the index of those tensors, which is built only when a rank asks for one."""

    def __init__(self, registry: UnitRegistry, device: torch.device) -> None:
        self._registry, self._device = registry, device
        self.epoch = (0, 0)
        """Counts what changes tensors but not their lineages: backwards and our functions, and the
        optimizer's steps since the last of those."""
        self.writes = 0
        """Counts the edits that have begun."""
        self.dropped: dict[int, list[tuple[ShardedWeight, Any]]] = {}
        """By unit id: weights, with their optimizer state, that other ranks still have."""
        self.kept: dict[int, Tensor] = {}
        """The user's lasting tensors that were edited since the last agreement of all ranks. A rank
        that returns from `main()` would free its part of an average that another is yet to save."""
        self.events: dict[torch.Stream, torch.Event] = {}
        """For each stream, an event that follows its last write to a sharded tensor."""
        self._hooked: list[weakref.ref[ShardedWeight]] = []
        self._indexed_at: object = None
        self._parts: dict[Key, Part] = {}
        self._by_lineage: dict[int, Part] = {}

    # What the rest of the engine reports

    def note_write(self) -> None:
        """After work that makes or edits sharded tensors has been queued on the device."""
        if self._device.type != "cpu":
            stream = torch.accelerator.current_stream(self._device)
            self.events[stream] = stream.record_event()

    def note_hooked(self, results: Mapping[ShardedWeight, Tensor]) -> None:
        """A backward's gradients that some rank's hooks are about to get."""
        for weight, reduced in results.items():
            weight.hook_grad = marked(_private.like(weight.shard, reduced), Lineage(weight.id))
            self._hooked.append(reference := weakref.ref(weight))
            if (grad := as_gradient_of(weight.shard, weight.shard.grad)) is not None:
                before = _grad_state(weight)
                lineage_of(grad).is_outdated = lambda w=reference, b=before: _grad_state(w()) == b  # type: ignore[misc]

    def forget_hooked(self) -> None:
        while self._hooked:
            if (weight := self._hooked.pop()()) is not None:
                weight.hook_grad = None

    def keep_dropped(self, id: int, weights: list[ShardedWeight]) -> None:
        self.dropped[id] = [(weight, _states_of(weight)) for weight in weights]

    # Finding tensors

    def find(self, key: Key) -> Part | None:
        self._index_named()
        if not _is_current(self._parts.get(key)):
            self._index_heap()
        return part if _is_current(part := self._parts.get(key)) else None

    def find_own(self, lineage: Lineage, value: int, *, searches_heap: bool) -> Part | None:
        """Weights, gradients and optimizer state are found without a search."""
        self._index_named()
        if searches_heap and not _is_current(self._by_lineage.get(id(lineage))):
            self._index_heap()
        part = self._by_lineage.get(id(lineage))
        if part is None or not part.is_current or part.value != value or lineage.is_outdated():
            return None
        return part if searches_heap or part.key[0] != "computed" else None

    def _index_named(self) -> None:
        if self._indexed_at != (self.epoch, self.writes) or self._hooked:
            self._indexed_at, self._parts, self._by_lineage = (self.epoch, self.writes), {}, {}
            self._add(self._named())

    def _named(self) -> Iterator[Part]:
        units = self._registry.alive().values()
        own = [(weight, _states_of(weight)) for unit in units for weight in unit.weights]
        for weight, states in (*own, *(e for unit in list(self.dropped.values()) for e in unit)):
            yield Part.of(weight.shard, "weight")
            grad = as_gradient_of(weight.shard, weight.shard.grad)
            if isinstance(grad, DTensor) and not lineage_of(grad).is_outdated():
                yield Part.of(grad, "gradient", weight.id)
            if weight.hook_grad is not None:
                yield Part.of(weight.hook_grad, "hook")
            for kind, state in states:
                for name, value in state.items():
                    if isinstance(value, DTensor):
                        yield Part.of(value, "state", weight.id, kind, str(name))

    def _index_heap(self) -> None:
        """Whatever else the user holds, such as an average of the weights."""
        found = []
        for each in gc.get_objects():
            if type(each) is ShardTensor and has_lineage(each):
                lineage = lineage_of(each)
                if _is_current(self._by_lineage.get(id(lineage))):
                    continue
                if lineage.weight is not None:
                    found.append(Part.of(each, "weight"))
                elif lineage.born is not None:
                    found.append(Part.of(each, "computed", lineage.born))
        self._add(found)

    def _add(self, parts: Iterable[Part]) -> None:
        """Two tensors with one key cannot be told apart, unless they have the same values."""
        ambiguous = set()
        for part in parts:
            known = self._parts.get(part.key)
            if known is None or not known.is_current:
                self._parts[part.key] = part
            elif known.lineage is not part.lineage and not _are_equal(known, part):
                ambiguous.add(part.key)
            self._by_lineage[id(part.lineage)] = part
        if ambiguous:
            self._parts = {k: v for k, v in self._parts.items() if k not in ambiguous}
            self._by_lineage = {k: v for k, v in self._by_lineage.items() if v.key not in ambiguous}


def _is_current(part: Part | None) -> bool:
    return part is not None and part.is_current


def _are_equal(one: Part, other: Part) -> bool:
    first, second = one.local(), other.local()
    return first is not None and second is not None and torch.equal(first, second.to(first))


def _states_of(weight: ShardedWeight) -> list[tuple[str, dict[Any, Any]]]:
    optimizers = (each for each in list(memory_usage.optimizers) if weight.shard in each.state)
    return [(type(each).__name__, each.state[weight.shard]) for each in optimizers]


def _grad_state(weight: ShardedWeight | None) -> tuple[int, ...] | None:
    with _private.no_torch_function():
        grad = None if weight is None else weight.shard.grad
        if grad is None:
            return None
        return id(grad), _private.version(grad), _private.version(_private.local_or_self(grad))
