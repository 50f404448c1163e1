"""Which elements of a tensor each rank owns."""

import math
from typing import NamedTuple

# Another dim replaces dim 0 only if it saves both this share and this many elements of padding.
# It costs a copy in each all-gather, and a rank that loads its shard reads nearly the full tensor.
_PADDING_RATIO = 1.25
_PADDING_ELEMENTS = 4096


class Split(NamedTuple):
    """How a tensor is divided among ranks. As in `torch.chunk`, the last may get less, or nothing.

    With `dim=None`, every rank holds the entire tensor.
    """

    shape: tuple[int, ...]
    ranks: int
    dim: int | None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_replicated(self) -> bool:
        """Whether each rank's shard is the tensor itself."""
        return self.dim is None or not self.numel

    @property
    def chunk(self) -> int:
        """The length of the largest shard along `dim`."""
        assert self.dim is not None
        return -(-self.shape[self.dim] // self.ranks)

    @property
    def piece(self) -> int:
        """The number of elements in the largest shard. Collectives pad every shard to this."""
        return math.prod(self.local_shape(0))

    def span(self, rank: int) -> tuple[int, int]:
        """The start and length of a rank's shard along `dim`."""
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
    """Split along `dim`. The default is dim 0, unless another dim avoids much padding."""
    if not shape or 0 in shape:
        return Split(shape, ranks, None)
    if dim is not None:
        return Split(shape, ranks, dim % len(shape))
    first, *others = (Split(shape, ranks, each) for each in range(len(shape)))
    best = min((first, *others), key=lambda each: each.piece)
    saves_share = first.piece > _PADDING_RATIO * best.piece
    saves_many = (first.piece - best.piece) * ranks > _PADDING_ELEMENTS
    return best if saves_share and saves_many else first
