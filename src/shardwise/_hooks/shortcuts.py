"""While `generate` keeps every unit, a token's forward goes around most of the engine."""

import functools
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _hf_conventions, _private
from shardwise._modules import module_state
from shardwise._modules.parameter_table import ParameterTable, weights_of
from shardwise._transforms import compiling
from shardwise._weights.unit import Hold, ShardedWeight, Unit

_stored = dict.__getitem__


class _KeptTable(ParameterTable):
    """Returns a kept weight in one call. It is the engine's own tensor, so edits are not lost."""

    kept: dict[str, tuple[ShardedWeight, Unit]]
    thread: int

    def __getitem__(self, name: str) -> Any:
        value = _stored(self, name)
        if value is None:
            return None
        if name in self.kept and get_ident() == self.thread:
            weight, unit = self.kept[name]
            ready = unit.unsharded and unit.unsharded.for_modules
            if ready and value is weight.shard:
                return ready[weight.index]
        return super().__getitem__(name)


class Shortcuts:
    """Owns the changes to a model's modules, from the first local lap until one that is not."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._is_on = model, False
        self._tables: list[Any] = []
        self._replaced: list[tuple[dict[str, Any], str, Any, Any]] = []

    def on_lap(self, is_local: bool) -> None:
        if not is_local or torch.is_grad_enabled() or compiling.outer.callback is not None:
            self._restore()
        elif not self._is_on:
            self._is_on = True
            states = {e: state for e in self._model.modules() if (state := module_state.find(e))}
            compiled = {
                inner
                for module, state in states.items()
                if state.block.compiled is not None or state.block.is_compiled_by_user
                for inner in module.modules()
            }
            for module, state in states.items():
                if module not in compiled:
                    self._shorten(module, state)

    def _shorten(self, module: nn.Module, state: module_state.ModuleState) -> None:
        own = vars(module)
        for name in (_private.CALL, "forward") if _is_idle(module, state) else ():
            if compiling.is_entry(own.get(name)):
                method = _in_place_of(own[name], module, name)
                self._replaced.append((own, name, own.pop(name), method))
                if method is not None:
                    own[name] = method
        table: Any = _private.parameters_of(module)
        if type(table) is ParameterTable:
            kept = {name: (weight, weight.unit) for name, weight in table.weights.items()}
            vars(table).update(kept=kept, thread=get_ident())
            table.__class__ = _KeptTable
            self._tables.append(table)

    def _restore(self) -> None:
        for own, name, wrapper, method in self._replaced:
            if own.get(name) is method:  # Otherwise the user has replaced it meanwhile.
                own[name] = wrapper
        for table in self._tables:
            table.__class__ = ParameterTable
            del table.kept, table.thread
        self._is_on, self._tables, self._replaced = False, [], []


def _is_idle(module: nn.Module, state: module_state.ModuleState) -> bool:
    """Whether its wrappers have at most its inputs to cast. Those above inner units count laps."""
    if len(state.units) > len(state.covered) or state.calls.around_forward:
        return False
    if state.precision.output_dtype and state.as_fsdp:
        return False
    dtype = state.precision.param_dtype
    own = [each.dtype for each in weights_of(module).values() if each.dtype.is_floating_point]
    return dtype is None or all(each == dtype for each in own)


def _in_place_of(wrapper: Callable[..., Any], module: nn.Module, name: str) -> Any:
    """Returns `None` for the class's own method."""
    state = module_state.of(module)
    dtype = state.precision.param_dtype
    if dtype is None or (name == _private.CALL and not state.is_head):
        return state.calls.own_methods.get(name)
    plain = module_state.original(module, name)
    held = state.covered if state.is_head else ()

    @functools.wraps(plain, assigned=(), updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        if not _need_no_cast((*args, *kwargs.values()), dtype):
            return wrapper(*args, **kwargs)
        if not held:
            return plain(*args, **kwargs)
        # By these, the wrappers of inner modules know to cast only as they do inside a head.
        state.calls.depth += 1
        for unit in held:
            unit.holds[Hold.CALL] += 1
        try:
            return plain(*args, **kwargs)
        finally:
            state.calls.depth -= 1
            for unit in held:
                unit.holds[Hold.CALL] -= 1

    return run


def _need_no_cast(values: tuple[Any, ...], dtype: torch.dtype) -> bool:
    for each in values:
        if type(each) is Tensor:
            if each.dtype is not dtype and each.is_floating_point():
                return False
        elif type(each) is tuple:
            if not _need_no_cast(each, dtype):
                return False
        elif each is not None and type(each) is not bool and not _hf_conventions.is_cache(each):
            return False
    return True
