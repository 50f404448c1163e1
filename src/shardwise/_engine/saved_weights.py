"""Freeing the unsharded weights that autograd has saved, and all-gathering them again in backward.

When a module returns, a walk of its part of the graph swaps each saved weight for a reference.
Only those tensors get hooks. Default hooks on all saved tensors would switch off autograd's check
for in-place edits, hide or be hidden by checkpointing's hooks, and be refused by `torch.func`.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from shardwise import _private
from shardwise._engine.passes import Passes
from shardwise._weights.origins import Origin, leaves, origin_of
from shardwise._weights.unit import Unit

_FRONTIER = "shardwise_frontier"


@dataclass(eq=False)
class SavedGroup:
    """The weights of one unit that one stretch of a forward saved. One all-gather serves them."""

    unit: Unit
    passes: Passes
    count: int = 0


class SavedWeightRef:
    """A view of an unsharded weight, without the memory."""

    __slots__ = ("dtype", "geometry", "group", "origin")

    def __init__(self, view: Tensor, origin: Origin, group: SavedGroup) -> None:
        self.origin, self.group = origin, group
        self.dtype, self.geometry = view.dtype, (view.storage_offset(), view.shape, view.stride())
        group.count += 1

    def unpack(self) -> Tensor:
        (weight, leaf, version), group = self.origin, self.group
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
        stack, seen = list(nodes), self._seen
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
            for saved, data in _private.saved_by(node):
                if any(map(self._origin, leaves(data))):
                    with contextlib.suppress(RuntimeError):  # The user's own hooks came first.
                        saved.register_hooks(self._pack, _unpack)
            stack += [next for next, _ in node.next_functions if next is not None]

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
        return SavedWeightRef(tensor, origin, self._groups[origin.weight.unit_id])
