"""What happens around a call of a sharded module, or of one of its methods."""

import functools
import operator
import zlib
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _hf_conventions, _private
from shardwise._eager import user_holds
from shardwise._engine.runtime import Call
from shardwise._hooks import (
    batches,
    generate_arguments,
    generating,
    out_of_memory,
    pipelines,
    saving,
)
from shardwise._modules import late_parameters, module_state
from shardwise._modules.module_state import ModuleState
from shardwise._transforms import blocks
from shardwise._transforms.compiling import entry, outer
from shardwise._transforms.precision import late_casts, master_weights
from shardwise._transforms.precision.casts import (
    MAX_DEPTH,
    PROJECTIONS,
    Cast,
    cast_arguments,
    match_input,
    tensors_in,
)
from shardwise._transforms.precision.inputs import Inputs, run_layer
from shardwise._weights.unit import Hold, WeightState

_holds, _running_calls = operator.attrgetter("holds"), operator.itemgetter(Hold.CALL)


def _is_covered_by_head(state: ModuleState) -> bool:
    """Whether the running call of the module's head already covers it."""
    if state.is_head or len(state.units) != len(state.covered):
        return False
    return all(map(_running_calls, map(_holds, state.covered)))


def _is_gathered(state: ModuleState) -> bool:
    """Whether `gathered` has made all of the module plain."""
    return all(
        weight.state is WeightState.FULL and not weight.unit.parallelism.needs_wrapping(weight.spec)
        for weight in state.weights
    )


