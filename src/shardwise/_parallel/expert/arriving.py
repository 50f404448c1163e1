"""The experts' output while it is still on its way back, so that shared experts can overlap it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise import _private

_DESCRIPTIONS = ("shape", "dtype", "device", "size", "dim", "ndim")


class Arriving(Tensor):
    """Any operation but a reshape waits for the values, and gets an ordinary tensor."""

    finish: Callable[[], Tensor]

    @staticmethod
    def of(finish: Callable[[], Tensor], shape: Any, like: Tensor) -> "Arriving":
        with _private.no_subclass_torch_function():
            tensor = _private.empty_wrapper(Arriving, shape, like.dtype, like.device)
        tensor.finish = functools.cache(torch.set_grad_enabled(torch.is_grad_enabled())(finish))
        return tensor

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = _private.name_of(func)[0], kwargs or {}
        if name in _DESCRIPTIONS:
            with _private.no_subclass_torch_function():
                return func(*args, **kwargs)
        if name in ("view", "reshape") and args and isinstance(first := args[0], Arriving):
            blank = func(
                torch.empty(first.shape, dtype=first.dtype, device="meta"), *args[1:], **kwargs
            )
            if blank.dtype == first.dtype:
                return Arriving.of(lambda: first.finish().view(blank.shape), blank.shape, first)
        args, kwargs = _private.map_leaves(arrived, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise RuntimeError("The output of experts was used where torch functions are switched off.")


def arrived(value: Any) -> Any:
    if not isinstance(value, Arriving):
        return value
    result = value.finish()
    if result.requires_grad and _private.in_custom_function():
        raise RuntimeError(
            "Under expert_parallel, a custom autograd Function cannot be the first to use the "
            "experts' output. Call .contiguous() on that output first."
        )
    return result
