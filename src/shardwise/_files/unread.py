"""Weights that stay in their files until someone needs their values.

A script may do anything to a model between loading and sharding it. Most of that only looks at
shapes, or casts. Anything else turns the weight into a plain tensor first, so nothing behaves
differently, and `shard` reads only this rank's part of those that are left.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _private
from shardwise._files.deferred import Cast
from shardwise._files.stored import Stored

_VALUES = "shardwise_values"
_DESCRIPTIONS = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "__hash__"),
    *("dtype", "element_size", "itemsize", "nbytes", "is_floating_point", "is_complex"),
    *("device", "get_device", "is_cpu", "is_cuda", "is_meta", "is_xla", "is_mps", "is_xpu"),
    *("layout", "is_sparse", "is_quantized", "is_nested", "is_leaf", "grad_fn", "grad_dtype"),
    *("requires_grad", "requires_grad_", "grad", "register_hook", "new_empty", "new_zeros"),
    *_private.TENSOR_DESCRIPTIONS,
}  # fmt: skip
_CASTS = {"to", "cpu", "float", "double", "half", "bfloat16", "clone"}


@dataclass(eq=False)
class _Values:
    """The state that a tensor shares with its aliases, so that an edit through one reaches all."""

    stored: Stored
    tensor: Tensor | None = None


class Unread(Tensor):
    """A weight that is still in its file. It becomes a plain tensor when its values are used.

    Its own memory is a single NaN, so code that bypasses `__torch_function__` fails visibly.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)  # For `type(parameter)(values)`.

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        stored = stored_of(self)
        if stored is None:
            return copy.deepcopy(materialize(self), memo)
        new = _over(_Values(stored)).requires_grad_(self.requires_grad)
        vars(new).update(copy.deepcopy({k: v for k, v in vars(self).items() if k != _VALUES}, memo))
        return new

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        (name, access), kwargs = _private.name_of(func), kwargs or {}
        own = args[0] if args and type(args[0]) is Unread else None
        if name in _DESCRIPTIONS:
            with _private.no_subclass_torch_function():
                return func(*args, **kwargs)
        if own is not None and (name, access) == ("data", "__set__"):
            return _assign(own, args[1])
        if own is not None and name in ("data", "detach"):
            return _over(vars(own)[_VALUES])
        stored = None if own is None else stored_of(own)
        others = _private.leaves_of((args[1:], kwargs))
        if stored and name in _CASTS and not any(isinstance(each, Tensor) for each in others):
            before = torch.empty(0, dtype=stored.dtype, device="cpu")
            after = func(before, *args[1:], **kwargs)
            if after is before:
                return own
            is_recorded = torch.is_grad_enabled() and args[0].requires_grad
            if after.is_cpu and after.is_floating_point() and not is_recorded:
                return _over(_Values(Cast(stored, after.dtype)))
        for each in _private.leaves_of((args, kwargs)):
            materialize(each)
        return func(*args, **kwargs)


def _over(values: _Values) -> Tensor:
    with _private.hidden():
        nan = torch.full((), math.nan, device="cpu").to(values.stored.dtype)
        new = nan.expand(values.stored.shape).detach()
    new.__class__ = Unread
    vars(new)[_VALUES] = values
    return new


def _assign(tensor: Tensor, value: Tensor) -> None:
    with _private.no_subclass_torch_function():
        tensor.data = value
    if type(value) is Unread:
        vars(tensor)[_VALUES] = vars(value)[_VALUES]
    else:
        discard(tensor)


def parameter(stored: Stored, *, requires_grad: bool) -> Tensor:
    return nn.Parameter(_over(_Values(stored)), requires_grad)


def stored_of(tensor: Tensor) -> Stored | None:
    """Return where the tensor's values are stored, or `None` if they have been read."""
    values = vars(tensor)[_VALUES] if type(tensor) is Unread else None
    return values.stored if values is not None and values.tensor is None else None


def materialize(tensor: Any) -> Any:
    """Read an `Unread`, which becomes a plain tensor or parameter in place, and return it."""
    if type(tensor) is Unread:
        values = vars(tensor)[_VALUES]
        with _private.hidden():
            if values.tensor is None:
                values.tensor = values.stored.get()
            _assign(tensor, values.tensor)
    return tensor


def discard(tensor: Tensor) -> None:
    """Make it a plain tensor or parameter without reading it."""
    if type(tensor) is Unread:
        del vars(tensor)[_VALUES]
        is_parameter = vars(tensor).pop(_private.IS_PARAMETER, False)
        tensor.__class__ = nn.Parameter if is_parameter else Tensor  # type: ignore[assignment]
