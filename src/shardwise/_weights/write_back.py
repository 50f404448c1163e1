"""Writing in-place edits of unsharded weights back to the shards."""

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import _private
from shardwise._comm.communicator import Axis
from shardwise._spec import pieces
from shardwise._spec.dims import REPLICATE, SHARD
from shardwise._weights.shard_tensor import lineage_of
from shardwise._weights.unit import ShardedWeight


def low_precision_edit(weight: ShardedWeight) -> RuntimeError:
    return RuntimeError(
        f"{weight.name} is modified in place while the model computes with a {weight.dtype} copy "
        f"of it, which would lose the precision of its {weight.local.dtype} shard and drop small "
        "changes. Edit it between steps, or keep it in its own dtype with "
        "Precision(param_dtype_override_fn=...)."
    )


def _differs(values: Tensor, before: Tensor) -> Tensor:
    seen = before.to(values.dtype)
    return (values != seen) & (values.isnan() & seen.isnan()).logical_not()


def merged(copies: Tensor, before: Tensor) -> Tensor:
    """`before`, with each element from the first of the stacked `copies` in which it differs."""
    changed = _differs(copies, before)
    first = copies.gather(0, changed.to(torch.uint8).argmax(0, keepdim=True))[0]
    return torch.where(changed.any(0), first.to(before.dtype), before)


def _first_changes(axis: Axis, rows: Tensor, changed: Tensor, what: str) -> tuple[Tensor, Tensor]:
    """This rank's row of values, each from the first rank that changed it, and whether any did.

    An all-to-all would be shorter, but NCCL would keep buffers for every pair of ranks after it.
    """
    if not axis.communicates:
        return rows[0], changed[0]
    group, nobody = axis.group(), axis.ranks
    first = torch.full_like(changed, nobody, dtype=torch.int32).masked_fill_(changed, axis.rank)
    axis.comm.wait([dist.all_reduce(first, dist.ReduceOp.MIN, group, async_op=True)], what)
    # Only one rank sends anything but zeros for an element, so the sum of the bytes is its value.
    sent = rows.unsqueeze(-1).view(torch.uint8) * (first == axis.rank).unsqueeze(-1)
    received = torch.empty_like(sent[0]).view(-1)
    work = _private.reduce_scatter(received, sent.view(-1), group=group, async_op=True)
    axis.comm.wait([work], what)
    return received.view(rows.dtype), first[axis.rank] != nobody


def write_back(weight: ShardedWeight, unsharded: Tensor | None, dtype: torch.dtype) -> None:
    """Give each element of the shards its value from the first rank that changed it.

    So an edit counts once whether one rank or all of them made it, edits of different rows all
    count, and elements that nobody changed keep their precision. All ranks call this. Those
    without a copy pass `None`, and `dtype` is the copies' dtype.
    """
    split, shard, what = weight.split, weight.local, f"the edits to {weight.name}"
    mesh = weight.mesh
    axis, replicas = mesh.axes[SHARD], mesh.axes[REPLICATE]
    lineage_of(weight.shard).note()
    if not split.piece:
        return
    before = shard.reshape(-1).to(mesh.comm.device)
    padded = torch.zeros(split.piece, dtype=dtype, device=mesh.comm.device)
    padded[: len(before)] = before
    seen = axis.stacked(padded, what)
    rows = seen.clone()
    if unsharded is not None:
        edited = pieces.tensor_parts(unsharded.detach(), split)
        _private.copy_all(pieces.row_parts(rows, split), edited)
    values, changed = _first_changes(axis, rows, _differs(rows, seen), what)
    if shard.numel():
        after = torch.where(changed[: len(before)], values[: len(before)].to(shard.dtype), before)
        if replicas.ranks > 1:
            after = merged(replicas.stacked(after, what), before)
        shard.copy_(after.view(shard.shape))
