"""Sending the parts of sharded tensors to the one rank that reads them, through host memory."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from shardwise._comm.communicator import Communicator
from shardwise._files import boxes
from shardwise._files.boxes import Box
from shardwise._files.stored import bytes_of
from shardwise._spec.layout import Split
from shardwise._weights.holdings import Holdings, Part


def _owners(part: Part, reader: int) -> Iterator[tuple[int, Box]]:
    """Each global rank whose part the reader needs, with its box. Of replicas, the nearest."""
    table = part.mesh.mesh.cpu().numpy()
    (own,) = numpy.argwhere(table == reader)
    axes = zip(part.placements, table.shape, own, strict=True)
    ranges = [[at] if placement.is_replicate() else range(size) for placement, size, at in axes]
    for coordinate in itertools.product(*ranges):
        box = boxes.full(part.shape)
        for placement, size, at in zip(part.placements, table.shape, coordinate, strict=True):
            if (dim := getattr(placement, "dim", None)) is not None:
                start, length = Split((box[dim][1],), size, 0).span(int(at))
                box = boxes.along(box, dim % len(box), box[dim][0] + start, length)
        yield int(table[coordinate]), box


def divisor_of(part: Part) -> int | None:
    """For a gradient that is not reduced yet, what the sum of the ranks' parts is divided by."""
    kinds: list[Any] = [getattr(each, "reduce_op", None) for each in part.placements]
    if not set(kinds) <= {None, "sum", "avg"}:
        raise RuntimeError(f"One rank alone cannot read a tensor with {part.placements}.")
    sizes = (part.mesh.size(axis) for axis, kind in enumerate(kinds) if kind == "avg")
    return math.prod(sizes) if any(kinds) else None


@contextlib.contextmanager
def beside_training(comm: Communicator, holdings: Holdings) -> Iterator[None]:
    """On a stream of its own, since the training stream may be waiting for the reader."""
    if comm.device.type == "cpu":
        yield
        return
    torch.accelerator.set_device_index(comm.device)
    stream = torch.Stream(comm.device)
    for event in list(holdings.events.values()):
        stream.wait_event(event)
    with stream:
        yield


def run(
    comm: Communicator,
    reader: int,
    parts: Sequence[tuple[Part, Tensor, torch.dtype]],
    outputs: Sequence[Tensor],
) -> Exception | None:
    """All ranks call this with their local tensors, and the reader with zeros to fill.

    It copies one small piece at a time. An error in a copy is returned, so that nobody is left
    waiting.
    """
    me, error = comm.members[comm.rank], None
    for index, (part, local, dtype) in enumerate(parts):
        divisor = divisor_of(part)
        for owner, box in _owners(part, comm.members[reader]):
            if owner != me and comm.rank != reader:
                continue
            for piece in boxes.pieces(box, dtype.itemsize):
                values = torch.empty(boxes.shape_of(piece), dtype=dtype, device="cpu")
                if owner != me:
                    what = f"rank {owner} to send its part of a tensor"
                    comm.receive(bytes_of(values), comm.members.index(owner), what)
                else:
                    try:
                        values.copy_(boxes.view(local, box, piece))
                    except Exception as failure:
                        error = failure
                if comm.rank != reader:
                    comm.send(bytes_of(values), reader, "a rank to take its part of a tensor")
                    continue
                target = boxes.view(outputs[index], boxes.full(part.shape), piece)
                target.copy_(values if divisor is None else target + values / divisor)
    return error
