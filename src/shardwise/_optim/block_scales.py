"""The scales of bitsandbytes' 8-bit moments, of which there is one for each block of values.

A rank forms its blocks from its own shard. So the codes are sharded as the weight is, but which
scale belongs to a code depends on how the weight was cut. In one process it is not cut at all.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from shardwise import _private
from shardwise._files import boxes
from shardwise._files.boxes import Box
from shardwise._files.stored import Stored, row_major

BLOCK = 256


def blocks_in(box: Box) -> int:
    return -(-boxes.numel(box) // BLOCK)


class Cuts(NamedTuple):
    """A tensor is cut into `counts[i]` chunks along `dims[i]`, for each i in turn."""

    shape: tuple[int, ...]
    counts: tuple[int, ...] = ()
    dims: tuple[int, ...] = ()

    @staticmethod
    def of(shard: DTensor) -> "Cuts":
        axes, mesh = _private.cut_order(shard.placements), shard.device_mesh
        dims = tuple(shard.placements[axis].dim for axis in axes)  # type: ignore[attr-defined]
        return Cuts(tuple(shard.shape), tuple(mesh.size(axis) for axis in axes), dims)

    def box(self, cell: Sequence[int]) -> Box:
        box = boxes.full(self.shape)
        for index, count, dim in zip(cell, self.counts, self.dims, strict=True):
            start, length = box[dim]
            chunk = -(-length // count)
            first = min(index * chunk, length)
            box = boxes.along(box, dim, start + first, min(chunk, length - first))
        return box

    @property
    def most_blocks(self) -> int:
        return blocks_in(self.box([0] * len(self.counts)))


def sharded(scales: Tensor, shard: DTensor) -> DTensor:
    """All ranks' scales as one DTensor, with a leading dim for each cut, and padded.

    It has their bytes, since `load_state_dict` would cast floats to the weight's dtype.
    """
    cuts, axes, mesh = Cuts.of(shard), _private.cut_order(shard.placements), shard.device_mesh
    box, own = cuts.box([mesh.get_local_rank(axis) for axis in axes]), _private.box_of(shard)
    if box != own and (boxes.numel(box) or boxes.numel(own)):
        raise RuntimeError(
            f"8-bit state cannot be sharded as {shard.placements}. Use a 32-bit optimizer."
        )
    padded = torch.nn.functional.pad(scales, (0, cuts.most_blocks - scales.shape[-1]))
    data = padded.contiguous().view(torch.uint8)
    placements: list[Placement] = [
        Shard(axes.index(axis)) if axis in axes else Replicate() for axis in range(mesh.ndim)
    ]
    part = data.view(*[1] * len(axes), *data.shape)
    return _private.dtensor(part, mesh, placements, (*cuts.counts, *data.shape))


def own(scales: Tensor, cuts: Cuts, blocks: int) -> Tensor:
    """A view of what `sharded` was given."""
    return _private.local(scales)[(0,) * len(cuts.counts)].view(torch.float32)[..., :blocks]


class Run(NamedTuple):
    """Consecutive scales of the shard that had `box`."""

    box: Box
    first: int
    scales: Tensor


def read(stored: Stored, cuts: Cuts, box: Box) -> list[Run]:
    """Only the scales that the codes in `box` need."""
    runs, width = [], torch.float32.itemsize // stored.dtype.itemsize
    for cell in itertools.product(*map(range, cuts.counts)):
        saved = cuts.box(cell)
        if (common := boxes.overlap(saved, box)) is None:
            continue
        steps = list(zip(common, saved, row_major(boxes.shape_of(saved)), strict=True))
        first = sum((start - origin) * step for (start, _), (origin, _), step in steps) // BLOCK
        last = sum((start + n - 1 - origin) * step for (start, n), (origin, _), step in steps)
        span = (first * width, (last // BLOCK + 1 - first) * width)
        scales = stored.get((*((each, 1) for each in cell), *stored.box[len(cell) : -1], span))
        runs.append(Run(saved, first, scales[(0,) * len(cell)].view(torch.float32)))
    return runs


def reblock(codes: Tensor, box: Box, runs: Sequence[Run], qmap: Tensor) -> Tensor:
    """Return the scales of blocks formed from `box`. The codes change only where they must."""
    if codes.dim() > len(box):  # AdEMAMix stacks two moments.
        layers = ([run._replace(scales=run.scales[i]) for run in runs] for i in range(len(codes)))
        return torch.stack([reblock(codes[i], box, each, qmap) for i, each in enumerate(layers)])
    if len(runs) == 1 and runs[0].box == box:
        return runs[0].scales.to(codes.device, copy=True)
    of_codes = torch.empty(codes.shape, dtype=torch.float32, device=codes.device)
    for run in runs:
        common = boxes.overlap(run.box, box)
        assert common is not None
        places = torch.zeros((), dtype=torch.int64, device=codes.device)
        for (start, length), (origin, size) in zip(common, run.box, strict=True):
            along = torch.arange(start - origin, start - origin + length, device=codes.device)
            places = places[..., None] * size + along
        index = places.floor_divide_(BLOCK).sub_(run.first)
        boxes.view(of_codes, box, common).copy_(run.scales.to(codes.device)[index])
    flat = of_codes.view(-1)
    scales = flat[::BLOCK].clone()
    if torch.equal(scales.repeat_interleave(BLOCK)[: len(flat)], flat):
        return scales
    from bitsandbytes import functional

    unscaled = functional.dequantize_blockwise(
        codes.view(-1), absmax=torch.ones_like(scales), code=qmap, blocksize=BLOCK
    )
    new, state = functional.quantize_blockwise(flat.mul_(unscaled), code=qmap, blocksize=BLOCK)
    codes.copy_(new.view(codes.shape))
    return state.absmax


def fits(scales: Stored, cuts: Cuts, codes: Sequence[int]) -> bool:
    """Whether there are as many as codes of this shape have, if they were cut in this way."""
    stacked = codes[: len(codes) - len(cuts.shape)]
    blocks = cuts.most_blocks * torch.float32.itemsize // scales.dtype.itemsize
    is_known = scales.dtype in (torch.uint8, torch.float32) and math.prod(cuts.counts) > 0
    return is_known and tuple(scales.shape) == (*cuts.counts, *stacked, blocks)
