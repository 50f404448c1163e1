"""Swapping the full weights that autograd has saved for notes on how to gather them again.

Only those tensors get hooks. Hooks on everything would switch off autograd's check for in-place
edits, hide or be hidden by checkpointing's, and be refused by `torch.func`.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from shardwise import _private
from shardwise._engine.cache import Claim, UnshardedCache
from shardwise._weights.origins import Origin, leaves, origin_of
from shardwise._weights.unit import Unit


class SavedWeightRef:
    """A view of a full weight, without the memory."""

    __slots__ = ("claim", "dtype", "geometry", "leaf", "version", "weight")

    def __init__(self, view: Tensor, origin: Origin, claim: Claim) -> None:
        self.weight, self.leaf, self.version = origin.weight, origin.leaf, origin.version
        self.dtype, self.geometry = view.dtype, (view.storage_offset(), view.shape, view.stride())
        self.claim = claim
        claim.count += 1

    def redeem(self) -> Tensor:
        weight = self.weight
        passes = weight.unit.runtime.in_pass()
        with _private.hidden():
            if _private.version(weight.shard) != self.version:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by "
                    f"an inplace operation: {weight.name} changed between forward and backward. "
                    "Step the optimizer, or edit the weight, after backward."
                )
            full = passes.cache.redeem(self.claim)[weight.index]
            base, (offset, shape, strides) = leaves(full)[self.leaf], self.geometry
            if base.dtype != self.dtype or base.is_conj() or base.is_neg():
                view = torch.empty(0, dtype=self.dtype, device=base.device)
                return view.set_(base.untyped_storage(), *self.geometry)
            is_same = self.geometry == (base.storage_offset(), base.shape, base.stride())
            return base if is_same else base.as_strided(shape, strides, offset)


class _Wrapper(tuple[Any, ...]):
    """A tensor subclass, taken apart."""


@_private.opaque
def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, SavedWeightRef):
        return packed.redeem()
    if not isinstance(packed, _Wrapper):
        return packed
    kind, inner, *rest = packed
    return kind.__tensor_unflatten__({name: _unpack(each) for name, each in inner.items()}, *rest)


class Frontier:
    """Where the graph of one outermost call ends, so that a later walk can jump over it."""

    __slots__ = ("cache", "nodes", "parameters")

    def __init__(self, cache: UnshardedCache) -> None:
        self.cache = cache
        self.nodes: set[Node] = set()
        """Those from before the call."""
        self.parameters: dict[int, Tensor] = {}
        """By id, those that it used without gathering them."""


_FRONTIER = "shardwise_frontier"


def frontier_of(node: Node) -> Frontier | None:
    """If the node made an output of a sharded module."""
    return node.metadata.get(_FRONTIER)  # type: ignore[attr-defined]


class Walk:
    """Visits each node that one outermost call has made, once."""

    def __init__(self, cache: UnshardedCache) -> None:
        self._cache = cache
        self._first = _private.next_sequence_number()
        self._seen: set[int] = set()
        self._claims: dict[Unit, Claim] = {}
        self._frontier = Frontier(cache)

    def from_nodes(self, nodes: Iterable[Node]) -> None:
        stack, seen = list(nodes), self._seen
        self._claims, frontier = {}, self._frontier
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
                if number or not hasattr(node, "leaves"):  # Behind a Sink there are only shards.
                    frontier.nodes.add(node)
                continue
            seen.add(number)
            for saved, data in _private.saved_by(node):
                if any(map(self._origin, leaves(data))):
                    with contextlib.suppress(RuntimeError):  # The user's own hooks came first.
                        saved.register_hooks(self._pack, _unpack)
            stack += [next for next, _ in node.next_functions if next is not None]

    def _origin(self, tensor: Tensor) -> Origin | None:
        origin = origin_of(tensor)
        if origin is not None and origin.weight.unit not in self._claims:
            self._claims[origin.weight.unit] = Claim(origin.weight.unit)
            self._cache.note_edits([origin.weight.unit])
        if (
            origin is None
            or origin.weight in self._cache.edits
            or tensor.is_conj()
            or tensor.is_neg()
        ):
            return None
        return origin

    def _pack(self, tensor: Any) -> Any:
        if _private.is_wrapper_subclass(tensor):
            names, context = tensor.__tensor_flatten__()
            inner = {name: self._pack(getattr(tensor, name)) for name in names}
            return _Wrapper((type(tensor), inner, context, tensor.shape, tensor.stride()))
        origin = self._origin(tensor) if isinstance(tensor, Tensor) else None
        if origin is None:
            return tensor
        return SavedWeightRef(tensor, origin, self._claims[origin.weight.unit])
