"""What happens around a call of a sharded module, or of one of its methods."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _private
from shardwise._engine.runtime import Scope
from shardwise._hooks import out_of_memory
from shardwise._modules import late_parameters, module_state
from shardwise._modules.module_state import ModuleState
from shardwise._parallel.tensor import dropout
from shardwise._transforms import blocks
from shardwise._transforms.compiling import entry, outer
from shardwise._transforms.precision import late_casts, master_weights
from shardwise._transforms.precision.casts import (
    PROJECTIONS,
    Cast,
    cast_arguments,
    match_input,
    tensors_in,
)
from shardwise._transforms.precision.inputs import Inputs, run_layer


def _is_inside(state: ModuleState) -> bool:
    """Whether the running call of the module's head already covers it."""
    if state.is_head or len(state.units) != len(state.held):
        return False
    return all(unit.calls for unit in state.held)


def _is_gathered(state: ModuleState) -> bool:
    """Whether `gathered` has made all of the module plain."""
    is_split = state.group is not None and not state.group.is_off
    return all(
        weight.unsharded_param is not None
        and weight.unit not in state.runtime.unsharded
        and not (is_split and weight.cut)
        for weight in state.weights
    )


def call(module: nn.Module, args: Any, kwargs: Any) -> Any:
    state = module_state.of(module)
    function = module_state.original(module, _private.CALL)
    if _is_inside(state):
        return function(*args, **kwargs)
    return _run(module, "forward", function, args, kwargs)


def forward(module: nn.Module, args: Any, kwargs: Any, name: str = "forward") -> Any:
    state = module_state.of(module)
    function = module_state.original(module, name)
    if state.is_block or state.is_compiled_by_user or outer.target is module:
        function = blocks.adapted(module, function, functools.partial(_run, module, "forward"))
    if not state.calls and not _is_inside(state):
        return _run(module, "forward", function, args, kwargs)
    dtype = state.precision.param_dtype
    if dtype and args and isinstance(module, PROJECTIONS) and state.runtime.computing:
        args = match_input(module, args)
    elif dtype and late_casts.has_marks():
        return run_layer(function, args, kwargs, state.precision)
    return function(*args, **kwargs)


def _refuse_shards(state: ModuleState, function: Any, state_dict: Any) -> None:
    """Transformers fails only on the first rank, and leaves the others at a barrier."""
    is_theirs = getattr(function, "__module__", "").startswith("transformers.")
    if is_theirs and state_dict in (None, (), (None,)) and not _is_gathered(state):
        raise RuntimeError(
            "save_pretrained cannot write shards. Call shardwise.export(path, model) on "
            "every rank, which writes the same files."
        )


def method(name: str) -> Callable[..., Any]:
    def run(module: nn.Module, args: Any, kwargs: Any) -> Any:
        state = module_state.of(module)
        function = module_state.original(module, name)
        if _is_inside(state):
            return function(*args, **kwargs)
        if name == "save_pretrained":
            _refuse_shards(state, function, kwargs.get("state_dict", args[2:]))
        return _run(module, name, function, args, kwargs)

    return entry(run)


def _device_for_inputs(state: ModuleState) -> torch.device | None:
    """Only the outermost call moves its inputs. Inside, the model puts tensors where it wants."""
    runtime = state.runtime
    is_outermost = not runtime.computing and not runtime.in_gathered_call
    if _private.current_task() == _private.NO_TASK:
        state.moves_inputs = is_outermost
    moves_now = is_outermost and state.moves_inputs and runtime.comm.device.type != "cpu"
    return runtime.comm.device if moves_now else None


@contextlib.contextmanager
def _along_tensor(module: nn.Module, scope: Scope) -> Iterator[None]:
    """Around a call under tensor parallelism."""
    state = module_state.of(module)
    is_first = state.root() is module and module.training and not state.group.has_checked_draws
    # The compiler would trace the check. A compiled block gets it in its trial run.
    checks = is_first and not blocks.has_compiled(module)
    try:
        with (
            dropout.RefusingDrawsBySample(state.group.mesh) if checks else contextlib.nullcontext()
        ):
            yield
        state.group.has_checked_draws |= is_first
    finally:
        if scope.passes:
            state.group.finish()


def _run(module: nn.Module, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    state = module_state.of(module)
    runtime = state.runtime
    is_forward = name == "forward" or name in state.forwards
    if name == "forward" and state.encloses_blocks:
        kwargs = blocks.without_cache(module, args, kwargs)
    computes = is_forward or any(isinstance(each, Tensor) for each in (*args, *kwargs.values()))
    device = _device_for_inputs(state) if computes else None
    # A method's containers may be anything, such as a state dict to save.
    depth = () if is_forward else (1,)
    if _is_gathered(state):
        if device is None:
            return function(*args, **kwargs)
        moving = Cast(None, device)
        args, kwargs = cast_arguments(moving, args, kwargs, *depth)
        runtime.in_gathered_call = True
        try:
            return function(*args, **kwargs)
        finally:
            runtime.in_gathered_call = False
            moving.undo()
    spans = computes or any(True for _ in tensors_in((args, kwargs), objects=False))
    outermost = not runtime.computing
    in_forward = runtime.scopes and runtime.passes.current is not None
    if computes and not in_forward and _private.current_task() == _private.NO_TASK:
        late_parameters.adopt_new_parameters(module)
        if state.check is not None and state.check(module):
            state.check = None
        if torch.is_grad_enabled():
            master_weights.before_training(state.units)
    first = state.units[0].id if state.units else -1
    key = hash((first, state.place, zlib.crc32(name.encode()), module.training))
    scope = Scope(key, state.units, state.held if is_forward else (), is_forward, computes, spans)
    if state.group is not None:
        given = functools.partial(tensors_in, (args, kwargs), objects=False)
        kind = (key, torch.is_grad_enabled()) if state.root() is module and computes else None
        scope.opened = functools.partial(state.group.align, kind, given)

    precision = state.precision
    runtime.enter(scope, eager=state.is_head and len(state.units) == len(state.held))
    state.calls += is_forward
    try:
        with contextlib.nullcontext() if state.group is None else _along_tensor(module, scope):
            if computes and (precision.param_dtype or device):
                output = Inputs(module, precision, device).call(function, args, kwargs, *depth)
            else:
                output = function(*args, **kwargs)
        if computes and precision.output_dtype and (outermost or state.as_fsdp):
            output = Cast(precision.output_dtype)(output)
        outputs = list(tensors_in(output, objects=True))
    except BaseException as error:
        state.calls -= is_forward
        out_of_memory.explain(error, runtime, "backward" if runtime.in_backward else "forward")
        runtime.exit(scope, (), error)
        raise
    state.calls -= is_forward
    runtime.exit(scope, outputs, None)
    return output
