"""Gradients that wait for their reduce, as under `no_sync`.

Such a gradient is the shard's `.grad`: a DTensor whose value is the mean of the ranks' full-size
parts. So `zero_grad`, scaling and reading it all mean what they should. Likewise an *unshared*
gradient, which is reduced within each replica, and is the mean of the replicas' shards.
"""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from shardwise import _private
from shardwise._comm.mesh import from_local
from shardwise._spec import pieces
from shardwise._weights.unit import ShardedWeight

_MEAN = Partial("avg")


def is_unreduced(grad: Tensor | None) -> bool:
    # Comparing placements of different classes is slow.
    last = grad.placements[-1] if isinstance(grad, DTensor) else None
    return type(last) is Partial and last == _MEAN


def unshared_of(weight: ShardedWeight) -> Tensor | None:
    """This rank's shard, if the weight's gradient is unshared."""
    grad = weight.shard.grad
    if isinstance(grad, DTensor) and grad.placements[0] == _MEAN and not is_unreduced(grad):
        return _private.local(grad)
    return None


def add_unshared(weight: ShardedWeight, share: Tensor) -> None:
    """Add this replica's share in a shard of the mean."""
    mesh, grad = weight.mesh, weight.shard.grad
    own = (share * mesh.replicate.ranks).to(weight.home, weight.grad_dtype)
    if (part := part_of(weight)) is not None:
        return add_reduced(weight, part, own)
    if isinstance(grad, DTensor):
        own += _private.local(grad)
    placements = mesh.unshared_placements(weight.split, weight.cut)
    weight.shard.grad = from_local(own, weight.shard.device_mesh, placements, weight.shape)


def part_of(weight: ShardedWeight) -> Tensor | None:
    """This rank's full-size part, if the weight's gradient is unreduced."""
    grad = weight.shard.grad
    return _private.local(grad) if is_unreduced(grad) else None


def make(weight: ShardedWeight) -> Tensor:
    """`part_of`, turning the gradient into an unreduced one first if it is not."""
    part = part_of(weight)
    if part is None:
        shard, reduced = weight.shard, weight.shard.grad
        part = torch.zeros(weight.split.shape, dtype=weight.grad_dtype, device=shard.device)
        if (unshared := unshared_of(weight)) is not None:
            add_reduced(weight, part, unshared)
        elif isinstance(reduced, DTensor):
            reduced = reduced.redistribute(placements=shard.placements)
            add_reduced(weight, part, _private.local(reduced))
        shard.grad = wrap(weight, part)
    return part


def wrap(weight: ShardedWeight, part: Tensor) -> DTensor:
    placements = weight.mesh.unreduced_placements(weight.cut)
    return from_local(part, weight.shard.device_mesh, placements, weight.shape)


def add_reduced(weight: ShardedWeight, part: Tensor, shard: Tensor) -> None:
    """Add a shard of a reduced gradient, scaled so that the later reduce gives it back."""
    split, mesh = weight.split, weight.mesh
    copies = mesh.data_ranks if split.dim is None else mesh.replicate.ranks
    factor = (weight.unit.settings.divisor or mesh.data_ranks) / copies
    pieces.own_part(part, split, mesh.shard.rank).add_(shard, alpha=factor)
