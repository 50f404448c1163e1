"""Boxes: rectangular regions of a tensor."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

Box = tuple[tuple[int, int], ...]
"""A start and a length for each dim."""

PIECE_BYTES = 8 << 20
"""The most that one read, one message or one chunk of a checkpoint holds."""


def full(shape: Sequence[int]) -> Box:
    return tuple((0, size) for size in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(length for _, length in box)


def numel(box: Box) -> int:
    return math.prod(shape_of(box))


def along(box: Box, dim: int, start: int, length: int) -> Box:
    return (*box[:dim], (start, length), *box[dim + 1 :])


def overlap(one: Box, other: Box) -> Box | None:
    common = []
    for (a, a_length), (b, b_length) in zip(one, other, strict=True):
        start, end = max(a, b), min(a + a_length, b + b_length)
        if end <= start:
            return None
        common.append((start, end - start))
    return tuple(common)


def view(tensor: Tensor, box: Box, part: Box) -> Tensor:
    """Return the view of `part`, given a tensor that holds the elements of `box`."""
    for dim, (outer, inner) in enumerate(zip(box, part, strict=True)):
        if outer != inner:
            tensor = tensor.narrow(dim, inner[0] - outer[0], inner[1])
    return tensor


def pieces(box: Box, itemsize: int) -> Iterator[Box]:
    """Split a box, in row-major order, into boxes of at most `PIECE_BYTES`."""
    count = numel(box)
    if count * itemsize <= PIECE_BYTES or count == 1:
        if count:
            yield box
        return
    dim = next(dim for dim, (_, length) in enumerate(box) if length > 1)
    start, length = box[dim]
    step = max(PIECE_BYTES // (count // length * itemsize), 1)
    for first in range(start, start + length, step):
        yield from pieces(along(box, dim, first, min(step, start + length - first)), itemsize)
