"""Around every optimizer's step, so that any optimizer works on shards unchanged."""

import contextlib
import functools
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim
from torch.distributed.tensor import DTensor, Replicate
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from shardwise import _private
from shardwise._engine import unreduced
from shardwise._engine.lazy import Retired, is_in_place
from shardwise._engine.lending import shard_of
from shardwise._engine.unit import Weight, weight_of
from shardwise._hooks.mixing import completed

_ELEMENTWISE = {
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.Adadelta, optim.Adamax),
    *(optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop),
}
_STEP = "optimizer.step()"

_stepping: "weakref.WeakKeyDictionary[Optimizer, contextlib.ExitStack]" = (
    weakref.WeakKeyDictionary()
)


class _WholeResults(TorchFunctionMode):
    """For optimizers that take norms, means or products of a weight.

    DTensor leaves such results as per-rank parts, which `.item()` reads as if they were whole
    and in-place operations refuse.
    """

    def __torch_function__(  # type: ignore[override]
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        single = name.removeprefix("_foreach_")
        if single != name and is_in_place(single) and hasattr(Tensor, single):
            for index in range(len(args[0])):
                own = [each[index] if isinstance(each, (list, tuple)) else each for each in args]
                self.__torch_function__(getattr(Tensor, single), types, own, kwargs)
            return args[0]
        if args and is_in_place(name):
            args = (args[0], *(_laid_out_as(args[0], each) for each in args[1:]))
        return _private.map_leaves(completed, func(*args, **kwargs))


def _laid_out_as(target: Any, value: Any) -> Any:
    if type(value) is not DTensor or not isinstance(target, Tensor):
        return value
    if not isinstance(target, DTensor):
        return value.full_tensor()
    if value.shape == target.shape:
        return value.redistribute(placements=target.placements)
    return value.redistribute(placements=[Replicate()] * value.device_mesh.ndim)


def _shard_state(state: dict[str, Any], weight: Weight) -> None:
    """State from before sharding, or loaded from one process."""
    for key, value in state.items():
        if type(value) is Tensor and value.dim() and value.dim() == len(weight.split.shape):
            if value.shape == weight.split.shape:
                state[key] = shard_of(weight, value)
            else:
                value = value.to(weight.local.device)
                state[key] = DTensor.from_local(value, weight.shard.device_mesh, run_check=False)


def _weights_of(optimizer: Optimizer) -> tuple[list[Weight], bool]:
    """Its sharded weights, and whether it has plain ones too. Rebinds retired parameters."""
    weights, plain = [], False
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            if type(parameter) is Retired:
                old, parameter = parameter, parameter.successor.shard
                group["params"][index] = parameter
                if old in optimizer.state:
                    optimizer.state[parameter] = optimizer.state.pop(old)
            weight = weight_of(parameter)
            if weight is None:
                plain = True
            else:
                weights.append(weight)
                _shard_state(optimizer.state.get(parameter, {}), weight)
    return weights, plain


@_private.not_compiled
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    _after_step(optimizer)
    end_failed_steps()
    weights, plain = _weights_of(optimizer)
    if not weights:
        return
    with contextlib.ExitStack() as stack:
        for runtime in dict.fromkeys(weight.unit.runtime for weight in weights):
            runtime.passes.meetings.refuse_in_join(_STEP)
            own = [weight for weight in weights if weight.unit.runtime is runtime]
            for unit in dict.fromkeys(weight.unit for weight in own):
                runtime.unsharded.end(unit)
            if any(weight.stand_in is not None for weight in own):
                raise RuntimeError(
                    f"{_STEP} cannot be called inside shardwise.gathered(), where the model has "
                    "copies of its weights. Step after leaving it."
                )
            runtime.pause(True)
            stack.callback(runtime.pause, False)
            if any(unreduced.part_of(weight) is not None for weight in own):
                runtime.passes.flush(_STEP)
        stack.callback(_mark_changed, weights)
        if type(optimizer) not in _ELEMENTWISE:
            stack.enter_context(_WholeResults())
        if plain or type(optimizer) not in _ELEMENTWISE:
            stack.enter_context(_private.plain_as_replicated())
        _stepping[optimizer] = stack.pop_all()


def _mark_changed(weights: list[Weight]) -> None:
    # Foreach and fused optimizers leave a DTensor's version as it was.
    changed = [weight for weight in weights if weight.shard.grad is not None]
    torch.autograd.graph.increment_version([weight.shard for weight in changed])
    for unit in dict.fromkeys(weight.unit for weight in changed):
        unit.runtime.invalidate(unit)


@_private.not_compiled
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if optimizer in _stepping:
        _stepping.pop(optimizer).close()


def end_failed_steps() -> None:
    """A step that raises runs no hook afterwards, and would leave its modes on."""
    if _stepping:
        running = {id(frame.f_locals.get("self")) for frame, _ in traceback.walk_stack(None)}
        for optimizer in [each for each in _stepping if id(each) not in running]:
            _after_step(optimizer)


@functools.cache
def watch() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
