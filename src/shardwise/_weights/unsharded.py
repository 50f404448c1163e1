"""What `module.weight` is inside a forward."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._weights import aliases, replaced
from shardwise._weights.unit import ShardedWeight

_plain: Any = torch.Tensor


class Edits(dict[ShardedWeight, Tensor]):
    """The unsharded weights that this rank has modified in place during one pass."""

    def __init__(self) -> None:
        super().__init__()
        self.tracked: set[ShardedWeight] = set()
        """Those that were modified in a way that autograd notices, so not through `.data`."""
        self.untracked_writes: set[ShardedWeight] = set()
        """Those that were modified in a way that only their values show."""
        self.with_grad: ShardedWeight | None = None
        """One that was modified with gradients enabled, which torch refuses for a parameter."""


class UnshardedWeight(nn.Parameter):
    """An output of `UnshardFunction`, which passes for the parameter that one process would have.

    Its gradient, hooks and attributes are the shard's. In-place edits are recorded in the pass's
    `Edits`, and written back to the shards when the pass ends.
    """

    weight: ShardedWeight
    _edits: Edits
    _read: Callable[[ShardedWeight], Tensor]
    _node: type
    _is_rebound = False
    _is_suspect = False
    """Whether it is rebound, or its values are watched."""
    _checksum: int | None = None
    _version_at_end = 0

    @classmethod
    def adopt(
        cls,
        outputs: Sequence[Tensor],
        weights: Sequence[ShardedWeight],
        edits: Edits,
        read: Callable[[ShardedWeight], Tensor],
    ) -> None:
        """Autograd returns plain tensors, so this sets their class. `read` is `Runtime.read`."""
        for output, weight in zip(outputs, weights, strict=True):
            if type(output) is Tensor:
                own = {
                    "weight": weight,
                    "_edits": edits,
                    "_read": read,
                    "_node": type(output.grad_fn),
                }
                output.__dict__, output.__class__ = own, cls

    @classmethod
    def report_edits(cls, tensors: Iterable[Any]) -> None:
        """Those with no sign of an edit need no closer look. None is from inference mode."""
        for each in tensors:
            if type(each) is cls and (
                _private.counted_version(each) or each._is_suspect or each.weight.has_aliases
            ):
                each.report_edit()

    def watch_values(self) -> None:
        """Also notice kernels that write through a pointer, and so move no version counter."""
        self._checksum, self._is_suspect = aliases.checksum(self), True

    def _is_edited(self) -> bool:
        if _private.version(self) or self._is_rebound:
            return True
        if self._checksum is not None and self._checksum != aliases.checksum(self):
            self._edits.untracked_writes.add(self.weight)
            return True
        return self.weight.has_aliases and aliases.is_edited(self)

    def report_edit(self) -> None:
        """Record any edit so far. The memory of an edited weight stays until the pass ends."""
        if self._is_edited():
            self._edits[self.weight] = _plain.data.__get__(self)
            if _private.version(self):
                self._edits.tracked.add(self.weight)
            if type(_plain.grad_fn.__get__(self)) is not self._node:
                self._edits.with_grad = self.weight

    @_private.opaque
    def __del__(self) -> None:
        if self._is_suspect or self.weight.has_aliases or _private.counted_version(self):
            self.report_edit()

    def end_of_pass(self) -> None:
        """The model has kept this tensor beyond its pass. Its edits so far are written back."""
        self._checksum, self._version_at_end = None, _private.version(self)

    def expire(self) -> bool:
        """Make it stand for the current weight. Returns whether that loses a later edit."""
        weight, is_edited = self.weight, _private.version(self) != self._version_at_end
        vars(self).clear()
        replaced.redirect(self, weight)
        return is_edited

    @property
    def data(self) -> Tensor:
        alias = _plain.data.__get__(self)
        aliases.note_data(alias)
        return _CastData.of(alias, self) if self.weight.is_cast_down else alias

    @data.setter
    def data(self, value: Tensor) -> None:
        if type(value) is _CastData and value.source is self:  # As after `weight.data *= 2`.
            return
        if isinstance(value, DTensor):  # As from another parameter's `.data`.
            self.weight.shard.data = value
            return _plain.data.__set__(self, self._read(self.weight).detach())
        if value.shape != self.shape:
            raise RuntimeError(
                f"{self.weight.name} cannot change its shape during forward. "
                "Assign a new nn.Parameter between steps."
            )
        # This does not copy into the old memory, which the caller may be keeping to swap back.
        _plain.data.__set__(self, value.detach().to(self.dtype).contiguous())
        self._is_rebound = self._is_suspect = True

    @property
    def grad_fn(self) -> None:  # type: ignore[override]
        """Hidden, since a module refuses to register a parameter that has one."""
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
        return self._read(self.weight)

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


class _CastData(Tensor):
    """The `.data` of an `UnshardedWeight` that has fewer bits than its shard."""

    __torch_function__ = _private.NO_TORCH_FUNCTION
    source: Any

    @classmethod
    def of(cls, alias: Tensor, source: Tensor) -> Tensor:
        vars(alias)["source"], alias.__class__ = source, cls
        return alias

    def detach(self) -> Tensor:
        """`nn.Parameter` demands that this keeps the class."""
        return _CastData.of(Tensor.detach(self), self.source)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def _also_on_the_shard(name: str) -> Callable[..., Tensor]:
    """An edit by plain numbers is repeated on the shard, where it keeps the shard's precision."""
    method = getattr(Tensor, name)

    @_private.opaque
    def edit(tensor: Any, *args: Any, **kwargs: Any) -> Tensor:
        source = tensor.source if type(tensor) is _CastData else tensor
        weight = source.weight if type(source) is UnshardedWeight else source.shardwise_successor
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
    for _kind in (UnshardedWeight, _CastData):
        setattr(_kind, _name, _also_on_the_shard(_name))


def at_rest(value: Any) -> Any:
    """The registered parameter, for any tensor that stands for one."""
    return value.weight.shard if isinstance(value, UnshardedWeight) else replaced.current(value)
