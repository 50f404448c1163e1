"""Wrapping every way into a module: calling it, its `forward`, and its class's own methods.

The wrappers sit on the instance, so the class, its name and the module's hooks stay as they are.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from shardwise import _private
from shardwise._hooks import calls, moves
from shardwise._modules import module_state, parameter_table, weak_methods
from shardwise._transforms.compiling import entry, is_entry


@functools.cache
def _wrappers(kind: type) -> dict[str, Callable[..., Any]]:
    """They keep the signatures of the methods, which libraries inspect."""
    names = [
        name
        for base in kind.__mro__
        if not base.__module__.startswith(("torch.nn.", "torch.distributed.", "shardwise."))
        for name in vars(base)
        if not name.startswith("_") and not hasattr(nn.Module, name)
    ]
    found = {name: inspect.getattr_static(kind, name) for name in names}
    wrappers = {
        name: functools.wraps(function)(calls.method(name))
        for name, function in found.items()
        if inspect.isfunction(function) and not inspect.isgeneratorfunction(function)
    }
    wrappers["forward"] = functools.wraps(kind.forward)(entry(calls.forward))  # type: ignore[attr-defined]
    return {_private.CALL: entry(calls.call), **wrappers}


def _is_wrapper(method: Any) -> bool:
    return is_entry(method) or getattr(method, "__func__", None) in _BESIDE_THE_ENGINE


def wrap(module: nn.Module, name: str, wrapper: Callable[..., Any] | None = None) -> None:
    own: Any = vars(module).get(name)
    if _is_wrapper(own):
        return
    if wrapper is None:
        wrapper = functools.wraps(getattr(type(module), name, own))(calls.method(name))
    if own is not None:
        if not callable(own):
            return
        module_state.of(module).calls.own_methods[name] = own
    vars(module)[name] = weak_methods.bind(wrapper, module)


def _blank(kind: Any, wrappers: dict[str, Callable[..., Any]]) -> nn.Module:
    module = object.__new__(kind)
    vars(module).update({name: weak_methods.bind(each, module) for name, each in wrappers.items()})
    return module


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """How `copy` rebuilds the module, so that a copy's wrappers are bound to the copy."""
    state = dict(module.__getstate__())
    wrappers = {name: state.pop(name).__func__ for name in list(state) if _is_wrapper(state[name])}
    return _blank, (type(module), _Unpicklable(wrappers)), state


_BESIDE_THE_ENGINE = (_reduce, moves.apply, moves.flatten_parameters)
"""Wrappers that open no pass. They stay in place in a compiled block."""


class _Unpicklable(dict[str, Any]):
    __reduce_ex__ = parameter_table.refuse_pickling

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Unpicklable":
        return self


def attach(module: nn.Module) -> None:
    is_new = not _is_wrapper(vars(module).get(_private.CALL))
    wrap(module, "__reduce_ex__", _reduce)
    if any(weight.mesh.offloader for weight in parameter_table.weights_of(module).values()):
        wrap(module, _private.APPLY, moves.apply)
    if isinstance(module, nn.RNNBase):
        wrap(module, "flatten_parameters", moves.flatten_parameters)
    for name, wrapper in _wrappers(type(module)).items():  # type: ignore[arg-type]
        wrap(module, name, wrapper)
    state, name = module_state.of(module), _private.COMPILED_CALL
    if vars(module).get(name) is not None and is_new:
        wrap(module, name, entry(functools.partial(calls.forward, name=name)))
    forward = state.calls.own_methods.get("forward", type(module).forward)
    state.block.is_compiled_by_user = name in state.calls.own_methods or _private.is_compiled(
        forward
    )
