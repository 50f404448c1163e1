"""Letting the compiler see a block's forward, and nothing of the engine."""

import contextlib
import functools
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _private
from shardwise._engine.runtime import runtime_of
from shardwise._modules import module_state
from shardwise._modules.parameter_table import ParameterTable
from shardwise._modules.weak_methods import WeakMethod
from shardwise._transforms.precision.casts import PROJECTIONS, match_input
from shardwise._weights import aliases
from shardwise._weights.unit import weight_of
from shardwise._weights.unsharded import UnshardedWeight, at_rest

_HOOK = -1


class _Outer(threading.local):
    """The user's own `torch.compile`, which is switched off except inside blocks."""

    callback: Any = None
    target: nn.Module | None = None
    """The module that it was about to enter."""


outer = _Outer()


def entry(run: Callable[[nn.Module, Any, Any], Any]) -> Callable[..., Any]:
    """A method through which the engine is entered."""

    def wrapper(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        callback = _private.set_compiler(None)
        if callback is None:
            return run(module, args, kwargs)
        before = outer.callback, outer.target
        outer.callback, outer.target = callback, module
        try:
            return run(module, args, kwargs)
        finally:
            outer.callback, outer.target = before
            _private.set_compiler(callback)

    return _private.opaque(wrapper, recursive=False)


def is_entry(method: Any) -> bool:
    if type(method) not in (WeakMethod, types.MethodType):
        return False
    return getattr(method.__func__, "__globals__", None) is globals()


def _call_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)


@functools.cache
def caller_of(kind: Any) -> Callable[..., Any]:
    """The compiler keeps its results with a function's code, so each class gets its own."""
    code = _call_forward.__code__.replace(co_name=f"{kind.__name__}_forward")
    return types.FunctionType(code, globals())


def refuse_cuda_graphs(device: torch.device, *compilers: Any) -> None:
    if device.type != "cpu" and any(map(_private.uses_cuda_graphs, compilers)):
        raise ValueError(
            "A sharded block cannot be compiled with CUDA graphs, which expect its weights at the "
            'same addresses in each step. For mode="max-autotune" use '
            '"max-autotune-no-cudagraphs", and for "reduce-overhead" the default mode.'
        )


def run(
    block: nn.Module, forward: Callable[..., Any], callback: Any, /, *args: Any, **kwargs: Any
) -> Any:
    state = module_state.of(block)
    caller = state.block.compiled or caller_of(type(block))  # type: ignore[arg-type]
    if not state.block.has_compiled or callback is not None:
        own = (state.calls.own_methods.get(_private.COMPILED_CALL), forward)
        refuse_cuda_graphs(state.runtime.comm.device, state.block.compiled, callback, *own)
    if block.training and getattr(block, "gradient_checkpointing", False):
        warnings.warn(
            "Torch does not compile blocks under gradient_checkpointing_enable(). "
            "Pass recompute=True instead.",
            stacklevel=1,
        )
    args, kwargs = tuple(map(_plain, args)), {key: _plain(each) for key, each in kwargs.items()}

    def compiled(*args: Any, **kwargs: Any) -> Any:
        if state.block.is_compiled_by_user:
            return forward(*args, **kwargs)
        before = _private.set_compiler(callback)
        try:
            return caller(block, *args, **kwargs)
        finally:
            _private.set_compiler(before)

    with _bare(block):
        return state.parallelism.run_compiled(block, compiled, forward, args, kwargs)


def _plain(value: Any) -> Any:
    if (weight := weight_of(at_rest(value))) is not None:
        tensor = runtime_of(weight).read(weight)
        return tensor.view_as(tensor)
    # Torch's compiler cuts the gradient off at an input that is still pending.
    return _private.waited(value)


@contextlib.contextmanager
def _bare(block: nn.Module) -> Iterator[None]:
    """The block as an ordinary module with unsharded weights."""
    changes: list[tuple[dict[Any, Any], dict[Any, Any], dict[Any, Any]]] = []
    for module in block.modules():
        own, state = vars(module), module_state.find(module)
        if state is None or not state.units:
            continue
        old = {name: value for name, value in own.items() if is_entry(value)}
        new = {
            name: state.calls.own_methods[name] for name in old if name in state.calls.own_methods
        }
        is_exchanged = all(unit.parallelism.exchanges for unit in state.units)
        if isinstance(table := _private.parameters_of(module), ParameterTable) and not is_exchanged:
            old[_private.PARAMETERS] = table
            new[_private.PARAMETERS] = {name: table[name] for name in table}
        changes.append((own, old, new))
        if state.precision.param_dtype and isinstance(module, PROJECTIONS):
            changes.append((_private.pre_hooks_of(module), {}, {_HOOK: match_input}))
    state = module_state.of(block)
    outputs = (unit.unsharded.outputs or () for unit in state.units if unit.unsharded is not None)
    tensors = [each for own in outputs for each in own if type(each) is UnshardedWeight]
    with _refusing_edits(state, tensors):
        try:
            _swap(changes, tensors, Tensor)
            yield
        finally:
            _swap([(table, new, old) for table, old, new in changes], tensors, UnshardedWeight)


def _swap(changes: Any, tensors: list[UnshardedWeight], kind: type) -> None:
    for table, old, new in changes:
        for name in old.keys() - new.keys():
            table.pop(name, None)
        table.update(new)
    for tensor in tensors:
        tensor.__class__ = kind


@contextlib.contextmanager
def _refusing_edits(
    state: module_state.ModuleState, tensors: list[UnshardedWeight]
) -> Iterator[None]:
    """An edit through `.data` shows only in the values. Each new graph's first call compares."""
    versions, graphs = list(map(_private.version, tensors)), _private.compiled_graphs()
    sums = None if state.block.has_compiled else list(map(aliases.checksum, tensors))
    yield
    for index, tensor in enumerate(tensors):
        if sums is not None:
            has_changed = sums[index] != aliases.checksum(tensor)
        else:
            has_changed = graphs != _private.compiled_graphs() and _differs_from_shard(tensor)
        if has_changed or versions[index] != _private.version(tensor):
            raise RuntimeError(
                f"{tensor.weight.name} is edited in the forward, which a compiled block cannot "
                "do to a sharded weight. Edit it between steps, or do not compile."
            )
    state.block.has_compiled = True


def _differs_from_shard(tensor: UnshardedWeight) -> bool:
    weight = tensor.weight
    if not weight.spec.codec.is_transparent:
        return False  # It never equals its shard.
    with _private.hidden():
        own = weight.spec.shard_part(tensor)
        return not torch.equal(_bytes(own), _bytes(weight.local.to(own.device, own.dtype)))


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)
