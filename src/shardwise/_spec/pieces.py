"""Views that match a full tensor with the rows of a message."""

import math

import torch
from torch import Tensor

from shardwise._spec.layout import Split


def own_part(full: Tensor, split: Split, rank: int) -> Tensor:
    return full if split.dim is None else full.narrow(split.dim, *split.span(rank))


def cut(full: Tensor, split: Split, rank: int, device: torch.device) -> Tensor:
    """A rank's shard, in contiguous memory of its own. A meta tensor stays one."""
    part = own_part(full.detach(), split, rank)
    device = part.device if part.is_meta else device
    return part.to(device, memory_format=torch.contiguous_format, copy=True)


def shard_in(row: Tensor, split: Split, rank: int) -> Tensor:
    """A rank's shard, which lies contiguous at the start of its padded piece."""
    shape = split.local_shape(rank)
    return row[: math.prod(shape)].view(shape)


def row_parts(rows: Tensor, split: Split) -> list[Tensor]:
    """Views of `rows`, [ranks, piece], that pair up with `full_parts` and leave out padding.

    There are at most two, whatever the number of ranks: the full shards, and a short one.
    """
    if split.dim is None or split.is_whole:
        return [rows.view(split.ranks, *split.shape)]
    whole, rest = divmod(split.shape[split.dim], split.chunk)
    parts = [rows[:whole].view(whole, *split.local_shape(0))]
    if rest:
        parts.append(shard_in(rows[whole], split, whole))
    return parts


def full_parts(full: Tensor, split: Split) -> list[Tensor]:
    dim = split.dim
    if dim is None or split.is_whole:
        return [full.expand(split.ranks, *split.shape)]
    chunk = split.chunk
    whole, rest = divmod(split.shape[dim], chunk)
    even = full.narrow(dim, 0, whole * chunk) if rest else full
    even = even.view(*split.shape[:dim], whole, chunk, *split.shape[dim + 1 :])
    parts = [even.movedim(dim, 0) if dim else even]
    if rest:
        parts.append(full.narrow(dim, whole * chunk, rest))
    return parts
