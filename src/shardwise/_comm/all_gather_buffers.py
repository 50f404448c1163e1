"""The buffers of one all-gather: copying shards in before it, and tensors out after it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from shardwise import _private
from shardwise._comm import packing
from shardwise._comm.pool import Lease, Pool
from shardwise._spec import pieces
from shardwise._spec.bucket_layouts import AllGatherLayout

T = TypeVar("T")


class _Views(NamedTuple):
    """Views of the output buffer, or of the staging buffer. Dicts go by the region's index."""

    blocks: list[Tensor]
    """What the collective fills."""
    own: dict[int, Tensor]
    """Where this rank's shards go."""
    fused: list[Tensor]
    """The outputs of the fused copy, as [ranks, piece] bytes."""
    strided: list[Tensor]
    """The destinations, or the sources, of the strided copies."""
    rows: dict[int, Tensor]
    """For a codec's `expand`: the regions that are not sent, or not kept, as [ranks, piece]."""


def _outputs(data: Tensor, layout: AllGatherLayout, rank: int) -> list[Any]:
    return [
        data[at : at + split.numel * dtype.itemsize].view(dtype).view(split.shape) if kept else None
        for (split, dtype, _, kept), at in zip(layout.regions, layout.output_starts, strict=True)
    ]


def _output_views(data: Tensor, layout: AllGatherLayout, rank: int) -> _Views:
    views, outputs, blocks = _Views([], {}, [], [], {}), _outputs(data, layout, rank), {}
    for run in layout.runs:
        (split, dtype, *_), first = layout.regions[run[0]], outputs[run[0]]
        parts = [first] if split.is_replicated else pieces.tensor_parts(first, split)
        starts = [layout.output_starts[index] // dtype.itemsize for index in run]
        views.strided.extend(pieces.repeated(parts, starts))
    for index, (split, dtype, is_sent, _) in enumerate(layout.regions):
        if index in layout.strided:
            continue
        start = layout.output_starts[index]
        block = data[start:][: split.ranks * split.piece * dtype.itemsize].view(split.ranks, -1)
        blocks[index] = block
        if not is_sent:
            views.rows[index] = block.view(dtype)
        elif index not in layout.fused:
            views.blocks.append(block)
            views.own[index] = pieces.shard_in(block[rank].view(dtype), split, rank)
    views.fused.extend(blocks[index] for index in layout.fused)
    return views


def _staging_views(data: Tensor, layout: AllGatherLayout, rank: int) -> _Views:
    ranks, widths = (
        layout.regions[0].split.ranks,
        (layout.fused_row, layout.strided_row, layout.tail),
    )
    fused, strided, tail = (
        each.view(ranks, len(each) // ranks)
        for each in data[: layout.staging_bytes].split([ranks * width for width in widths])
    )
    blocks = [each for each in (fused, strided) if each.numel()]
    views = _Views(blocks, {}, [tail] if layout.tail else [], [], {})
    for index, start in layout.fused.items():
        split, dtype, *_ = layout.regions[index]
        piece = fused[rank, start : start + split.piece * dtype.itemsize].view(dtype)
        views.own[index] = pieces.shard_in(piece, split, rank)
    kept: dict[int, Tensor] = {}
    for index, start in layout.strided.items():
        split, dtype, _, is_kept = layout.regions[index]
        if not split.numel:
            views.own[index] = data.new_empty(split.shape, dtype=dtype)
            continue
        rows = strided[:, start : start + split.piece * dtype.itemsize].view(dtype)
        views.own[index] = pieces.shard_in(rows[rank], split, rank)
        (kept if is_kept else views.rows)[index] = rows
    for run in layout.runs:
        split, dtype, *_ = layout.regions[run[0]]
        parts = pieces.row_parts(kept[run[0]], split)
        starts = [layout.strided[index] // dtype.itemsize for index in run]
        views.strided.extend(pieces.repeated([parts[0][0]] if split.dim is None else parts, starts))
    return views


class AllGatherBuffers:
    """Owns the output buffer, and the staging buffer from `take_staging` until the copy out.

    The output buffer can be cut into `slices` equal parts, for `reshard_after_forward=N`.
    """

    def __init__(self, layout: AllGatherLayout, pool: Pool, rank: int, *, slices: int) -> None:
        self._layout, self._pool, self._rank = layout, pool, rank
        self._slices, self._slice_bytes = slices, layout.slice_bytes(slices)
        self.lease = pool.take(slices * self._slice_bytes, layout.weight_bytes)
        self._staging: Lease | None = None

    def _views(self, lease: Lease, make: Callable[..., T]) -> T:
        key = (self._layout, self._rank)
        return lease.views((make, *key), lambda data: make(data, *key))

    def take_staging(self) -> None:
        self._staging = self._pool.take(self._layout.staging_bytes)

    def copy_in(self, shards: Sequence[Tensor], *, non_blocking: bool) -> list[Tensor]:
        """Takes this rank's shard of each region that is sent. Returns the blocks to all-gather."""
        assert self._staging is not None
        output = self._views(self.lease, _output_views)
        staging = self._views(self._staging, _staging_views)
        own = output.own | staging.own
        targets = [own[index] for index in sorted(own)]
        packing.copy_to_contiguous(targets, shards, non_blocking=non_blocking)
        return staging.blocks + output.blocks

    @contextlib.contextmanager
    def copying_out(self) -> Iterator[list[Any]]:
        """After the wait. If a codec has regions to compute, it yields each region's `rows`."""
        self.lease.follow()
        lease, self._staging = self._staging, None
        if lease is None:
            yield []
            return
        lease.follow()
        output, staging = self._views(self.lease, _output_views), self._views(lease, _staging_views)
        if output.fused:
            targets = [*output.fused, *staging.fused]
            widths = [each.shape[1] for each in targets]
            torch.split_with_sizes_copy(staging.blocks[0], widths, dim=1, out=targets)
        _private.copy_all(output.strided, staging.strided)
        rows = output.rows | staging.rows
        yield [rows.get(index) for index in range(len(self._layout.regions))] if rows else []

    def outputs(self) -> list[Tensor | None]:
        """Each region's tensor, or `None` if it is not kept."""
        self.lease.follow()  # The unit that waited for the bucket may run on another stream.
        return self._views(self.lease, _outputs)

    # reshard_after_forward=N

    def _as_slices(self) -> Tensor:
        data = self.lease.data[: self._slices * self._slice_bytes]
        return data.view(self._slices, self._slice_bytes)

    def copy_in_slice(self, own: Lease, rank: int) -> list[Tensor]:
        block = self._as_slices()
        block[rank].copy_(own.data[: self._slice_bytes])
        return [block] if block.numel() else []

    def copy_out_slice(self, rank: int) -> Lease:
        lease = self._pool.take(self._slice_bytes, self._slice_bytes)
        lease.data[: self._slice_bytes].copy_(self._as_slices()[rank])
        return lease
