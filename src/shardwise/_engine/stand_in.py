"""The full parameter that takes a shard's place inside `gathered`, or after `unshard`."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._engine.lazy import ReplacedParameter
from shardwise._weights.shard_tensor import tags_of
from shardwise._weights.unit import ShardedWeight

_plain: Any = Tensor
_WEIGHT = "shardwise_weight"


def own_grad(parameter: Tensor) -> Tensor | None:
    """What this rank's backwards have accumulated into the full parameter itself."""
    with _private.no_torch_function():
        return _plain.grad.__get__(parameter)


def set_own_grad(parameter: Tensor, grad: Tensor | None) -> None:
    with _private.no_torch_function():
        _plain.grad.__set__(parameter, grad)


class StandIn(nn.Parameter):
    """Its values are a copy. Its hooks, and the gradient that it had before, are the shard's."""

    @classmethod
    def dress(cls, parameter: Tensor, weight: ShardedWeight) -> None:
        vars(parameter).update(tags_of(weight.shard))
        if type(parameter) is nn.Parameter:  # A tensor subclass must keep its class.
            vars(parameter)[_WEIGHT], parameter.__class__ = weight, cls

    @property
    def weight(self) -> ShardedWeight:
        return vars(self)[_WEIGHT]

    def retire(self) -> None:
        """Whoever has kept it, as an optimizer may have, reaches the shard from now on."""
        vars(self)["shardwise_successor"] = vars(self).pop(_WEIGHT)
        self.__class__ = ReplacedParameter  # type: ignore[assignment]

    @property
    def grad(self) -> Tensor | None:
        own, earlier = own_grad(self), self.weight.shard.grad
        if own is not None and earlier is not None:
            raise RuntimeError(
                f"{self.weight.name} has one gradient from before shardwise.gathered() and one "
                "from inside it, which are added up on leaving. Use its .grad after that."
            )
        return earlier if own is None else own

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        is_sharded = isinstance(value, DTensor)
        self.weight.shard.grad = value if is_sharded else None
        set_own_grad(self, None if is_sharded else value)

    def register_hook(self, hook: Any) -> Any:
        return self.weight.shard.register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        return self.weight.shard.register_post_accumulate_grad_hook(hook)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.detach().clone(), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)
