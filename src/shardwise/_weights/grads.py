"""Putting this rank's shard of a reduced gradient into `.grad`, past the user's hooks."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._weights import unreduced
from shardwise._weights.shard_tensor import Lineage, as_gradient, has_lineage, lineage_of, marked
from shardwise._weights.unit import ShardedWeight, weight_of


def accumulator_of(leaf: Tensor) -> Any:
    """Autograd's node that adds to the leaf's `.grad`. It lasts while any graph has it."""
    with torch.enable_grad():
        return torch.autograd.graph.get_gradient_edge(leaf).node


def has_hooks(weight: ShardedWeight) -> bool:
    return any(_private.all_hooks_of(weight.shard))


def with_hooks(weights: Iterable[ShardedWeight]) -> list[ShardedWeight]:
    return [weight for weight in weights if any(_private.all_hooks_of(weight.shard))]


def accumulate(weight: ShardedWeight, reduced: Tensor) -> None:
    """Add to `.grad` directly, without autograd or hooks."""
    shard = weight.shard
    grad = None if shard.grad is None else unreduced.grad_to_add_to(weight)
    if grad is None:
        shard.grad = as_gradient(_private.like(shard, reduced), weight.id)
    elif (local := unreduced.local_of(weight)) is not None:
        unreduced.add_reduced(weight, local, reduced)
    elif grad.placements == shard.placements:
        _private.local(grad).add_(reduced)
    else:
        shard.grad = grad + _private.like(shard, reduced)


def for_autograd(weight: ShardedWeight, reduced: Tensor) -> DTensor:
    """In the form that `.grad` has now, so that adding the two needs no communication."""
    grad = unreduced.grad_to_add_to(weight)
    if not unreduced.is_unreduced(grad):
        return _private.like(weight.shard, reduced)
    local = torch.zeros_like(_private.local(grad))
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


def _address(grad: Tensor) -> int:
    return _private.local_or_self(grad).data_ptr()


class _Hook:
    """A user's gradient hook. It never gets `None`, and may mix in plain full tensors."""

    def __init__(self, hook: Callable[[Tensor], Tensor | None], weight: ShardedWeight) -> None:
        self._hook, self._weight, self._id = hook, weakref.ref(weight), weight.id

    def __call__(self, grad: DTensor | None) -> Tensor | None:
        if grad is None:
            return None
        known = getattr(self._weight(), "hook_grad", None)
        is_known = known is not None and _address(grad) == _address(known)
        lineage = lineage_of(known) if known is not None and is_known else Lineage(self._id)
        with _private.plain_as_replicated():
            result = self._hook(marked(grad, lineage))
        if result is None or not isinstance(grad, DTensor):
            return result
        if not isinstance(result, DTensor):
            result = DTensor.from_local(result, grad.device_mesh, run_check=False)
        return result.redistribute(placements=grad.placements)


def adapt_hooks(weight: ShardedWeight) -> None:
    hooks = _private.hooks_of(weight.shard)
    for key, hook in hooks.items():
        if not isinstance(hook, _Hook):
            hooks[key] = _Hook(hook, weight)


def as_gradient_of(tensor: Tensor, grad: Any) -> Any:
    """Autograd and the engine make gradients without a lineage. Each gets one when it is read."""
    if isinstance(grad, DTensor) and not has_lineage(grad):
        weight = weight_of(tensor)
        as_gradient(grad, 0 if weight is None else weight.id)
    return grad
