"""Parameters that the model reaches other than by `module.weight`: through `parameters()`, a
list of its own, an argument, or a reference from before sharding."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._eager.operators import Kind, Operator, operator_of
from shardwise._weights.shard_tensor import ShardTensor
from shardwise._weights.unit import ShardedWeight, weight_of

_PLACES = {"device", "get_device", "is_cpu", "is_cuda"}
_FACTORIES = {"new", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"}


class Lazy(ShardTensor):
    """The class of a shard while a model runs: computing with it gathers the weight."""

    __slots__ = ()

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = (args, kwargs or {})
        tensors = [each for each in _private.leaves_of(given) if isinstance(each, Tensor)]
        weights = [weight for each in tensors if (weight := weight_of(each)) is not None]
        if not weights or weights[0].unit.runtime.owner.is_other:
            return ShardTensor.__torch_function__(func, (), *given)
        runtime = weights[0].unit.runtime
        name, op = _private.name_of(func)[0], operator_of(func)
        first = weight_of(tensors[0])
        if first is not None and name in _FACTORIES:
            return func(
                torch.empty(0, dtype=_seen_dtype(first), device=runtime.comm.device),
                *args[1:],
                **given[1],
            )
        if first is not None and name in _PLACES and runtime.computing and first.unit.settings.host:
            return func(torch.empty(0, device=runtime.comm.device))
        if first is not None and name == "dtype":
            return _seen_dtype(first)
        if _stays_a_shard(op, given, tensors, weights[0]):
            return ShardTensor.__torch_function__(func, (), *given)

        def read(value: Any) -> Any:
            weight = weight_of(value)
            return value if weight is None else weight.unit.runtime.read_loose(weight)

        args, kwargs = _private.map_leaves(read, given)
        return func(*args, **kwargs)


def _stays_a_shard(op: Operator, given: Any, tensors: list[Tensor], weight: ShardedWeight) -> bool:
    """Whether the operation runs as it would outside the model, and not on the gathered weight."""
    runtime = weight.unit.runtime
    if op.kind in (Kind.METADATA, Kind.ALIAS, Kind.AUTOGRAD):
        return True
    along = weight.mesh.tensor_mesh  # Where activations are, under tensor parallelism.
    others = (each for each in tensors if isinstance(each, DTensor) and type(each) is not Lazy)
    if any(each.device_mesh != along for each in others):
        return True
    if any(map(weight_of, op.targets(*given))):
        # In a forward, values from plain tensors may be one rank's own: see `write_back`.
        plain = (each for each in tensors if not isinstance(each, DTensor))
        return not (runtime.gives_full and any(each.dim() for each in plain))
    # A method such as `reset_parameters` edits through views, and a gathered copy would round.
    is_idle = runtime.passes.current is None and not runtime.computing
    return op.makes_views and is_idle and weight.is_cast_down and not torch.is_grad_enabled()


def _seen_dtype(weight: ShardedWeight) -> torch.dtype:
    return weight.dtype if weight.unit.runtime.computing else weight.local.dtype


class ReplacedParameter(nn.Parameter):
    """A parameter from before sharding. It has no memory, and stands for its weight."""

    shardwise_successor: ShardedWeight

    @classmethod
    def retire(cls, old: Tensor, weight: ShardedWeight) -> None:
        vars(old)["shardwise_successor"] = weight
        if isinstance(old, DTensor):
            return  # It cannot change its class. Only optimizers follow it.
        if not _private.is_wrapper_subclass(old):
            old.grad = None
            old.data = old.data.new_empty(0)
        old.__class__ = cls

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _private.name_of(func) == ("data", "__set__"):
            return setattr(current(args[0]), "data", current(args[1]))
        args, kwargs = _private.map_leaves(current, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.shardwise_successor.shard)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.shardwise_successor, memo).shard


def current(value: Any) -> Any:
    """The parameter that has taken a retired one's place."""
    if not isinstance(value, ReplacedParameter):
        return value
    weight = value.shardwise_successor
    return weight.shard if weight.unsharded_param is None else weight.unsharded_param
