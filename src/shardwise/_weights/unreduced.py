"""Gradients whose reduction has been put off. They are kept in the shard's `.grad`.

- An *unreduced* gradient, as under `no_sync`, is this rank's own unsharded gradient.
- A *replica* gradient, as under `set_requires_all_reduce(False)`, has been reduce-scattered within
  each replica, and waits for the all-reduce among the replicas.

Both are DTensors with `Partial("avg")` placements. So `zero_grad`, scaling them and reading them
all mean what they should.
"""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from shardwise import _private
from shardwise._comm.mesh import from_local
from shardwise._spec.dims import REPLICATE, SHARD
from shardwise._weights.unit import ShardedWeight

_MEAN = Partial("avg")


def is_unreduced(grad: Tensor | None) -> bool:
    # The type comes first, since comparing placements of different classes is slow.
    last = grad.placements[-1] if isinstance(grad, DTensor) else None
    return type(last) is Partial and last == _MEAN


def any_among(weights: list[ShardedWeight]) -> bool:
    grads = [weight.shard.grad for weight in weights]
    lasts = {type(each.placements[-1]) for each in grads if isinstance(each, DTensor)}
    return Partial in lasts and any(map(is_unreduced, grads))


def local_of(weight: ShardedWeight) -> Tensor | None:
    """This rank's unsharded gradient, if the weight's gradient is unreduced."""
    grad = weight.shard.grad
    return _private.local(grad) if is_unreduced(grad) else None


def make(weight: ShardedWeight) -> Tensor:
    """As `local_of`, after turning the gradient into an unreduced one if it is not."""
    local = local_of(weight)
    if local is None:
        shard, reduced = weight.shard, weight.shard.grad
        local = torch.zeros(weight.split.shape, dtype=weight.grad_dtype, device=shard.device)
        if (of_replica := replica_shard_of(weight)) is not None:
            add_reduced(weight, local, of_replica)
        elif isinstance(reduced, DTensor):
            reduced = reduced.redistribute(placements=shard.placements)
            add_reduced(weight, local, _private.local(reduced))
        shard.grad = wrap(weight, local)
    return local


def wrap(weight: ShardedWeight, local: Tensor) -> DTensor:
    """This rank's unsharded gradient, as an unreduced one."""
    placements = weight.spec.placements(REPLICATE, SHARD)
    return from_local(local, weight.shard.device_mesh, placements, weight.shape)


def add_reduced(weight: ShardedWeight, local: Tensor, shard: Tensor) -> None:
    """Add a shard of a reduced gradient, scaled so that the later reduction gives it back."""
    copies = replicas_of(weight) * (weight.split.ranks if weight.split.dim is None else 1)
    weight.spec.shard_part(local).add_(shard, alpha=weight.unit.grad_divisor / copies)


def replicas_of(weight: ShardedWeight) -> int:
    return weight.spec.dims[REPLICATE].size


def replica_shard_of(weight: ShardedWeight) -> Tensor | None:
    """This rank's shard of the weight's gradient, if that is a replica gradient."""
    grad = weight.shard.grad
    if isinstance(grad, DTensor) and grad.placements[0] == _MEAN and not is_unreduced(grad):
        return _private.local(grad)
    return None


def add_replica_shard(weight: ShardedWeight, term: Tensor) -> None:
    """Accumulate this replica's term in the sum that the all-reduce will make."""
    grad = weight.shard.grad
    own = (term * replicas_of(weight)).to(weight.mesh.shard_device, weight.grad_dtype)
    if (local := local_of(weight)) is not None:
        return add_reduced(weight, local, own)
    if isinstance(grad, DTensor):
        own += _private.local(grad)
    placements = weight.spec.placements(REPLICATE)
    weight.shard.grad = from_local(own, weight.shard.device_mesh, placements, weight.shape)
