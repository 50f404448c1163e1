"""Keeping in-place edits that were made to full weights."""

import warnings

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import _private
from shardwise._engine import lending
from shardwise._engine.unit import Weight
from shardwise._wire import pieces

LOW_PRECISION_EDIT = (
    "{} is edited in {}, the dtype that the model computes in, which loses precision. "
    "Edit it between steps, or through `parameters()`."
)


def _merged(values: Tensor, before: Tensor, has_copy: Tensor | None = None) -> Tensor:
    """`before`, with each element from the first of the `values` in which it differs."""
    seen = before.to(values.dtype)
    changed = (values != seen) & (values.isnan() & seen.isnan()).logical_not()
    if has_copy is not None:
        changed &= has_copy
    first = values.gather(0, changed.to(torch.uint8).argmax(0, keepdim=True))[0]
    return torch.where(changed.any(0), first.to(before.dtype), before)


def write_back(weight: Weight, full: Tensor | None, dtype: torch.dtype) -> None:
    """Each element takes its value from the first rank that changed it.

    So an edit counts once whether one rank or all of them made it, edits of different rows all
    count, and elements that nobody changed keep their full precision. All ranks call this; those
    without a copy pass `None`.
    """
    split, shard, what = weight.split, weight.local, f"the edits to {weight.name}"
    link, axis = weight.grid.link, weight.grid.shard
    if dtype.itemsize < shard.dtype.itemsize:
        warnings.warn(LOW_PRECISION_EDIT.format(weight.name, dtype), stacklevel=1)
    # The extra element of a row says whether its sender has a copy.
    sent = torch.zeros(axis.ranks, split.piece + 1, dtype=dtype, device=link.device)
    if full is not None:
        rows = pieces.row_parts(sent[:, :-1], split)
        _private.copy_all(rows, pieces.full_parts(full.detach(), split))
        sent[:, -1] = 1
    received = sent
    if axis.ranks > 1:
        received = torch.empty_like(sent)
        work = dist.all_to_all_single(
            received.view(torch.uint8), sent.view(torch.uint8), group=axis.group(), async_op=True
        )
        link.wait([work], what)
    if shard.numel():
        before = shard.reshape(-1).to(link.device)
        merged = _merged(received[:, : shard.numel()], before, received[:, -1:] != 0)
        if weight.grid.replicate.ranks > 1:
            merged = _merged(weight.grid.replicate.stacked(merged, what), before)
        shard.copy_(merged.view(shard.shape))


def write_back_whole(weight: Weight, whole: Tensor) -> None:
    """`write_back`, for edits that only some ranks of the tensor axis may have made."""
    grid = weight.grid
    if grid.tensor.ranks > 1:
        copies = grid.tensor.stacked(whole.detach(), f"the edits to {weight.name}")
        whole = grid.part_of(_merged(copies, lending.whole(weight)), weight.cut).contiguous()
    write_back(weight, whole, weight.local.dtype)
