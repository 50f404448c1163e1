"""Wrapping every way into a module: calling it, its `forward`, and its class's own methods.

The wrappers sit on the instance, so the class, its name and the module's hooks stay as they are.
"""

import functools
import inspect
import types
import warnings
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _private
from shardwise._engine.runtime import Scope
from shardwise._engine.unit import Slots
from shardwise._hooks import growth, sites
from shardwise._hooks.sites import Site
from shardwise._hooks.values import Cast, tensors_in

_PROJECTIONS = (nn.Linear, _private.Convolution)


def _original(module: nn.Module, site: Site, name: str) -> Callable[..., Any]:
    return site.own_methods.get(name) or getattr(type(module), name).__get__(module)


def _is_inside(site: Site) -> bool:
    """Whether the running call of the module's head already covers it."""
    if site.is_head or len(site.units) != len(site.held):
        return False
    return all(unit.calls for unit in site.held)


def _is_gathered(site: Site) -> bool:
    """Whether `gathered` has made all of the module plain."""
    return all(
        weight.stand_in is not None and unit not in site.runtime.unsharded
        for unit in site.units
        for weight in unit.weights
    )


@_private.not_compiled
def _uncompiled(wrapper: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    warnings.warn(
        "torch.compile does not compile sharded modules: they run eagerly. "
        "Functions that they call can be compiled.",
        stacklevel=1,
    )
    return wrapper(module, *args, **kwargs)


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return _uncompiled(_call, module, args, kwargs)
    site = sites.site(module)
    function = _original(module, site, _private.CALL)
    if _is_inside(site):
        return function(*args, **kwargs)
    return _run(module, "forward", function, args, kwargs)


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return _uncompiled(_forward, module, args, kwargs)
    site = sites.site(module)
    function = _original(module, site, "forward")
    if not site.calls and not _is_inside(site):
        return _run(module, "forward", function, args, kwargs)
    dtype = site.precision.param_dtype
    if dtype and args and isinstance(module, _PROJECTIONS) and site.runtime.computing:
        args = (_match(args[0], module.weight), *args[1:])
    return function(*args, **kwargs)


def _match(value: Any, weight: Tensor) -> Any:
    """The model may make fp32 tensors of its own, which in one process fit its weights."""
    if type(value) is not Tensor or value.dtype == weight.dtype:
        return value
    if not (value.is_floating_point() and weight.is_floating_point()) or weight.itemsize == 1:
        return value
    return value if torch.is_autocast_enabled(value.device.type) else value.to(weight.dtype)


def _method(name: str) -> Callable[..., Any]:
    def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return _uncompiled(method, module, args, kwargs)
        site = sites.site(module)
        function = _original(module, site, name)
        if _is_inside(site):
            return function(*args, **kwargs)
        try:
            return _run(module, name, function, args, kwargs)
        except RuntimeError as error:
            if name != "save_pretrained" or "storage" not in str(error):
                raise
            raise RuntimeError(
                "save_pretrained cannot write shards. Call shardwise.export(path, model) on "
                "every rank, which writes the same files."
            ) from error

    return method


def _run(module: nn.Module, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    site = sites.site(module)
    runtime = site.runtime
    if _is_gathered(site):
        return function(*args, **kwargs)
    is_forward = name == "forward" or name in site.forwards
    computes = is_forward or any(isinstance(each, Tensor) for each in (*args, *kwargs.values()))
    spans = computes or any(True for _ in tensors_in((args, kwargs), objects=False))
    outermost = not runtime.computing
    in_forward = runtime.scopes and runtime.passes.current is not None
    if computes and not in_forward and _private.current_task() == _private.NO_TASK:
        growth.adopt_new_parameters(module)
        if site.advise is not None and site.advise(module):
            site.advise = None
    first = site.units[0].id if site.units else -1
    key = hash((first, site.place, zlib.crc32(name.encode()), module.training))
    scope = Scope(key, site.units, site.held if is_forward else (), is_forward, computes, spans)

    precision, cast = site.precision, None
    runtime.enter(scope, eager=site.is_head and len(site.units) == len(site.held))
    site.calls += is_forward
    try:
        dtype = precision.param_dtype if precision.cast_forward_inputs else None
        moves = is_forward and outermost and site.as_fsdp and runtime.link.device.type != "cpu"
        if computes and (dtype or moves):
            cast = Cast(dtype, runtime.link.device if moves else None)
            # A method's containers may be anything, such as a state dict to save.
            depth = () if is_forward else (1,)
            args = [cast(each, *depth) for each in args]
            kwargs = {key: cast(each, *depth) for key, each in kwargs.items()}
        try:
            output = function(*args, **kwargs)
        finally:
            if cast is not None:
                cast.undo()
        if computes and precision.output_dtype and (outermost or site.as_fsdp):
            output = Cast(precision.output_dtype)(output)
        outputs = list(tensors_in(output, objects=True))
    except BaseException as error:
        site.calls -= is_forward
        runtime.exit(scope, (), error)
        raise
    site.calls -= is_forward
    runtime.exit(scope, outputs, None)
    return output


@functools.cache
def _wrappers(kind: type) -> dict[str, Callable[..., Any]]:
    """They keep the signatures of the methods, which libraries inspect."""
    names = [
        name
        for base in kind.__mro__
        if not base.__module__.startswith(("torch.nn.", "shardwise."))
        for name in vars(base)
        if not name.startswith("_") and not hasattr(nn.Module, name)
    ]
    found = {name: inspect.getattr_static(kind, name) for name in names}
    wrappers = {
        name: functools.wraps(function)(_method(name))
        for name, function in found.items()
        if inspect.isfunction(function) and not inspect.isgeneratorfunction(function)
    }
    wrappers["forward"] = functools.wraps(kind.forward)(_copy(_forward))  # type: ignore[attr-defined]
    return {_private.CALL: _call, **wrappers}


def _copy(function: Any) -> Any:
    return types.FunctionType(function.__code__, function.__globals__)


def _is_wrapper(method: Any) -> bool:
    return getattr(getattr(method, "__func__", None), "__globals__", None) is globals()


def wrap(module: nn.Module, name: str, wrapper: Callable[..., Any] | None = None) -> None:
    own: Any = vars(module).get(name)
    if _is_wrapper(own):
        return
    if wrapper is None:
        wrapper = functools.wraps(getattr(type(module), name, own))(_method(name))
    if own is not None:
        if not callable(own):
            return
        sites.site(module).own_methods[name] = own
    vars(module)[name] = types.MethodType(wrapper, module)


def _blank(kind: Any, wrappers: dict[str, Callable[..., Any]]) -> nn.Module:
    module = kind.__new__(kind)
    vars(module).update({name: types.MethodType(each, module) for name, each in wrappers.items()})
    return module


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """How `copy` rebuilds the module, so that a copy's wrappers are bound to the copy."""
    state = dict(module.__getstate__())
    wrappers = {name: state.pop(name).__func__ for name in list(state) if _is_wrapper(state[name])}
    return _blank, (type(module), _Unpicklable(wrappers)), state


class _Unpicklable(dict[str, Any]):
    __reduce_ex__ = Slots.__reduce_ex__  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Unpicklable":
        return self


def attach(module: nn.Module) -> None:
    wrap(module, "__reduce_ex__", _reduce)
    for name, wrapper in _wrappers(type(module)).items():  # type: ignore[arg-type]
        wrap(module, name, wrapper)
