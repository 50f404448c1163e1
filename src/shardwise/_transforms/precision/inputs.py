"""The dtypes in which a call gets its arguments under mixed precision.

By default the outermost call gets them as given, and `late_casts` casts them where they meet a
weight. A unit inside it casts its activations, and is passed the model's arguments as they are.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._options import Precision
from shardwise._transforms.precision import late_casts
from shardwise._transforms.precision.casts import MAX_DEPTH, Cast, cast_arguments, tensors_in
from shardwise._transforms.precision.late_casts import CastMode

_WAS_OUTERMOST = "_shardwise_was_outermost"
"""On a module: whether its last call was. A recomputation does as that call did."""


class _Running(threading.local):
    outermost: nn.Module | None = None


_running = _Running()


class _LateCast(Cast):
    """Casts activations, and marks the tensors that keep their values."""

    def __init__(self, dtype: torch.dtype, device: torch.device | None, *, is_outermost: bool):
        super().__init__(dtype, device)
        self._computed, self._is_outermost = dtype, is_outermost
        self.has_exact = self.has_aliases = False

    def _tensor(self, value: Tensor, dtype: torch.dtype | None) -> Tensor:
        if value.dtype == dtype or isinstance(value, DTensor) or not late_casts.is_castable(value):
            is_in_place = self._device is None or value.device == self._device
            return value if is_in_place else super()._tensor(value, None)
        if late_casts.is_exact(value) and not self._is_outermost:
            self.has_exact = True
            return value
        if self._is_outermost:
            new = super()._tensor(value, None)
        elif late_casts.is_per_sample(value) and not late_casts.is_marked(value):
            # Such as `timesteps.float()`. Only this call's alias is followed.
            new, self.has_aliases = value.view_as(value), True
        else:
            return super()._tensor(value, dtype)
        late_casts.mark(new, self._computed, is_exact=True)
        self.has_exact = True
        return new


class _CastIf(Cast):
    def __init__(self, dtype: torch.dtype | None, condition: Callable[[Tensor], bool]) -> None:
        super().__init__(dtype)
        self._condition = condition

    def _tensor(self, value: Tensor, dtype: torch.dtype | None) -> Tensor:
        return super()._tensor(value, dtype) if self._condition(value) else value


class Inputs:
    """For one call: `convert` its arguments, `run` it, and then undo the `cast`."""

    def __init__(self, module: nn.Module, precision: Precision, device: torch.device | None):
        self._module, self._dtype = module, precision.param_dtype
        self.cast: Cast | None = None
        is_outermost = _is_outermost(module) if precision.casts_late else None
        if self._dtype is not None and is_outermost is not None:
            self.cast = _LateCast(self._dtype, device, is_outermost=is_outermost)
        elif (dtype := self._dtype if precision.cast_forward_inputs else None) or device:
            self.cast = Cast(dtype, device)

    def call(
        self, function: Callable[..., Any], args: Any, kwargs: Any, depth: int = MAX_DEPTH
    ) -> Any:
        args, kwargs = self.convert(args, kwargs, depth)
        try:
            return self.run(function, args, kwargs)
        finally:
            if self.cast is not None:
                self.cast.undo()

    def convert(self, args: Any, kwargs: Any, depth: int = MAX_DEPTH) -> tuple[Any, Any]:
        if self.cast is None:
            return args, kwargs
        return cast_arguments(self.cast, args, kwargs, depth)

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        cast = self.cast
        if not isinstance(cast, _LateCast) or self._dtype is None:
            return function(*args, **kwargs)
        outer = _running.outermost
        _running.outermost = self._module if outer is None else outer
        try:
            if not cast.has_exact:
                return function(*args, **kwargs)
            mode = CastMode(self._dtype)
            with contextlib.nullcontext() if late_casts.is_on() else mode:
                output = function(*args, **kwargs)
        finally:
            _running.outermost = outer
        if cast.has_aliases:  # The caller may be running without the mode.
            output = _CastIf(self._dtype, late_casts.is_marked)(output)
        mode.keep_for(tensors_in(output, objects=True))
        return output


def _is_outermost(module: nn.Module) -> bool | None:
    """`None` for a module that backward recomputes, and whose forward got no casts of its own."""
    outermost = _running.outermost
    if outermost is module:
        return False
    if _private.current_task() == _private.NO_TASK:
        vars(module)[_WAS_OUTERMOST] = outermost is None
    return vars(module).get(_WAS_OUTERMOST)


def run_layer(function: Callable[..., Any], args: Any, kwargs: Any, precision: Precision) -> Any:
    """A module with weights takes widened activations in the compute dtype."""
    if not precision.casts_late or not any(map(late_casts.is_widened, (*args, *kwargs.values()))):
        return function(*args, **kwargs)
    cast = _CastIf(precision.param_dtype, late_casts.is_widened)
    args, kwargs = cast_arguments(cast, args, kwargs, 1)
    try:
        return function(*args, **kwargs)
    finally:
        cast.undo()


def run_compiled(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The compiler traces the mode, so a block gets it only with exact arguments."""
    if not late_casts.is_on():
        return function(*args, **kwargs)
    has_exact = any(map(late_casts.is_marked, tensors_in((args, kwargs), objects=False)))
    with contextlib.nullcontext() if has_exact else late_casts.switched_off():
        return function(*args, **kwargs)