def call(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Wraps `module(...)`, so that the module's hooks see unsharded weights too."""
    state = module_state.of(module)
    # This and `forward` run for every module in every step, so they call few helpers.
    own = state.calls.own_methods.get(_private.CALL)
    function = own or getattr(type(module), _private.CALL).__get__(module)
    if _is_covered_by_head(state):
        return function(*args, **kwargs)
    return _run(module, "forward", function, args, kwargs)


def forward(module: nn.Module, args: Any, kwargs: Any, name: str = "forward") -> Any:
    """Wraps `forward`, which may be called directly. Blocks are recomputed and compiled here."""
    state = module_state.of(module)
    if state.calls.own_methods or state.calls.around_forward is not None:
        function = module_state.original(module, name)
    else:
        function = getattr(type(module), name).__get__(module)
    if state.block.is_block or state.block.is_compiled_by_user or outer.target is module:
        function = blocks.transformed(module, function, functools.partial(_run, module, "forward"))
    if not state.calls.depth and not _is_covered_by_head(state):
        return _run(module, "forward", function, args, kwargs)
    dtype = state.precision.param_dtype
    runtime = state.runtime
    is_projection = dtype and args and isinstance(module, PROJECTIONS)
    if is_projection and (runtime.computing_thread == get_ident() or runtime.computing):
        weight = getattr(module, "weight", None)
        if weight is None or type(args[0]) is not Tensor or args[0].dtype != weight.dtype:
            args = match_input(module, args)
    elif dtype and late_casts.has_marks():
        return run_layer(function, args, kwargs, state.precision)
    return function(*args, **kwargs)


def method(name: str) -> Callable[..., Any]:
    def run(module: nn.Module, args: Any, kwargs: Any) -> Any:
        state = module_state.of(module)
        function = module_state.original(module, name)
        if _is_covered_by_head(state):
            return function(*args, **kwargs)
        if _hf_conventions.is_transformers_save(function):
            return saving.transformers_save(module, function, *args, **kwargs)
        if _hf_conventions.only_saves(name) and name not in state.calls.forward_methods:
            return function(*args, **kwargs)
        if name == "generate" and generate_arguments.generates(module) and not _is_gathered(state):
            function = functools.partial(generating.run, module, function)
        return _run(module, name, function, args, kwargs)

    return entry(run)


def _device_for_inputs(state: ModuleState) -> torch.device | None:
    """Only the outermost call moves its inputs. Inside, the model puts tensors where it wants."""
    runtime = state.runtime
    is_outermost = not runtime.computing and not runtime.in_gathered_call
    if _private.current_task() == _private.NO_TASK:
        state.calls.moves_inputs = is_outermost
    moves_now = is_outermost and state.calls.moves_inputs and runtime.comm.device.type != "cpu"
    return runtime.comm.device if moves_now else None


def _run(module: nn.Module, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run a forward or a method inside the engine."""
    state = module_state.of(module)
    runtime, precision = state.runtime, state.precision
    is_forward = name == "forward" or name in state.calls.forward_methods
    if name == "forward" and state.block.encloses_blocks:
        kwargs = blocks.without_cache(module, args, kwargs)
    computes = is_forward or any(isinstance(each, Tensor) for each in (*args, *kwargs.values()))
    device = _device_for_inputs(state) if computes else None
    # How deep to look for inputs. A method's containers may be anything, such as a state dict.
    nesting = MAX_DEPTH if is_forward else 1
    if _is_gathered(state):
        return _run_gathered(state, device, function, args, kwargs, nesting)
    is_outermost = not runtime.computing
    if computes:
        _prepare_model(module)
    call = _call_of(module, name, (args, kwargs), is_forward=is_forward, computes=computes)

    runtime.enter(call)
    state.calls.depth += is_forward
    outputs: list[Tensor] = []
    try:
        _unshard_own_units(state, call)
        if computes:
            function = state.parallelism.wrap_call(
                module, function, is_forward=name == "forward", is_outermost=is_outermost
            )
        with state.parallelism.around_call(module):
            if computes and (precision.param_dtype or device):
                output = Inputs(module, precision, device).call(function, args, kwargs, nesting)
            else:
                output = function(*args, **kwargs)
        if computes and precision.output_dtype and (is_outermost or state.as_fsdp):
            output = Cast(precision.output_dtype)(output)
        # Searching a token's cache of keys and values is slow, and there is no backward to prepare.
        keeps_all = runtime.generation is not None and runtime.generation.keeps_all
        if not keeps_all or call.passes_opened or torch.is_grad_enabled():
            outputs = list(tensors_in(output, objects=True))
    except BaseException as error:
        out_of_memory.explain(error, "backward" if runtime.in_backward else "forward", runtime)
        runtime.exit(call, (), error)
        raise
    else:
        runtime.exit(call, outputs, None)
    finally:
        state.calls.depth -= is_forward
        if call.passes_opened:
            state.parallelism.finish_forward(outputs)
    return output


def _run_gathered(
    state: ModuleState,
    device: torch.device | None,
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    nesting: int,
) -> Any:
    """The module has plain weights, and needs no other rank. Only its inputs may have to move."""
    if device is None:
        return function(*args, **kwargs)
    moving = Cast(None, device)
    args, kwargs = cast_arguments(moving, args, kwargs, nesting)
    state.runtime.in_gathered_call = True
    try:
        return function(*args, **kwargs)
    finally:
        state.runtime.in_gathered_call = False
        moving.undo()


def _prepare_model(module: nn.Module) -> None:
    """Before a forward opens: shard new parameters, and give those that train master weights."""
    state = module_state.of(module)
    in_forward = state.runtime.calls and state.runtime.passes.current is not None
    if in_forward or _private.current_task() != _private.NO_TASK:
        return
    late_parameters.adopt_new_parameters(module)
    pipelines.note_forward()
    if state.units and state.units[0].as_fsdp:
        late_parameters.follow_all_gather_hooks(module)
    if state.calls.check is not None and state.calls.check(module):
        state.calls.check = None
    if torch.is_grad_enabled():
        master_weights.before_training(state.units)


def _call_of(module: nn.Module, name: str, given: Any, *, is_forward: bool, computes: bool) -> Call:
    state = module_state.of(module)
    first = state.units[0].id if state.units else -1
    key = hash((first, state.position, zlib.crc32(name.encode()), module.training))
    root_call_key = (key, torch.is_grad_enabled()) if computes and state.root() is module else None
    return Call(
        key,
        state.units,
        state.covered if is_forward else (),
        is_forward,
        computes,
        shares_pass=computes or any(True for _ in tensors_in(given, objects=False)),
        on_open=functools.partial(_on_open, state, root_call_key, given),
    )


def _on_open(state: ModuleState, key: object, given: Any) -> None:
    """The call has opened a forward."""
    state.parallelism.start_forward(key, functools.partial(tensors_in, given, objects=False))
    if torch.is_grad_enabled() and state.units:
        state.runtime.comm.timing.note_batch(state.units[0].id, *batches.tokens_in(*given))


def _unshard_own_units(state: ModuleState, call: Call) -> None:
    """A head without inner units all-gathers at once. Any other waits until a weight is read."""
    is_innermost = state.is_head and len(state.units) == len(state.covered)
    for unit in call.held:
        user_holds.reshard(unit)
        if (
            is_innermost
            and not unit.parallelism.exchanges
            and any(each.state is WeightState.SHARDED for each in unit.weights)
        ):
            state.runtime.unshard(unit)
