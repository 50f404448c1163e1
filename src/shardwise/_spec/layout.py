"""Who owns which elements, and where they lie in a message: pure functions of shapes and ranks."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

# Another dim replaces dim 0 only if it saves both this share and this many elements of padding.
# It costs a copy in each gather, and a rank that loads its shard reads nearly all of the tensor.
_PADDING_RATIO = 1.25
_PADDING_ELEMENTS = 4096

WEIGHT_ALIGNMENT = 256
"""Bytes. Matrix kernels pick their fastest form only for aligned operands."""

PIECE_ALIGNMENT = 16
"""Bytes. Enough to view a piece as any dtype, and for vectorised copies."""

SCALE_BYTES = 4
_BLOCKS = (128, 64, 32)


class Split(NamedTuple):
    """How one tensor is cut, as `torch.chunk` cuts: the last ranks may get less, or nothing.

    With `dim=None`, every rank holds the whole tensor.
    """

    shape: tuple[int, ...]
    ranks: int
    dim: int | None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether each rank's shard is the tensor itself."""
        return self.dim is None or not self.numel

    @property
    def chunk(self) -> int:
        """The length of a full shard along `dim`."""
        assert self.dim is not None
        return -(-self.shape[self.dim] // self.ranks)

    @property
    def piece(self) -> int:
        """Elements in the largest shard. Every rank's piece on the wire is padded to this."""
        return math.prod(self.local_shape(0))

    @property
    def block(self) -> int:
        """How many elements share a scale in 8 bits. 0: the tensor is not worth rounding.

        A block lies within a row, so the rounded values do not depend on the number of ranks.
        """
        row = math.prod(self.shape[1:])
        if self.dim != 0 or row < min(_BLOCKS):
            return 0
        return next((each for each in _BLOCKS if row % each == 0), row)

    def span(self, rank: int) -> tuple[int, int]:
        """Start and length of a rank's shard along `dim`."""
        assert self.dim is not None
        size = self.shape[self.dim]
        start = min(rank * self.chunk, size)
        return start, min(self.chunk, size - start)

    def local_shape(self, rank: int) -> tuple[int, ...]:
        if self.dim is None:
            return self.shape
        return (*self.shape[: self.dim], self.span(rank)[1], *self.shape[self.dim + 1 :])


def has_peers(ranks: int) -> bool:
    """A rank that is alone neither packs nor sends. Tests on a single GPU make it do both."""
    return ranks > 1


def split(shape: tuple[int, ...], ranks: int, dim: int | None = None) -> Split:
    """Cut along `dim`; by default along dim 0, unless another dim avoids much padding."""
    if not shape or 0 in shape:
        return Split(shape, ranks, None)
    if dim is not None:
        return Split(shape, ranks, dim % len(shape))
    first, *others = (Split(shape, ranks, each) for each in range(len(shape)))
    best = min((first, *others), key=lambda each: each.piece)
    saves_share = first.piece > _PADDING_RATIO * best.piece
    saves_many = (first.piece - best.piece) * ranks > _PADDING_ELEMENTS
    return best if saves_share and saves_many else first


def split_part(cut: Split, rank: int, ranks: int, dim: int | None = None) -> Split:
    """Split the part that `rank` has of a tensor that is `cut`. All parts get the same dim."""
    if cut.dim is not None and not cut.span(cut.ranks - 1)[1]:
        dim = cut.dim  # Only then is an empty part also the shape of its shards.
    return Split(cut.local_shape(rank), ranks, split(cut.local_shape(0), ranks, dim).dim)


def offsets(sizes: list[int], alignment: int) -> tuple[tuple[int, ...], int]:
    """Aligned starts for things of these sizes laid end to end, and the aligned total."""
    starts, end = [], 0
    for size in sizes:
        starts.append(end)
        end += -(-size // alignment) * alignment
    return tuple(starts), end


@dataclass(frozen=True, eq=False)
class AllGatherLayout:
    """Where a unit's weights lie while gathered, in bytes.

    Each weight has a home in the unit's buffer. A large weight cut along dim 0 is gathered
    straight into it. The others share blocks in a staging buffer, with one row for each rank, and
    are copied home from there:

    - Small weights cut along dim 0 are `fused`. One `split_with_sizes_copy` unpacks them all. It
      has to copy every column of its input, so they have a block to themselves.
    - Scalars and weights cut along another dim are `strided`, and take a copy each. `rounded`
      weights are in the same block, as their 8-bit codes and scales.
    """

    splits: tuple[Split, ...]
    homes: tuple[int, ...]
    nbytes: int
    fused: dict[int, int]
    """Index of a weight -> start of its piece in a row of the first block, in that order."""
    fused_row: int
    tail: int
    """The padding that ends such a row. It is copied too, to the end of the staging buffer."""
    strided: dict[int, int]
    """Index of a weight -> start of its piece in a row of the second block."""
    rounded: dict[int, tuple[int, int]]
    """Index of a weight -> start of its codes in such a row, and of its scales."""
    strided_row: int
    weights: int
    """Without padding."""
    piece: int
    """All that one rank sends to another."""

    @property
    def staging(self) -> int:
        """The size of the staging buffer."""
        return self.splits[0].ranks * (self.fused_row + self.strided_row + self.tail)


@functools.lru_cache(maxsize=4096)
def all_gather_layout(
    splits: tuple[Split, ...],
    itemsizes: tuple[int, ...],
    pack_below: int,
    rounded: tuple[int, ...] = (),
) -> AllGatherLayout:
    """Equal units get the same object, so they also share the views made from it."""
    pieces = [each.piece * size for each, size in zip(splits, itemsizes, strict=True)]
    sizes = [piece * each.ranks for piece, each in zip(pieces, splits, strict=True)]
    fused, strided = [], []
    for index, each in enumerate(splits):
        if index in rounded:
            continue
        if each.is_whole or (has_peers(each.ranks) and each.dim != 0):
            strided.append(index)
            sizes[index] = each.numel * itemsizes[index]
        elif has_peers(each.ranks) and pieces[index] < pack_below:
            fused.append(index)
    homes, nbytes = offsets(sizes, WEIGHT_ALIGNMENT)

    # With the widest dtypes first, each piece is aligned for its own dtype without any gap.
    fused.sort(key=lambda index: -itemsizes[index])
    fused_starts, used = offsets([pieces[index] for index in fused], 1)
    tail = -used % PIECE_ALIGNMENT

    in_row = [pieces[index] for index in strided]
    for each in (splits[index] for index in rounded):
        in_row += [each.piece, each.piece // each.block * SCALE_BYTES]
    starts, strided_row = offsets(in_row, PIECE_ALIGNMENT)
    coded = zip(starts[len(strided) :: 2], starts[len(strided) + 1 :: 2], strict=True)
    in_place = sum(pieces) - sum(pieces[index] for index in (*fused, *strided, *rounded))
    return AllGatherLayout(
        splits,
        homes,
        nbytes,
        fused=dict(zip(fused, fused_starts, strict=True)),
        fused_row=used + tail,
        tail=tail,
        strided=dict(zip(strided, starts, strict=False)),
        rounded=dict(zip(rounded, coded, strict=True)),
        strided_row=strided_row,
        weights=sum(each.numel * size for each, size in zip(splits, itemsizes, strict=True)),
        piece=in_place + used + tail + strided_row,
    )


def slice_bytes(nbytes: int, slices: int) -> int:
    """The size of each of the equal slices that cover a gathered unit."""
    return -(-nbytes // (slices * PIECE_ALIGNMENT)) * PIECE_ALIGNMENT


@dataclass(frozen=True, eq=False)
class ReduceScatterLayout:
    """Where gradients of one dtype lie in each rank's row of a reduce, in elements."""

    splits: tuple[Split, ...]
    pieces: tuple[int, ...]
    starts: tuple[int, ...]
    row: int
    staged_starts: tuple[int, ...]
    """Where the full gradients lie while they wait for other units that share their reduce."""
    staged: int


@functools.lru_cache(maxsize=4096)
def reduce_scatter_layout(splits: tuple[Split, ...]) -> ReduceScatterLayout:
    alignment = PIECE_ALIGNMENT // 2  # Two bytes are the narrowest gradient.
    pieces = [each.piece for each in splits]
    staged = offsets([each.numel for each in splits], alignment)
    return ReduceScatterLayout(splits, tuple(pieces), *offsets(pieces, alignment), *staged)
