"""Keeping in-place edits that were made to full weights."""

import warnings

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import _private
from shardwise._engine.unit import Weight
from shardwise._wire import pieces
from shardwise._wire.link import Link

LOW_PRECISION_EDIT = (
    "{} is edited in {}, the dtype that the model computes in, which loses precision. "
    "Edit it between steps, or through `parameters()`."
)


def write_back(weight: Weight, full: Tensor | None, dtype: torch.dtype, link: Link) -> None:
    """Each element takes its value from the first rank that changed it.

    So an edit counts once whether one rank or all of them made it, edits of different rows all
    count, and elements that nobody changed keep their full precision. All ranks call this; those
    without a copy pass `None`.
    """
    split, shard = weight.split, weight.local
    if dtype.itemsize < shard.dtype.itemsize:
        warnings.warn(LOW_PRECISION_EDIT.format(weight.name, dtype), stacklevel=1)
    # The extra element of a row says whether its sender has a copy.
    sent = torch.zeros(link.ranks, split.piece + 1, dtype=dtype, device=link.device)
    if full is not None:
        rows = pieces.row_parts(sent[:, :-1], split)
        _private.copy_all(rows, pieces.full_parts(full.detach(), split))
        sent[:, -1] = 1
    received = sent
    if link.ranks > 1:
        received = torch.empty_like(sent)
        work = dist.all_to_all_single(
            received.view(torch.uint8), sent.view(torch.uint8), group=link.group(), async_op=True
        )
        link.wait([work], f"the edits to {weight.name}")
    if shard.numel():
        values = received[:, : shard.numel()]
        before = shard.reshape(-1).to(dtype)
        changed = (values != before) & (values.isnan() & before.isnan()).logical_not()
        changed &= received[:, -1:] != 0
        first = values.gather(0, changed.to(torch.uint8).argmax(0, keepdim=True))[0]
        merged = torch.where(changed.any(0), first.to(shard.dtype), shard.reshape(-1))
        shard.copy_(merged.view(shard.shape))
