"""What the model sees in place of a parameter while it computes."""

from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _private
from shardwise._engine.unit import Weight

_plain: Any = torch.Tensor


class Edits(dict[Weight, Tensor]):
    """The full weights that this rank has edited in place during one pass."""

    def __init__(self) -> None:
        super().__init__()
        self.tracked: set[Weight] = set()
        """Those edited in a way that autograd notices: not through `.data`."""
        self.refused: Weight | None = None


class FullWeight(nn.Parameter):
    """The output of a gather, which passes for the parameter that it would be in one process."""

    weight: Weight
    _edits: Edits
    _aliases: tuple[Tensor, ...] = ()
    _rebound = False
    _node: Any

    @classmethod
    def dress(cls, tensor: Tensor, weight: Weight, edits: Edits) -> None:
        vars(tensor).update(weight=weight, _edits=edits, _node=type(tensor.grad_fn))
        tensor.__class__ = cls

    def report(self) -> None:
        """Note any edit so far. The memory of an edited weight stays until the pass ends."""
        tracked = _private.version(self)
        if (
            tracked
            or self._rebound
            or (self._aliases and any(map(_private.version, self._aliases)))
        ):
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
        # Each `.data` counts its own edits.
        alias = _plain.data.__get__(self)
        self._aliases += (alias,)
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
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
