"""Gradients whose reduction has been put off. They are kept in the shard's `.grad`.

- An *unreduced* gradient, as under `no_sync`, is this rank's own unsharded gradient.
- A *replica* gradient, as under `set_requires_all_reduce(False)`, has been reduce-scattered within
  each replica, and waits for the all-reduce among the replicas.

Both are DTensors with `Partial("avg")` placements. So `zero_grad`, scaling them and reading them
all mean what they should. `.grad` stays the same object while its form changes, as the user may
hold it.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from shardwise import _private
from shardwise._comm.mesh import from_local, is_replicated
from shardwise._spec.dims import REPLICATE, SHARD
from shardwise._weights.shard_tensor import LINEAGE, Lineage, as_gradient, has_lineage, lineage_of
from shardwise._weights.unit import ShardedWeight

_MEAN = Partial("avg")
_REDUCED, _LEFT = "shardwise_reduced", "shardwise_left_behind"

left_behind: "weakref.WeakSet[Lineage]" = weakref.WeakSet()
"""The lineages of aliases, such as `.grad.data`, whose gradient has moved to other memory."""


class _Reduced(NamedTuple):
    """What `.grad` was before it was put off. Aliases, such as its `.data`, still point here."""

    local: Tensor
    lineage: Lineage


def is_unreduced(grad: Tensor | None) -> bool:
    # The type comes first, since comparing placements of different classes is slow.
    last = grad.placements[-1] if isinstance(grad, DTensor) else None
    return type(last) is Partial and last == _MEAN


def any_among(weights: list[ShardedWeight]) -> bool:
    grads = [weight.shard.grad for weight in weights]
    lasts = {type(each.placements[-1]) for each in grads if isinstance(each, DTensor)}
    return Partial in lasts and any(map(is_unreduced, grads))


def _is_full(grad: DTensor, shard: DTensor) -> bool:
    """As a view of a shard is, and what is computed from an unreduced gradient."""
    return grad.placements != shard.placements and is_replicated(grad)


def grad_to_add_to(weight: ShardedWeight) -> DTensor | None:
    """The weight's `.grad`. A full one that the user has assigned is replaced by its shard."""
    shard, grad = weight.shard, weight.shard.grad
    if grad is None or (isinstance(grad, DTensor) and not _is_full(grad, shard)):
        return grad
    with _private.hidden():
        if isinstance(grad, DTensor):
            _leave_behind(full := _private.local(grad))
            _private.rebind(grad, weight.shard_of(full))
            return as_gradient(grad, weight.id)
        storage = weakref.ref(grad.untyped_storage())
        shard.grad = grad = as_gradient(weight.shard_of(grad), weight.id)
    if storage() is not None:
        raise RuntimeError(
            f"The .grad of {weight.name} is a full tensor whose memory is also in use elsewhere, "
            "such as a view of a flat buffer. Backward adds only to this rank's shard, so that "
            "memory would not get the sum. Assign a copy, and read the result from .grad."
        )
    return grad


def _bytes_of(tensor: Tensor) -> range:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.itemsize
    return range(start, start + (last + 1) * tensor.itemsize if tensor.numel() else start)


def _leave_behind(full: Tensor) -> None:
    """It may be a part of a flat buffer, whose other parts stay usable."""
    lineage = Lineage(0)
    vars(full.untyped_storage()).setdefault(_LEFT, {})[lineage] = _bytes_of(full)
    left_behind.add(lineage)


def is_left_behind(tensor: DTensor) -> bool:
    if lineage_of(tensor) in left_behind:
        return True
    local = _private.local(tensor)
    if type(local) is not Tensor or not _private.has_memory(local):
        return False
    parts = vars(local.untyped_storage()).get(_LEFT, {}).values()
    own = _bytes_of(local) if parts else range(0)
    return any(max(own.start, each.start) < min(own.stop, each.stop) for each in parts)


def local_of(weight: ShardedWeight) -> Tensor | None:
    """This rank's unsharded gradient, if the weight's gradient is unreduced."""
    grad = weight.shard.grad
    return _private.local(grad) if is_unreduced(grad) else None


def make(weight: ShardedWeight) -> Tensor:
    """As `local_of`, after turning the gradient into an unreduced one if it is not."""
    local = local_of(weight)
    if local is None:
        shard, reduced = weight.shard, grad_to_add_to(weight)
        local = torch.zeros(weight.split.shape, dtype=weight.grad_dtype, device=shard.device)
        if (of_replica := replica_shard_of(weight)) is not None:
            add_reduced(weight, local, of_replica)
        elif reduced is not None:
            reduced = reduced.redistribute(placements=shard.placements)
            add_reduced(weight, local, _private.local(reduced))
        _put_off(weight, wrap(weight, local))
    return local


def _put_off(weight: ShardedWeight, values: DTensor) -> None:
    grad = weight.shard.grad
    if grad is None:
        weight.shard.grad = values
        return
    local, lineage = _private.local(grad), lineage_of(grad)
    before = vars(local).get(_REDUCED)
    if grad.placements == weight.shard.placements:  # type: ignore[attr-defined]
        before = _Reduced(local, lineage)
    left_behind.add(lineage)
    vars(_private.local(values))[_REDUCED] = before
    _private.rebind(as_gradient(grad, weight.id), values)  # type: ignore[arg-type]


def hand_over(weight: ShardedWeight) -> None:
    """Empty `.grad`, whose values are about to be reduced. The result will be added to it.

    It becomes `None`, unless the user may hold it or an alias. Then it becomes a shard of zeros.
    """
    shard: Any = weight.shard
    before, held = vars(_private.local(shard.grad)).get(_REDUCED), weakref.ref(shard.grad)
    if has_lineage(shard.grad):
        left_behind.add(lineage_of(shard.grad))
    shard.grad = None
    if before is not None and before.local.dtype != weight.grad_dtype:
        before = None
    if before is not None:
        zeros = before.local.zero_()
        left_behind.discard(before.lineage)
    elif held() is not None:
        zeros = torch.zeros(weight.local.shape, dtype=weight.grad_dtype, device=weight.local.device)
    else:
        return
    grad = values = _private.like(shard, zeros)
    if (own := held()) is not None:
        _private.rebind(grad := own, values)  # type: ignore[assignment]
    shard.grad = as_gradient(grad, weight.id)
    if before is not None:  # Ranks without it have a new lineage too.
        before.lineage.value = lineage_of(grad).value
        vars(grad)[LINEAGE] = before.lineage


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
    grad = grad_to_add_to(weight)
    own = (term * replicas_of(weight)).to(weight.mesh.shard_device, weight.grad_dtype)
    if (local := local_of(weight)) is not None:
        return add_reduced(weight, local, own)
    if grad is not None:
        own += _private.local(grad)
    placements = weight.spec.placements(REPLICATE)
    _put_off(weight, from_local(own, weight.shard.device_mesh, placements, weight.shape))


def refuse_hook(weight: ShardedWeight) -> None:
    """A hook gets what a reduction gives, and that would include the earlier backwards."""
    grad = weight.shard.grad
    if isinstance(grad, DTensor) and _MEAN in grad.placements and _private.local(grad).any():
        raise RuntimeError(
            f"{weight.name} has a gradient from backwards without gradient sync, and a new hook "
            "would act on those too. Register it before the first of them, or after zero_grad()."
        )
