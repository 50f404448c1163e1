"""Around every optimizer's step, so that any optimizer works on shards unchanged."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shardwise import _private
from shardwise._engine import unreduced, usage
from shardwise._engine.lending import shard_of
from shardwise._engine.meetings import capture_error
from shardwise._engine.unit import Weight, weight_of
from shardwise._hooks import growth

_STEP = "optimizer.step()"


def _shard_state(state: dict[str, Any], weight: Weight) -> None:
    """State from before sharding, or loaded from one process."""
    for key, value in state.items():
        if type(value) is Tensor and value.dim() and value.dim() == len(weight.shape):
            if value.shape == weight.shape:
                state[key] = shard_of(weight, value)
            else:
                value = value.to(weight.local.device)
                state[key] = DTensor.from_local(value, weight.shard.device_mesh, run_check=False)


def _latest(parameter: Tensor) -> Tensor:
    """What has taken a parameter's place since the optimizer got it."""
    tags = vars(parameter)
    if "shardwise_replacement" in tags:
        return _latest(tags["shardwise_replacement"])
    if "shardwise_successor" in tags:
        return _latest(tags["shardwise_successor"].shard)
    return parameter


def rebind(optimizer: Optimizer) -> tuple[list[Weight], list[Tensor]]:
    """Bring its parameters up to date. Returns the sharded ones, and the others."""
    weights, others = [], []
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            parameter = group["params"][index] = _latest(old)
            if parameter is not old and old in optimizer.state:
                optimizer.state[parameter] = optimizer.state.pop(old)
            if (weight := weight_of(parameter)) is None:
                others.append(parameter)
            else:
                weights.append(weight)
                _shard_state(optimizer.state.get(parameter, {}), weight)
    return weights, others


@_private.opaque
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    weights, others = rebind(optimizer)
    if others:
        growth.adopt_for_optimizer(others)
        weights, others = rebind(optimizer)
    if weights:
        usage.optimizers.add(optimizer)
    if any(weight.unit.settings.host is not None for weight in weights):
        _bring_scale_to_host(optimizer)
    for runtime in dict.fromkeys(weight.unit.runtime for weight in weights):
        runtime.passes.meetings.refuse_in_join(_STEP)
        if (refusal := capture_error(runtime.link.device, _STEP)) is not None:
            raise refusal
        own = [weight for weight in weights if weight.unit.runtime is runtime]
        for unit in dict.fromkeys(weight.unit for weight in own):
            runtime.unsharded.end(unit)
        if any(weight.stand_in is not None for weight in own):
            raise RuntimeError(
                f"{_STEP} cannot be called inside shardwise.gathered(), where the model has "
                "copies of its weights. Step after leaving it."
            )
        if runtime.link.ranks > 1:
            _warn_of_plain(others)
        runtime.pause(True)
        with _private.no_torch_function():
            waiting = any(unreduced.part_of(weight) is not None for weight in own)
        if waiting or not set(own).isdisjoint(runtime.passes.gradients.unshared()):
            runtime.passes.flush(_STEP)


def _bring_scale_to_host(optimizer: Optimizer) -> None:
    """GradScaler hands these to a fused step, which would copy them to the host without a wait."""
    for name in ("grad_scale", "found_inf"):
        if isinstance(value := getattr(optimizer, name, None), Tensor):
            setattr(optimizer, name, value.cpu())


def _warn_of_plain(parameters: list[Tensor]) -> None:
    plain = (each for each in parameters if not isinstance(each, DTensor))
    if any(each.grad is not None and id(each) not in growth.ignored for each in plain):
        warnings.warn(
            "This optimizer also has parameters outside the sharded model, whose gradients "
            "shardwise does not average over ranks. Call shardwise.shard on the module that has "
            "them, with `ignore` if each rank is meant to keep its own.",
            stacklevel=1,
        )


@_private.opaque
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    found = (weight_of(each) for group in optimizer.param_groups for each in group["params"])
    weights = [weight for weight in found if weight is not None]
    # Fused optimizers leave a DTensor's version as it was.
    with _private.no_torch_function():
        changed = [weight for weight in weights if weight.shard.grad is not None]
    torch.autograd.graph.increment_version([weight.shard for weight in changed])
    for unit in dict.fromkeys(weight.unit for weight in changed):
        unit.runtime.invalidate(unit)
    for runtime in dict.fromkeys(weight.unit.runtime for weight in weights):
        runtime.pause(False)
        runtime.passes.observe("the optimizer's step")


@functools.cache
def watch() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
