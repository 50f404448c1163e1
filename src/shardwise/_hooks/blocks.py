"""Compiling and recomputing blocks. The engine's own work stays outside both."""

import contextlib
import functools
import inspect
import math
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise import _private
from shardwise._engine.full import FullWeight
from shardwise._engine.unit import Slots
from shardwise._hooks import mixing, sites
from shardwise._hooks.values import PROJECTIONS, matched

_STATE_ELEMENTS = 1 << 16
"""A buffer up to this size may be state, such as running statistics, and is copied."""
_HOOK = -1


def choose(roots: Sequence[nn.Module], recompute: float, options: dict[str, Any] | None) -> None:
    """Blocks are the innermost heads of units that have submodules, or else the innermost heads."""
    modules = list(dict.fromkeys(each for root in roots for each in root.modules()))
    heads = [each for each in modules if sites.site(each).is_head and sites.site(each).units]
    inner = [each for each in heads if each not in roots] or heads
    found = set([each for each in inner if next(each.children(), None)] or inner)
    for module in modules:
        site = sites.site(module)
        site.encloses_blocks = any(each in found for each in list(module.modules())[1:])
        site.is_block = module in found and not site.encloses_blocks
    chosen = [sites.site(each) for each in modules if sites.site(each).is_block]
    for index, site in enumerate(chosen):
        site.recomputes |= math.ceil((index + 1) * recompute) > math.ceil(index * recompute)
    for module in modules if options is not None else ():
        site = sites.site(module)
        if site.is_block and site.compiled is None and not site.is_compiled_by_user:
            site.compiled = torch.compile(caller_of(type(module)), **options)  # type: ignore[arg-type]


def _call_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)


@functools.cache
def caller_of(kind: type) -> Callable[..., Any]:
    """The compiler keeps its results with a function's code, so each class gets its own."""
    code = _call_forward.__code__.replace(co_name=f"{kind.__name__}_forward")
    return types.FunctionType(code, _call_forward.__globals__)


# Caches of keys and values


@functools.cache
def _takes_use_cache(kind: Any) -> bool:
    return "use_cache" in inspect.signature(kind.forward).parameters


def without_cache(module: nn.Module, args: Any, kwargs: Any, *, compiling: bool) -> Any:
    """Transformers fills a cache even in training, which no block can repeat or share code with."""
    if not torch.is_grad_enabled() or len(args) > 2 or not _takes_use_cache(type(module)):  # type: ignore[arg-type]
        return kwargs
    if kwargs.get("use_cache") is not None or kwargs.get("past_key_values") is not None:
        return kwargs
    inner = (each for m in module.modules() if (each := sites.site_of(m)) and each.is_block)
    if (compiling and module.training) or any(e.recomputes or e.compiled for e in inner):
        return {**kwargs, "use_cache": False}
    return kwargs


def has_cache(args: Any, kwargs: Any) -> bool:
    if not any(hasattr(each, "get_seq_length") for each in (*args, *kwargs.values())):
        return False
    if torch.is_grad_enabled():
        warnings.warn(
            "Blocks that are given a cache of keys and values are neither recomputed nor "
            "compiled. Pass use_cache=False.",
            stacklevel=1,
        )
    return True


# Compiling


def _match_input(module: Any, args: Any) -> Any:
    return (matched(args[0], module.weight), *args[1:]) if args else None


@contextlib.contextmanager
def bare(block: nn.Module, is_wrapper: Callable[[Any], bool]) -> Iterator[None]:
    """The block as an ordinary module with full weights, in which the compiler sees no engine."""
    changes: list[tuple[dict[Any, Any], dict[Any, Any], dict[Any, Any]]] = []
    for module in block.modules():
        own, site = vars(module), sites.site_of(module)
        if site is None or not site.units:
            continue
        old = {name: value for name, value in own.items() if is_wrapper(value)}
        new = {name: site.own_methods[name] for name in old if name in site.own_methods}
        if isinstance(table := _private.parameters_of(module), Slots):
            old[_private.PARAMETERS] = table
            new[_private.PARAMETERS] = {name: table[name] for name in table}
        changes.append((own, old, new))
        if site.precision.param_dtype and isinstance(module, PROJECTIONS):
            changes.append((_private.pre_hooks_of(module), {}, {_HOOK: _match_input}))
    residence = sites.site(block).runtime.passes.residence
    fulls = [each for unit in sites.site(block).units for each in residence.visit_of(unit) or ()]
    fulls = [each for each in fulls if type(each) is FullWeight]
    try:
        _swap(changes, fulls, Tensor)
        with contextlib.nullcontext() if sites.site(block).group is None else mixing.removed():
            yield
    finally:
        _swap([(table, new, old) for table, old, new in changes], fulls, FullWeight)


def _swap(changes: Any, fulls: list[Tensor], kind: type) -> None:
    for table, old, new in changes:
        for name in old.keys() - new.keys():
            table.pop(name, None)
        table.update(new)
    for full in fulls:
        full.__class__ = kind


# Recomputing


def recomputed(block: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The second run starts from the buffers that the first had, and leaves no trace in them."""
    tables = (_private.buffers_of(module) for module in block.modules())
    with _private.hidden():
        earlier = [
            (table, name, value.clone())
            for table in tables
            for name, value in table.items()
            if value is not None and value.numel() <= _STATE_ELEMENTS
        ]
    runs = 0

    def either(_: Tensor, *args: Any) -> Any:
        nonlocal runs
        runs += 1
        if runs == 1:
            return run(*args, **kwargs)
        current = [table.get(name) for table, name, _ in earlier]
        with _private.hidden():
            for table, name, value in earlier:
                table[name] = value.clone()
        try:
            return run(*args, **kwargs)
        finally:
            for (table, name, _), value in zip(earlier, current, strict=True):
                table[name] = value

    # Torch restores the random numbers of the devices that positional arguments are on.
    marker = torch.empty(0, device=sites.site(block).runtime.link.device)
    return checkpoint(_private.opaque(either), marker, *args, use_reentrant=False)
