"""The buffers of one gather: where shards go before it, and where full weights lie after it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from shardwise import _private
from shardwise._comm import packing
from shardwise._comm.pool import Lease, Pool
from shardwise._spec import pieces, rounding
from shardwise._spec.layout import SCALE_BYTES, AllGatherLayout, all_gather_layout, slice_bytes
from shardwise._weights.origins import Origin, alias, mark
from shardwise._weights.unit import ShardedWeight

T = TypeVar("T")


class _Views(NamedTuple):
    blocks: list[Tensor]
    """What travels."""
    own: dict[int, Tensor]
    """Where this rank's shards go, by the index of their weight."""
    fused: list[Tensor]
    """Outputs of the fused copy, as [ranks, piece] bytes: homes, or the sink for a row's tail."""
    parts: list[Tensor]
    """Source or destination views for the copies of strided weights."""
    coded: list[Any]
    """Likewise for rounded weights: their codes and scales, or their homes."""


def _fulls(data: Tensor, layout: AllGatherLayout, dtypes: Any, rank: int) -> list[Tensor]:
    return [
        data[home : home + split.numel * dtype.itemsize].view(dtype).view(split.shape)
        for split, home, dtype in zip(layout.splits, layout.homes, dtypes, strict=True)
    ]


def _home_views(data: Tensor, layout: AllGatherLayout, dtypes: Any, rank: int) -> _Views:
    views, fulls = _Views([], {}, [], [], []), _fulls(data, layout, dtypes, rank)
    fused = {}
    for index, (split, home) in enumerate(zip(layout.splits, layout.homes, strict=True)):
        dtype, full = dtypes[index], fulls[index]
        if index in layout.strided:
            views.parts.extend([full] if split.is_whole else pieces.full_parts(full, split))
            continue
        block = data[home:][: split.ranks * split.piece * dtype.itemsize].view(split.ranks, -1)
        if index in layout.rounded:
            views.coded.append(block.view(dtype).view(split.ranks, -1, split.block))
        elif index in layout.fused:
            fused[index] = block
        else:
            views.blocks.append(block)
            views.own[index] = pieces.shard_in(block[rank].view(dtype), split, rank)
    views.fused.extend(fused[index] for index in layout.fused)
    return views


def _packed_views(data: Tensor, layout: AllGatherLayout, dtypes: Any, rank: int) -> _Views:
    ranks, widths = layout.splits[0].ranks, (layout.fused_row, layout.strided_row, layout.tail)
    fused, block, tail = (
        each.view(ranks, len(each) // ranks)
        for each in data[: layout.staging].split([ranks * width for width in widths])
    )
    travelling = [each for each in (fused, block) if each.numel()]
    views = _Views(travelling, {}, [tail] if layout.tail else [], [], [])
    for index, start in layout.fused.items():
        split, dtype = layout.splits[index], dtypes[index]
        piece = fused[rank, start : start + split.piece * dtype.itemsize].view(dtype)
        views.own[index] = pieces.shard_in(piece, split, rank)
    for index, start in layout.strided.items():
        split, dtype = layout.splits[index], dtypes[index]
        if not split.numel:
            views.own[index] = data.new_empty(split.shape, dtype=dtype)
            views.parts.append(views.own[index])
            continue
        rows = block[:, start : start + split.piece * dtype.itemsize].view(dtype)
        views.own[index] = pieces.shard_in(rows[rank], split, rank)
        parts = pieces.row_parts(rows, split)
        views.parts.extend([parts[0][0]] if split.dim is None else parts)
    for index, (start, after) in layout.rounded.items():
        split = layout.splits[index]
        codes = block[:, start : start + split.piece].view(torch.int8)
        scales = block[:, after : after + split.piece // split.block * SCALE_BYTES]
        views.coded.append(
            (codes.view(ranks, -1, split.block), scales.view(torch.float32).unsqueeze(2))
        )
    return views


class Slice(NamedTuple):
    """What one rank keeps of a gathered unit, when that is resharded to a few neighbours."""

    lease: Lease
    dtypes: tuple[torch.dtype, ...]
    versions: list[int]


class AllGatherBuffers:
    """`exact` gives the shards' own dtypes and values."""

    def __init__(self, weights: list[ShardedWeight], pool: Pool, *, exact: bool) -> None:
        self.weights, self._pool = weights, pool
        self.dtypes = tuple(each.local.dtype if exact else each.dtype for each in weights)
        settings = weights[0].unit.settings
        self._layout = layout = all_gather_layout(
            tuple(weight.split for weight in weights),
            tuple(dtype.itemsize for dtype in self.dtypes),
            settings.pack_below,
            () if exact else tuple(i for i, weight in enumerate(weights) if weight.is_rounded),
        )
        self._slices = 1 if settings.neighbours is None else settings.neighbours.ranks
        nbytes = self._slices * slice_bytes(layout.nbytes, self._slices)
        self._lease = pool.take(nbytes, layout.weights)
        self._staging: Lease | None = None

    def _sliced(self) -> Tensor:
        each = slice_bytes(self._layout.nbytes, self._slices)
        return self._lease.data[: self._slices * each].view(self._slices, each)

    def _views(self, lease: Lease, make: Callable[..., T]) -> T:
        key = (self._layout, self.dtypes, self.weights[0].mesh.shard.rank)
        return lease.views((make, *key), lambda data: make(data, *key))

    def stage(self) -> None:
        self._staging = self._pool.take(self._layout.staging)

    def from_shards(self, *, non_blocking: bool) -> list[Tensor]:
        """Put this rank's rows in place, once staged. Returns the blocks that travel."""
        assert self._staging is not None
        weights, layout, rank = self.weights, self._layout, self.weights[0].mesh.shard.rank
        home = self._views(self._lease, _home_views)
        packed = self._views(self._staging, _packed_views)
        shards = [weights[index].local for index in (*home.own, *packed.own)]
        targets = [*home.own.values(), *packed.own.values()]
        packing.copy_to_contiguous(targets, shards, non_blocking=non_blocking)
        for index, (codes, scales) in zip(layout.rounded, packed.coded, strict=True):
            rounding.encode(weights[index].local, codes[rank], scales[rank])
        return packed.blocks + home.blocks

    def from_slices(self, own: Slice, rank: int) -> list[Tensor]:
        block = self._sliced()
        block[rank].copy_(own.lease.data[: block.shape[1]])
        return [block] if block.numel() else []

    def slice(self, rank: int) -> Lease:
        own = self._sliced()[rank]
        lease = self._pool.take(own.numel(), own.numel())
        lease.data[: own.numel()].copy_(own)
        return lease

    def unpack(self) -> None:
        """After the wait."""
        self._lease.follow()
        staging, self._staging = self._staging, None
        if staging is not None:
            staging.follow()
            home, packed = (
                self._views(self._lease, _home_views),
                self._views(staging, _packed_views),
            )
            if home.fused:
                outputs = [*home.fused, *packed.fused]
                widths = [each.shape[1] for each in outputs]
                torch.split_with_sizes_copy(packed.blocks[0], widths, dim=1, out=outputs)
            _private.copy_all(home.parts, packed.parts)
            for (codes, scales), out in zip(packed.coded, home.coded, strict=True):
                rounding.decode(codes, scales, out)

    def fulls(self, indices: range, versions: list[int]) -> list[Tensor]:
        self._lease.follow()  # The unit that waited for the message may run on another stream.
        views = self._views(self._lease, _fulls)
        fulls = [alias(views[index]) for index in indices]
        for index, full in zip(indices, fulls, strict=True):
            mark(full, Origin(self.weights[index], 0, versions[index], self._lease))
        return fulls
