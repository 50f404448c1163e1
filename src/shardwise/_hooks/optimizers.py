"""Around every optimizer's step, so that any optimizer works on shards unchanged."""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer

from shardwise import _private
from shardwise._comm.errors import capture_error
from shardwise._eager import alone, assignment, lineage_checks, user_holds
from shardwise._engine.lone_ranks import EDIT_WEIGHTS
from shardwise._engine.runtime import Runtime, runtime_of
from shardwise._hooks import out_of_memory, unaveraged
from shardwise._modules import late_parameters
from shardwise._optim import bnb_steps
from shardwise._weights import memory_usage, unreduced
from shardwise._weights.grads import as_gradient_of
from shardwise._weights.shard_tensor import LINEAGE, ShardTensor, describe, lineages_of, marked
from shardwise._weights.unit import (
    ShardedWeight,
    Unit,
    WeightState,
    shard_of,
    units_of,
    weights_of_all,
)

_STEP = "optimizer.step()"
_offloader_of, _state_of = operator.attrgetter("mesh.offloader"), operator.attrgetter("state")
_REPLACED = frozenset(("shardwise_replacement", "shardwise_successor"))
_plain_at: "weakref.WeakKeyDictionary[Optimizer, object]" = weakref.WeakKeyDictionary()
_states_before: "weakref.WeakKeyDictionary[Optimizer, int]" = weakref.WeakKeyDictionary()


half_stepped: "weakref.WeakSet[Unit]" = weakref.WeakSet()
"""The units whose last step was interrupted. They are not saved until they step or load."""


def _shard_state(state: dict[str, Any], weight: ShardedWeight) -> None:
    """State from before sharding, or loaded from a file."""
    for key, value in state.items():
        if type(value) is Tensor and value.dim() and value.dim() == len(weight.shape):
            if value.shape == weight.shape:
                state[key] = marked(weight.shard_of(value))
            else:
                value = value.to(weight.local.device)
                state[key] = marked(
                    DTensor.from_local(value, weight.mesh.device_mesh, run_check=False)
                )
        elif type(value) is DTensor and value.device_mesh == weight.mesh.device_mesh:
            assignment.check_owner(value)
            if (value.shape, value.placements) == (weight.shape, weight.shard.placements):
                value = _private.like(weight.shard, _private.local(value))
            state[key] = marked(value)


def _latest(parameter: Tensor) -> Tensor:
    """What has taken a parameter's place since the optimizer got it."""
    tags = vars(parameter)
    if "shardwise_replacement" in tags:
        return _latest(tags["shardwise_replacement"])
    if "shardwise_successor" in tags:
        return _latest(tags["shardwise_successor"].shard)
    return parameter


def rebind(optimizer: Optimizer) -> tuple[list[ShardedWeight], list[Tensor]]:
    """Bring its parameters up to date. Returns the sharded ones, and the others."""
    if isinstance(wrapped := vars(optimizer).get("optimizer"), Optimizer) and (
        bnb_steps.is_elementwise(wrapped)
    ):
        return rebind(wrapped)  # A wrapper, such as Accelerate's, has the same state.
    weights, others = [], []
    is_bnb = bnb_steps.is_elementwise(optimizer)
    shard_state = bnb_steps.shard_state if is_bnb else _shard_state
    for group in optimizer.param_groups:
        parameters = group["params"]
        for index, old in enumerate(parameters):
            if not _REPLACED.isdisjoint(vars(old)):
                parameter = parameters[index] = _latest(old)
                if parameter is not old and old in optimizer.state:
                    optimizer.state[parameter] = optimizer.state.pop(old)
        for parameter, weight in zip(parameters, weights_of_all(parameters), strict=True):
            if weight is None:
                others.append(parameter)
                continue
            weights.append(weight)
            state = optimizer.state.get(parameter, {})
            for value in state.values():
                if is_bnb or type(value) is DTensor or (type(value) is Tensor and value.dim()):
                    shard_state(state, weight)
                    break
    if weights and is_bnb:
        bnb_steps.install(optimizer)
    return weights, others


def _parameters(optimizer: Optimizer) -> tuple[list[ShardedWeight], list[Tensor]]:
    """As `rebind`. That it has no shards is remembered, so that such a step costs no more."""
    ids = [list(map(id, group["params"])) for group in optimizer.param_groups]
    now = (ids, late_parameters.registrations(), ShardedWeight.count)
    if _plain_at.get(optimizer) == now:
        return [], []
    weights, others = rebind(optimizer)
    if others:
        late_parameters.adopt_for_optimizer(others)
        weights, others = rebind(optimizer)
    if weights:
        _plain_at.pop(optimizer, None)
    else:
        unaveraged.check_plain_optimizer(others)
        _plain_at[optimizer] = now
    return weights, others


