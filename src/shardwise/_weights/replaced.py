"""Parameters that a shard has replaced, and that the user or an optimizer still refers to."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._weights.unit import ShardedWeight


class ReplacedParameter(nn.Parameter):
    """A parameter from before sharding, or an unsharded copy that is out of date.

    Every operation on it goes to the parameter that the model has now.
    """

    shardwise_successor: ShardedWeight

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


def redirect(old: Tensor, weight: ShardedWeight) -> None:
    """Make a parameter stand for `weight`, for good."""
    vars(old)["shardwise_successor"] = weight
    if not isinstance(old, DTensor):  # A DTensor cannot change its class. Optimizers follow it.
        old.__class__ = ReplacedParameter


def current(value: Any) -> Any:
    """The registered parameter that a replaced one stands for. Any other value stays as it is."""
    if not isinstance(value, ReplacedParameter):
        return value
    weight = value.shardwise_successor
    return weight.shard if weight.unsharded_param is None else weight.unsharded_param
