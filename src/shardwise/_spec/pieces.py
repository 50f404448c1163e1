"""Views that match the shards of a tensor with the rows of a collective's buffer.

A *piece* is a shard that is padded to the size of the largest, as collectives need it.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from shardwise._spec.layout import Split


def own_part(tensor: Tensor, split: Split, rank: int) -> Tensor:
    """A rank's shard, as a view of the tensor."""
    return tensor if split.dim is None else tensor.narrow(split.dim, *split.span(rank))


def shard_in(piece: Tensor, split: Split, rank: int) -> Tensor:
    """A rank's shard, which lies contiguous at the start of its piece."""
    shape = split.local_shape(rank)
    return piece[: math.prod(shape)].view(shape)


def row_parts(rows: Tensor, split: Split) -> list[Tensor]:
    """Views of `rows`, [ranks, piece], that pair up with `tensor_parts` and leave out padding.

    There are at most two, whatever the number of ranks: all shards of the largest size, and a
    shorter one.
    """
    if split.dim is None or split.is_replicated:
        return [rows.view(split.ranks, *split.shape)]
    count, rest = divmod(split.shape[split.dim], split.chunk)
    parts = [rows[:count].view(count, *split.local_shape(0))]
    if rest:
        parts.append(shard_in(rows[count], split, count))
    return parts


def tensor_parts(tensor: Tensor, split: Split) -> list[Tensor]:
    """The views of the unsharded tensor that pair up with `row_parts`."""
    dim = split.dim
    if dim is None or split.is_replicated:
        return [tensor.expand(split.ranks, *split.shape)]
    chunk = split.chunk
    count, rest = divmod(split.shape[dim], chunk)
    even = tensor.narrow(dim, 0, count * chunk) if rest else tensor
    even = even.view(*split.shape[:dim], count, chunk, *split.shape[dim + 1 :])
    parts = [even.movedim(dim, 0) if dim else even]
    if rest:
        parts.append(tensor.narrow(dim, count * chunk, rest))
    return parts


def repeated(views: list[Tensor], starts: Sequence[int]) -> list[Tensor]:
    """Extend views of one tensor, by a new dim 0, over equal tensors in the same buffer.

    `starts` are those of all the tensors, in elements, and are evenly spaced.
    """
    if len(starts) == 1:
        return views
    step = starts[1] - starts[0]
    return [each.as_strided((len(starts), *each.shape), (step, *each.stride())) for each in views]
