"""Putting this rank's shard of a reduced gradient into `.grad`, past the user's hooks."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._weights import unreduced
from shardwise._weights.shard_tensor import Lineage, marked
from shardwise._weights.unit import ShardedWeight


def has_hooks(weight: ShardedWeight) -> bool:
    return bool(_private.hooks_of(weight.shard) or _private.accumulate_hooks_of(weight.shard))


def accumulate(weight: ShardedWeight, reduced: Tensor) -> None:
    """Add to `.grad` directly, without autograd or hooks."""
    shard, grad = weight.shard, weight.shard.grad
    if grad is None:
        shard.grad = _private.like(shard, reduced)
    elif (local := unreduced.local_of(weight)) is not None:
        unreduced.add_reduced(weight, local, reduced)
    elif isinstance(grad, DTensor) and grad.placements == shard.placements:
        _private.local(grad).add_(reduced)
    else:
        shard.grad = grad + _private.like(shard, reduced)


def for_autograd(weight: ShardedWeight, reduced: Tensor) -> DTensor:
    """In the form that `.grad` has now, so that adding the two needs no communication."""
    local = unreduced.local_of(weight)
    if local is None:
        return _private.like(weight.shard, reduced)
    local = torch.zeros_like(local)
    unreduced.add_reduced(weight, local, reduced)
    return unreduced.wrap(weight, local)


def deliver(results: dict[ShardedWeight, Tensor]) -> None:
    """Accumulate the gradients that no backward of this rank will, and run their hooks."""
    while results:
        weight, reduced = results.popitem()
        if has_hooks(weight) and weight.shard.requires_grad:
            adapt_hooks(weight)
            _private.backward_into(weight.shard, for_autograd(weight, reduced))
        else:
            with _private.hidden():
                accumulate(weight, reduced)


class _Hook:
    """A user's gradient hook. It never gets `None`, and may mix in plain full tensors."""

    def __init__(self, hook: Callable[[Tensor], Tensor | None], weight_id: int) -> None:
        self._hook, self._weight_id = hook, weight_id

    def __call__(self, grad: DTensor | None) -> Tensor | None:
        if grad is None:
            return None
        with _private.plain_as_replicated():
            result = self._hook(marked(grad, Lineage(self._weight_id)))
        if result is None or not isinstance(grad, DTensor):
            return result
        if not isinstance(result, DTensor):
            result = DTensor.from_local(result, grad.device_mesh, run_check=False)
        return result.redistribute(placements=grad.placements)


def adapt_hooks(weight: ShardedWeight) -> None:
    hooks = _private.hooks_of(weight.shard)
    for key, hook in hooks.items():
        if not isinstance(hook, _Hook):
            hooks[key] = _Hook(hook, weight.id)