def around_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """What the hooks cannot do. An optimizer that got its scheduler before sharding lacks this."""

    @functools.wraps(step)
    def stepping(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        # The compiler cannot trace operations on shards.
        compiler = _private.set_compiler(None)
        if compiler is not None and not _parameters(optimizer)[0]:
            _private.set_compiler(compiler)
        try:
            return step(optimizer, *args, **kwargs)
        except RuntimeError as error:
            out_of_memory.explain(error, "the optimizer's step")
            raise
        except (KeyboardInterrupt, SystemExit):
            if lineage_checks.step.is_running:
                half_stepped.update(weight.unit for weight in _parameters(optimizer)[0])
            raise
        finally:
            _private.set_compiler(compiler)
            lineage_checks.step.end(optimizer)

    return _private.opaque(stepping, recursive=False)


@_private.opaque
def before_step(optimizer: Optimizer, *_: Any) -> None:
    weights, others = _parameters(optimizer)
    if not weights:
        return
    unaveraged.check_optimizer(weights, others)
    bnb_steps.refuse_projecting(optimizer)
    memory_usage.optimizers.add(optimizer)
    if any(map(_offloader_of, weights)):
        _bring_scale_to_host(optimizer)
    for runtime in _runtimes(weights):
        runtime.passes.agreements.refuse_in_join(_STEP)
        if (refusal := capture_error(runtime.comm.device, _STEP)) is not None:
            raise refusal
        own = [weight for weight in weights if weight.mesh.comm is runtime.comm]
        for unit in units_of(own):
            user_holds.reshard(unit)
        if set(map(_state_of, own)) != {WeightState.SHARDED}:
            raise RuntimeError(
                f"{_STEP} cannot be called inside shardwise.gathered(), where the model has "
                "copies of its weights. Step after leaving it."
            )
        if not lineage_checks.step.is_running:
            alone.before_edit(runtime, EDIT_WEIGHTS, _STEP, _STEP, 0)
        runtime.pause(True)
        with _private.no_torch_function():
            waiting = unreduced.any_among(own)
        if waiting or not set(own).isdisjoint(runtime.passes.gradients.with_replica_gradient()):
            runtime.passes.flush(_STEP)
        runtime.lone.is_stepping = True
    _states_before[optimizer] = sum(map(bool, optimizer.state.values()))
    lineage_checks.step.begin(optimizer)


def _runtimes(weights: list[ShardedWeight]) -> list[Runtime]:
    return list(map(runtime_of, {weight.mesh.comm: weight for weight in weights}.values()))


def _bring_scale_to_host(optimizer: Optimizer) -> None:
    """GradScaler hands these to a fused step, which would copy them to the host without a wait."""
    for name in ("grad_scale", "found_inf"):
        if isinstance(value := getattr(optimizer, name, None), Tensor):
            setattr(optimizer, name, value.cpu())


def _settings_of(optimizer: Optimizer, group: dict[str, Any]) -> int:
    """All numbers that a group's step depends on: its learning rate, its count of steps."""
    first = optimizer.state.get(group["params"][0], {}) if group["params"] else {}
    values = [each for key, each in group.items() if key not in ("params", "param_names")]
    # These are read also from the device, though that waits for it.
    scalars = (group.get("lr"), getattr(optimizer, "grad_scale", None))
    values += [each.item() for each in scalars if isinstance(each, Tensor)]
    return describe([*values, _states_before.get(optimizer), first.get("step")])


def _note_step(weights: list[ShardedWeight], settings: int) -> list[DTensor]:
    """Add the step to the lineages of the weights that have a gradient. Returns their shards."""
    stepped = [weight for weight in weights if weight.shard.grad is not None]
    shards = list(map(shard_of, stepped))
    for weight, lineage in zip(stepped, lineages_of(shards), strict=True):
        grad = weight.shard.grad
        known = vars(grad).get(LINEAGE) if type(grad) is ShardTensor else None
        value = known.value if known else describe(as_gradient_of(weight.shard, grad))
        lineage.value = hash((lineage.value, settings, value, weight.cleared_at))
    return shards


@_private.opaque
def after_step(optimizer: Optimizer, *_: Any) -> None:
    if optimizer in _plain_at:
        return
    lineage_checks.step.end(optimizer)
    weights: list[ShardedWeight] = []
    changed: list[DTensor] = []
    with _private.no_torch_function():
        for group in optimizer.param_groups:
            settings = _settings_of(optimizer, group)
            own = list(filter(None, weights_of_all(group["params"])))
            weights += own
            changed += _note_step(own, settings)
    # Fused optimizers leave a DTensor's version as it was.
    torch.autograd.graph.increment_version(changed)
    units = units_of(weights)
    for unit in units:
        runtime_of(unit).invalidate(unit)
        half_stepped.discard(unit)
    for runtime in _runtimes(weights):
        runtime.pause(False)
        runtime.lone.after_step()
        runtime.comm.timing.note_stepped(unit.id for unit in units)
        runtime.comm.thread.is_in_step = False
        runtime.passes.collectives.observe("the optimizer's step")
