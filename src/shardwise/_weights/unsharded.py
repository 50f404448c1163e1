"""What the model sees in place of a parameter while it computes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._engine.lazy import ReplacedParameter
from shardwise._weights import aliases
from shardwise._weights.unit import ShardedWeight

_plain: Any = torch.Tensor


class Edits(dict[ShardedWeight, Tensor]):
    """The full weights that this rank has edited in place during one pass."""

    def __init__(self) -> None:
        super().__init__()
        self.tracked: set[ShardedWeight] = set()
        """Those edited in a way that autograd notices: not through `.data`."""
        self.unseen: set[ShardedWeight] = set()
        """Those edited in a way that only their values show."""
        self.refused: ShardedWeight | None = None


class UnshardedWeight(nn.Parameter):
    """The output of a gather, which passes for the parameter that it would be in one process."""

    weight: ShardedWeight
    _edits: Edits
    _rebound = False
    _checksum: int | None = None
    _version_then = 0
    _node: Any

    @classmethod
    def dress(cls, tensor: Tensor, weight: ShardedWeight, edits: Edits) -> None:
        vars(tensor).update(weight=weight, _edits=edits, _node=type(tensor.grad_fn))
        tensor.__class__ = cls

    def watch_values(self) -> None:
        """For kernels that write through a pointer, and move no version counter."""
        self._checksum = aliases.checksum(self)

    def _is_edited(self) -> bool:
        if _private.version(self) or self._rebound:
            return True
        if self._checksum is not None and self._checksum != aliases.checksum(self):
            self._edits.unseen.add(self.weight)
            return True
        return self.weight.has_aliases and aliases.is_edited(self)

    def end_of_pass(self) -> None:
        """The model has kept this weight. Its edits so far have been written back."""
        self._checksum, self._version_then = None, _private.version(self)

    def expire(self) -> bool:
        """From now on it stands for the current weight. Returns whether an edit is lost by that."""
        weight, is_edited = self.weight, _private.version(self) != self._version_then
        vars(self).clear()
        vars(self)["shardwise_successor"], self.__class__ = weight, ReplacedParameter  # type: ignore[assignment]
        return is_edited

    def report(self) -> None:
        """Note any edit so far. The memory of an edited weight stays until the pass ends."""
        if self._is_edited():
            tracked = _private.version(self)
            self._edits[self.weight] = _plain.data.__get__(self)
            if tracked:
                self._edits.tracked.add(self.weight)
            if type(_plain.grad_fn.__get__(self)) is not self._node:
                self._edits.refused = self.weight

    @_private.opaque
    def __del__(self) -> None:
        self.report()

    @property
    def data(self) -> Tensor:
        alias = _plain.data.__get__(self)
        aliases.note_data(alias)
        if self.weight.is_cast_down:
            vars(alias)["_full"], alias.__class__ = self, _Data
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        if type(value) is _Data and vars(value)["_full"] is self:  # As after `weight.data *= 2`.
            return
        if isinstance(value, DTensor):  # As from another parameter's `.data`.
            self.weight.shard.data = value
            return _plain.data.__set__(self, self.weight.unit.runtime.read(self.weight).detach())
        if value.shape != self.shape:
            raise RuntimeError(
                f"{self.weight.name} cannot change its shape during forward. "
                "Assign a new nn.Parameter between steps."
            )
        # Not a copy into the old memory, which the caller may be keeping to swap back.
        _plain.data.__set__(self, value.detach().to(self.dtype).contiguous())
        self._rebound = True

    @property
    def grad_fn(self) -> None:  # type: ignore[override]
        """A module refuses to take a parameter that has one."""
        return None

    @property
    def grad(self) -> Tensor | None:
        return self.weight.shard.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self.weight.shard.grad = value

    @property
    def requires_grad(self) -> bool:
        return _plain.requires_grad.__get__(self)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.weight.shard.requires_grad = value

    def requires_grad_(self, mode: bool = True) -> Any:
        self.requires_grad = mode
        return self.weight.unit.runtime.read(self.weight)

    def register_hook(self, hook: Any) -> Any:
        return self.weight.shard.register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        return self.weight.shard.register_post_accumulate_grad_hook(hook)

    def __getattr__(self, name: str) -> Any:
        """Attributes that the user gave the parameter."""
        tags = vars(vars(self)["weight"].shard)
        if name not in tags:
            raise AttributeError(f"'Parameter' object has no attribute {name!r}")
        return tags[name]

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


class _Data(Tensor):
    """The `.data` of a `UnshardedWeight` that has fewer bits than its shard."""

    __torch_function__ = _private.NO_TORCH_FUNCTION

    def detach(self) -> Tensor:
        """Of this class, as `nn.Parameter` demands."""
        alias = Tensor.detach(self)
        vars(alias)["_full"], alias.__class__ = vars(self)["_full"], _Data
        return alias

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def _also_on_the_shard(name: str) -> Callable[..., Tensor]:
    """An edit by plain numbers is made on the shard itself, so it keeps the shard's precision."""
    method = getattr(Tensor, name)

    @_private.opaque
    def edit(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        full = vars(tensor).get("_full", tensor)
        weight = full.weight if type(full) is UnshardedWeight else full.shardwise_successor
        is_refused = tensor.requires_grad and torch.is_grad_enabled()
        has_tensors = any(isinstance(each, Tensor) for each in (*args, *kwargs.values()))
        if is_refused or has_tensors or not weight.is_cast_down:
            return method(tensor, *args, **kwargs)
        with _private.keeping_versions([tensor]):
            method(tensor, *args, **kwargs)
        method(weight.shard.data, *args, **kwargs)
        return tensor

    return edit


_BY_NUMBERS = "add_ sub_ mul_ div_ clamp_ clip_ clamp_min_ clamp_max_ fill_ zero_"
for _name in (*_BY_NUMBERS.split(), "__iadd__", "__isub__", "__imul__", "__itruediv__"):
    for _kind in (UnshardedWeight, _Data):
        setattr(_kind, _name, _also_on_the_shard(_name))
