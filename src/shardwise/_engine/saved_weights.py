"""Freeing the unsharded weights that autograd has saved, and all-gathering them again in backward.

When a module returns, a walk of its part of the graph swaps each saved weight for a reference.
Only those tensors get hooks. Default hooks on all saved tensors would switch off autograd's check
for in-place edits, hide or be hidden by checkpointing's hooks, and be refused by `torch.func`.
"""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from shardwise import _private
from shardwise._engine.passes import Passes
from shardwise._weights.origins import Origin, leaves, origin_of, with_origins
from shardwise._weights.unit import Unit
from shardwise._weights.unsharded import UnshardedWeight

_FRONTIER = "shardwise_frontier"
_FIRST = operator.itemgetter(0)
_PLAIN = (Tensor, UnshardedWeight)


@dataclass(eq=False)
class SavedGroup:
    """The weights of one unit that one stretch of a forward saved. One all-gather serves them."""

    unit: Unit
    passes: Passes
    count: int = 0


class SavedWeightRef:
    """A view of an unsharded weight, without the memory."""

    __slots__ = ("dtype", "geometry", "group", "origin")

    def __init__(self, origin: Origin, group: SavedGroup, view: Tensor) -> None:
        self.origin, self.group = origin, group
        self.dtype, self.geometry = view.dtype, (view.storage_offset(), view.shape, view.stride())
        group.count += 1

    @_private.opaque
    def unpack(self) -> Tensor:
        (weight, leaf, version), group = self.origin, self.group
        unit = group.unit
        # Most often an earlier weight of the group has fetched the unit, which is still held.
        if (unsharded := unit.unsharded) and unsharded.unpacking.get(group, 0) > 1:
            base = unsharded.tensors[weight.index]
            with _private.no_torch_function():
                is_current = _private.counted_version(weight.shard) == version
                is_plain = (
                    type(base) is Tensor and base.dtype == self.dtype and not base.is_complex()
                )
                if is_current and is_plain and _private.is_unobserved():
                    unsharded.unpacking[group] -= 1
                    offset, shape, strides = self.geometry
                    return base.as_strided(shape, strides, offset)
        if group.passes.current is None:
            if _private.current_task() == _private.NO_TASK:
                raise RuntimeError(
                    "A weight that autograd saved is all-gathered only during backward. "
                    "Read it inside `with shardwise.gathered(model):`."
                )
            group.passes.open_backward(group.unit.id)
        with _private.hidden():
            if _private.version(weight.shard) != version:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by "
                    f"an inplace operation: {weight.name} changed between forward and backward. "
                    "Step the optimizer, or edit the weight, after backward."
                )
            unsharded = group.passes.cache.fetch_saved(group.unit, group, group.count)
            base = leaves(unsharded.tensors[weight.index])[leaf]
            if base.dtype != self.dtype or base.is_conj() or base.is_neg():
                view = torch.empty(0, dtype=self.dtype, device=base.device)
                return view.set_(base.untyped_storage(), *self.geometry)
            offset, shape, strides = self.geometry
            is_same = self.geometry == (base.storage_offset(), base.shape, base.stride())
            return base if is_same else base.as_strided(shape, strides, offset)


class _SavedSubclass(tuple[Any, ...]):
    """A tensor subclass's type, its packed inner tensors, and what else rebuilds it."""


@_private.opaque
def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, SavedWeightRef):
        return packed.unpack()
    if not isinstance(packed, _SavedSubclass):
        return packed
    kind, inner, *rest = packed
    return kind.__tensor_unflatten__({name: _unpack(each) for name, each in inner.items()}, *rest)


@dataclass(eq=False)
class Frontier:
    """Where the graph of one outermost call begins, so that a later search can jump over it."""

    passes: Passes
    nodes: set[Node] = field(default_factory=set)
    """The nodes from before the call that it leads to."""
    parameters: dict[int, Tensor] = field(default_factory=dict)
    """By id, the parameters that it used without an all-gather."""


def frontier_of(node: Node) -> Frontier | None:
    """For a node that made an output of a sharded module."""
    return node.metadata.get(_FRONTIER)  # type: ignore[attr-defined]


def _is_grad_sink(node: Node, number: int) -> bool:
    """A sink has the sequence number 0, which makes it run last."""
    return number == 0 and hasattr(node, "accumulators")


class GraphWalk:
    """Visits each node that one outermost call makes, once, as the modules inside it return."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._first = _private.next_sequence_number()
        self._seen: set[int] = set()
        self._groups: dict[int, SavedGroup] = {}
        self._frontier = Frontier(passes)

    def from_nodes(self, nodes: Iterable[Node]) -> None:
        stack, seen, new = list(nodes), self._seen, []
        self._groups, frontier = {}, self._frontier
        for node in stack:
            if _private.sequence_number(node) >= self._first:
                node.metadata[_FRONTIER] = frontier  # type: ignore[index]
        while stack:
            node = stack.pop()
            number = _private.sequence_number(node)
            if number in seen:
                continue
            if number == _private.LEAF_NUMBER:
                if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
                    frontier.parameters[id(leaf)] = leaf
                continue
            if number < self._first:
                if not _is_grad_sink(node, number):  # Behind one are only shards.
                    frontier.nodes.add(node)
                continue
            seen.add(number)
            new.append(node)
            stack += filter(None, map(_FIRST, node.next_functions))
        for saved, tensor, origins in with_origins(_private.saved_by(new)):
            origin = origins[0]
            group: Any = self._groups.get(origin.weight.unit_id)
            # Once a unit has its group, and while no weight is edited, the rest needs no checks.
            is_usual = group and not (
                self._passes.cache.edits.found or tensor.is_complex() or tensor.is_neg()
            )
            hooks: Any
            if is_usual and type(tensor) in _PLAIN and origin.weight.mesh.comm is self._passes.comm:
                hooks = functools.partial(SavedWeightRef, origin, group), SavedWeightRef.unpack
            elif any(map(self._origin, leaves(tensor))):
                hooks = self._pack, _unpack
            else:
                continue
            try:
                saved.register_hooks(*hooks)
            except RuntimeError:  # The user's own hooks came first.
                continue

    def _origin(self, tensor: Tensor) -> Origin | None:
        """`None` unless an all-gather in backward would give this tensor back.

        A unit's first such tensor starts its `SavedGroup`, and has its edits collected.
        """
        origin = origin_of(tensor)
        if origin is None or origin.weight.mesh.comm is not self._passes.comm:
            return None
        weight, edits = origin.weight, self._passes.cache.edits
        if weight.unit_id not in self._groups:
            if weight.is_orphan:
                return None
            self._groups[weight.unit_id] = SavedGroup(weight.unit, self._passes)
            edits.collect(weight.unit)
        return None if weight in edits.found or tensor.is_conj() or tensor.is_neg() else origin

    def _pack(self, tensor: Any) -> Any:
        if _private.is_wrapper_subclass(tensor):
            names, context = tensor.__tensor_flatten__()
            inner = {name: self._pack(getattr(tensor, name)) for name in names}
            return _SavedSubclass((type(tensor), inner, context, tensor.shape, tensor.stride()))
        origin = self._origin(tensor) if isinstance(tensor, Tensor) else None
        if origin is None:
            return tensor
        return SavedWeightRef(origin, self._groups[origin.weight.unit_id], tensor)
