"""Parameters that were in a graph already when they were sharded.

A new parameter is sharded at the model's next call, and `model(x + model.new)` has used it by then.
That graph leads to the plain parameter, whose gradient has to reach the shard.
"""

import functools
import weakref
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor

from shardwise import _private
from shardwise._engine.runtime import runtime_of
from shardwise._weights.grads import accumulator_of
from shardwise._weights.unit import ShardedWeight

parameters: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()
"""By id."""

_CURE = "Call the model once before you use the new parameter outside it."


def forward_gradient(old: Tensor, weight: ShardedWeight, *, differs: bool) -> None:
    """The hook goes with the graph. `differs` says that the ranks had different values."""
    parameters[id(old)] = old
    accumulator_of(old).register_prehook(functools.partial(_to_shard, weight, differs))


def _to_shard(weight: ShardedWeight, differs: bool, grads: tuple[Tensor | None]) -> tuple[None]:
    """As an unreduced gradient, which the end of the backward reduces."""
    (grad,) = grads
    if grad is None or weight.is_orphan:
        return (None,)
    passes = runtime_of(weight).passes
    passes.open_backward().accumulates = True
    if differs:
        raise RuntimeError(
            f"{weight.name} was used before the call that sharded it, with different values on "
            f"the ranks. It now has rank 0's, so this gradient would be wrong. {_CURE}"
        )
    if weight.unit.parallelism.exchanges or torch.is_grad_enabled():
        raise RuntimeError(
            f"{weight.name} was used before the call that sharded it, which neither "
            f"create_graph=True nor expert_parallel supports. {_CURE}"
        )
    with _private.hidden():
        own = weight.spec.unsharded_part(grad.to_dense())
        passes.gradients.defer(weight.unit, {weight: own})
    return (None,)


def refuse_as_inputs(leaves: Iterable[Any], wanted: Container[int]) -> None:
    """Autograd would follow only the paths to the shard. `wanted` has the ids of its `inputs`."""
    for leaf in (each for each in leaves if id(each) in parameters):
        weight = vars(leaf)["shardwise_successor"]
        if id(weight.shard) in wanted or id(leaf) in wanted:
            raise RuntimeError(
                f"{weight.name} was used before the call that sharded it, so it cannot be among "
                f"the `inputs` of this backward. {_CURE}"
            )
