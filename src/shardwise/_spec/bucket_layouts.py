"""Where each tensor lies in the buffers of an all-gather or a reduce-scatter.

The engine fills buffers by these layouts, and the planner takes their sizes from them.
"""

import functools
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardwise._spec import layout
from shardwise._spec.layout import Split

WEIGHT_ALIGNMENT = 256
"""In bytes. Matrix kernels pick their fastest form only for aligned operands."""

PIECE_ALIGNMENT = 16
"""In bytes. Enough to view a shard as any dtype, and for vectorised copies."""


Run = tuple[int, ...]
"""The indices of tensors of one shape that lie side by side, so that one copy moves them all."""


def _offsets(
    sizes: list[int], alignment: int, order: Iterable[int] | None = None
) -> tuple[tuple[int, ...], int]:
    """Aligned starts for things of these sizes laid end to end, and the aligned total."""
    starts, end = [0] * len(sizes), 0
    for index in range(len(sizes)) if order is None else order:
        starts[index] = end
        end += -(-sizes[index] // alignment) * alignment
    return tuple(starts), end


def _runs(keys: Mapping[int, Hashable]) -> tuple[Run, ...]:
    runs: dict[Hashable, list[int]] = {}
    for index, key in keys.items():
        runs.setdefault(key, []).append(index)
    return tuple(map(tuple, runs.values()))


class Region(NamedTuple):
    """One tensor in an all-gather. A weight's codec says which it needs: usually just one."""

    split: Split
    dtype: torch.dtype
    is_sent: bool = True
    """If not, the codec computes it from other regions once those have arrived."""
    is_kept: bool = True
    """If not, it never leaves the staging buffer."""


@dataclass(frozen=True, eq=False)
class AllGatherLayout:
    """The two buffers of an all-gather, in bytes.

    The *output* buffer holds the unsharded weights. A large region that is sharded along dim 0 is
    all-gathered straight into it. The others are sent in the *staging* buffer, in two blocks that
    have one row for each rank, and are copied out from there:

    - Small regions that are sharded along dim 0 are `fused`: one `split_with_sizes_copy` copies
      them all. It has to copy every column of its input, so they have a block to themselves.
    - Scalars and regions that are sharded along another dim are `strided`, and take a copy for each
      shape. Regions that are not kept lie in the same block.
    """

    regions: tuple[Region, ...]
    output_starts: tuple[int, ...]
    output_bytes: int
    fused: dict[int, int]
    """For the index of each such region, its start in a row of the first block, in that order."""
    fused_row: int
    tail: int
    """The padding that ends such a row. It is copied too, to the end of the staging buffer."""
    strided: dict[int, int]
    """For the index of each such region, its start in a row of the second block."""
    strided_row: int
    runs: tuple[Run, ...]
    """The strided regions that have values to copy out."""
    weight_bytes: int
    """The size of the unsharded weights, without padding."""
    sent_bytes: int
    """What one rank sends to each other rank."""

    @property
    def staging_bytes(self) -> int:
        return self.regions[0].split.ranks * (self.fused_row + self.strided_row + self.tail)

    def slice_bytes(self, slices: int) -> int:
        """The size of each of this many equal slices that cover the output buffer."""
        return -(-self.output_bytes // (slices * PIECE_ALIGNMENT)) * PIECE_ALIGNMENT


@functools.lru_cache(maxsize=4096)
def all_gather_layout(regions: tuple[Region, ...], pack_below: int) -> AllGatherLayout:
    """Equal units get the same object, so they also share the views that are made from it."""
    pieces = [each.split.piece * each.dtype.itemsize for each in regions]
    sizes = [piece * each.split.ranks for piece, each in zip(pieces, regions, strict=True)]
    fused, strided, in_place = [], [], 0
    for index, (split, dtype, is_sent, is_kept) in enumerate(regions):
        has_peers = layout.has_peers(split.ranks)
        if not is_sent:
            continue
        if not is_kept or split.is_replicated or (has_peers and split.dim != 0):
            strided.append(index)
            sizes[index] = split.numel * dtype.itemsize if is_kept else 0
        elif has_peers and pieces[index] < pack_below:
            fused.append(index)
        else:
            in_place += pieces[index]
    runs = _runs({index: regions[index] for index in strided})
    strided = [index for run in runs for index in run]
    order = [*sorted(set(range(len(regions))) - set(strided)), *strided]
    output_starts, output_bytes = _offsets(sizes, WEIGHT_ALIGNMENT, order)

    # With the widest dtypes first, each piece is aligned for its own dtype without any gap.
    fused.sort(key=lambda index: -regions[index].dtype.itemsize)
    fused_starts, used = _offsets([pieces[index] for index in fused], 1)
    tail = -used % PIECE_ALIGNMENT
    strided_starts, strided_row = _offsets([pieces[index] for index in strided], PIECE_ALIGNMENT)
    return AllGatherLayout(
        regions,
        output_starts,
        output_bytes,
        fused=dict(zip(fused, fused_starts, strict=True)),
        fused_row=used + tail,
        tail=tail,
        strided=dict(zip(strided, strided_starts, strict=True)),
        strided_row=strided_row,
        runs=tuple(run for run in runs if sizes[run[0]]),
        weight_bytes=sum(e.split.numel * e.dtype.itemsize for e in regions if e.is_kept),
        sent_bytes=in_place + used + tail + strided_row,
    )


class Gradient(NamedTuple):
    """One weight's gradient in a reduce-scatter."""

    split: Split
    given: torch.dtype
    """The dtype that this rank has it in."""
    summed: torch.dtype
    """The dtype that the sum over ranks must be as exact as."""
    stored: torch.dtype
    """The dtype of the shard's `.grad`."""


@dataclass(frozen=True, eq=False)
class ReduceScatterLayout:
    """The gradients of a bucket that share their dtypes, and so one collective.

    Its input has one row for each rank, which holds that rank's shard of each gradient. Starts and
    lengths count elements.
    """

    indices: tuple[int, ...]
    """Which of the bucket's gradients these are."""
    splits: tuple[Split, ...]
    wire_dtype: torch.dtype
    """The dtype that they are sent in."""
    is_narrow: bool
    """Whether that has fewer bits than their sum needs, so that the owner must add them up."""
    stored: torch.dtype
    pieces: tuple[int, ...]
    starts: tuple[int, ...]
    row: int
    staging_dtype: torch.dtype
    staging_starts: tuple[int, ...]
    """Where the unsharded gradients lie while they wait for the other units of their bucket."""
    staging_bytes: int
    runs: tuple[Run, ...]
    """All gradients, in their order in a row and in the staging buffer."""

    @property
    def row_bytes(self) -> int:
        return self.row * self.wire_dtype.itemsize


def chunk_cat_dtype(gradients: set[torch.dtype], wire: torch.dtype) -> torch.dtype:
    """The one dtype in which `chunk_cat` gets gradients. Its kernel casts only bf16 to fp32."""
    return torch.bfloat16 if wire == torch.float32 and gradients == {torch.bfloat16} else wire


@functools.lru_cache(maxsize=4096)
def reduce_scatter_layouts(
    gradients: tuple[Gradient, ...], *, owner_sums: bool
) -> tuple[ReduceScatterLayout, ...]:
    """If the transport lets a shard's owner do the sum, nothing is widened before it is sent."""
    groups: dict[tuple[torch.dtype, bool, torch.dtype], list[int]] = {}
    for index, (_, given, summed, stored) in enumerate(gradients):
        is_narrow = owner_sums and given.itemsize < summed.itemsize
        groups.setdefault((given if is_narrow else summed, is_narrow, stored), []).append(index)
    layouts, alignment = [], PIECE_ALIGNMENT // 2  # The narrowest gradient has two bytes.
    for (wire, is_narrow, stored), indices in groups.items():
        splits = tuple(gradients[index].split for index in indices)
        pieces = [each.piece for each in splits]
        # Where `chunk_cat` can take them all, they keep the order of the model's parameters.
        is_strided = any(each.dim != 0 for each in splits)
        runs = _runs({at: each if is_strided else at for at, each in enumerate(splits)})
        order = [at for run in runs for at in run]
        starts, row = _offsets(pieces, alignment, order)
        dtype = chunk_cat_dtype({gradients[index].given for index in indices}, wire)
        staging_starts, staged = _offsets([each.numel for each in splits], alignment, order)
        layouts.append(
            ReduceScatterLayout(
                *(tuple(indices), splits, wire, is_narrow, stored, tuple(pieces), starts, row),
                *(dtype, staging_starts, staged * dtype.itemsize, runs),
            )
        )
    return tuple(layouts)
