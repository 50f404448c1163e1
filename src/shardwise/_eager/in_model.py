"""Operations on a shard while its model runs, which all-gather the weight on demand.

This is for parameters that the model reaches other than by `module.weight`: through
`parameters()`, a list of its own, an argument, or a reference from before sharding.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._eager.operators import Kind, Operator, operator_of
from shardwise._engine.runtime import runtime_of, weight_in_use
from shardwise._weights.shard_tensor import ShardTensor
from shardwise._weights.unit import ShardedWeight, weight_of

_DEVICE_QUERIES = {"device", "get_device", "is_cpu", "is_cuda"}
_FACTORIES = {"new", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"}

STAYS_SHARDED = object()


def run(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Returns `STAYS_SHARDED` for an operation that should run as it does outside the model."""
    given = (args, kwargs)
    tensors = [each for each in _private.leaves_of(given) if isinstance(each, Tensor)]
    weight = next(filter(None, map(weight_in_use, tensors)), None)
    if weight is None:
        return STAYS_SHARDED
    runtime, name = runtime_of(weight), _private.name_of(func)[0]
    if weight.shard is tensors[0]:
        dtype = weight.dtype if runtime.computing else weight.local.dtype
        if name == "dtype":
            return dtype
        if name in _FACTORIES:
            return func(
                torch.empty(0, dtype=dtype, device=runtime.comm.device), *args[1:], **kwargs
            )
        if name in _DEVICE_QUERIES and runtime.computing and weight.mesh.offloader is not None:
            return func(torch.empty(0, device=runtime.comm.device))
    if _stays_sharded(operator_of(func), given, tensors, weight):
        return STAYS_SHARDED
    args, kwargs = _private.map_leaves(_unsharded, given)
    return func(*args, **kwargs)


def _unsharded(value: Any) -> Any:
    weight = weight_of(value)
    return value if weight is None else runtime_of(weight).read_argument(weight)


def _stays_sharded(op: Operator, given: Any, tensors: list[Tensor], weight: ShardedWeight) -> bool:
    runtime = runtime_of(weight)
    if op.kind in (Kind.METADATA, Kind.ALIAS, Kind.AUTOGRAD):
        return True
    # DTensors on the shards' own mesh are not activations, but such as gradients.
    others = (each for each in tensors if isinstance(each, DTensor) and not weight_in_use(each))
    if any(isinstance(e, ShardTensor) or e.device_mesh == weight.mesh.device_mesh for e in others):
        return True
    if any(map(weight_of, op.targets(*given))):
        # In a forward, values from plain tensors may be one rank's own: see `write_back`.
        plain = (each for each in tensors if not isinstance(each, DTensor))
        return not (runtime.gives_unsharded and any(each.dim() for each in plain))
    # A method such as `reset_parameters` edits through views, which a cast copy would round.
    is_idle = runtime.passes.current is None and not runtime.computing
    return op.makes_views and is_idle and weight.is_cast_down and not torch.is_grad_enabled()
