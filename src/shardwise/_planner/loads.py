"""The bytes that a unit takes in its gather and its reduce."""

import collections
from typing import Any, NamedTuple

import torch

from shardwise import _options
from shardwise._comm.packing import chunk_cat_dtype
from shardwise._planner.outline import PlannedUnit, PlannedWeight
from shardwise._spec.layout import all_gather_layout, reduce_scatter_layout
from shardwise._weights.unit import Settings


class _Lane(NamedTuple):
    """The gradients of a unit that travel in one message. All are numbers of bytes."""

    row: int
    wide: int
    """Their sum."""
    stored: int
    padding: int
    inbox: int
    staging: int
    """Where the gradients of several units wait for each other."""


class UnitLayout:
    """Stands for the engine's `Unit`, or for several that share a message."""

    def __init__(self, unit: PlannedUnit, settings: Settings, has_inner: bool) -> None:
        self.id, self.name, self.settings, self.has_inner = unit.id, unit.name, settings, has_inner
        self.calls, self.weights = 0, [_AnyWeight()]
        ranks, own = settings.gatherer.ranks, unit.weights
        self.splits = splits = {weight: weight.split(ranks) for weight in own}
        self.numel = sum(each.parameter.numel() for each in own)
        sizes = tuple(each.dtype.itemsize for each in own)
        control = (_options.is_rounded(splits[e], e.dtype, settings.precision) for e in own)
        rounded = tuple(index for index, each in enumerate(control) if each)
        self.layout = all_gather_layout(tuple(splits.values()), sizes, settings.pack_below, rounded)
        self.gathered, self.weighs = self.layout.weights, self.numel * own[0].dtype.itemsize
        self.shards = sum(splits[each].piece * each.shard_dtype.itemsize for each in own)
        groups = collections.defaultdict(list)
        for weight in (each for each in own if each.parameter.requires_grad):
            wire = settings.reducer.wire_dtype(weight.dtype, weight.reduce_dtype)
            groups[wire, wire != weight.reduce_dtype, weight.shard_dtype].append(weight)
        self.lanes = [self._lane(group, *dtypes) for dtypes, group in groups.items()]

    def _lane(
        self, group: list[PlannedWeight], wire: torch.dtype, narrow: bool, stored: torch.dtype
    ) -> _Lane:
        layout = reduce_scatter_layout(tuple(self.splits[each] for each in group))
        staging = layout.staged * chunk_cat_dtype({each.dtype for each in group}, wire).itemsize
        row = layout.row
        wide = max(wire.itemsize, stored.itemsize, 4)
        reducer, sent = self.settings.reducer, row * wire.itemsize
        inbox = reducer.inbox_rows(narrow=narrow) * sent if reducer.ranks > 1 else 0
        return _Lane(sent, row * wide, row * stored.itemsize, self.padding(group), inbox, staging)

    def padding(self, weights: Any) -> int:
        """What the first rank holds beyond an even share."""
        splits = ((self.splits[each], each.shard_dtype.itemsize) for each in weights)
        return sum((each.piece - -(-each.numel // each.ranks)) * size for each, size in splits)


class _AnyWeight:
    shard = torch.empty(0, device="cpu")
