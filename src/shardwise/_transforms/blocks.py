"""Which modules are blocks, and whether a call of one is compiled or recomputed."""

import functools
import math
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from shardwise import _hf_conventions, _private
from shardwise._modules import module_state
from shardwise._transforms import compiling, recomputing
from shardwise._transforms.precision import inputs


def candidates(heads: Sequence[nn.Module], roots: Sequence[nn.Module]) -> set[nn.Module]:
    """The heads of units that have submodules, or else all. Blocks are the innermost of these."""
    # A parametrization may have other steps by the time of backward, as under PEFT.
    heads = [each for each in heads if not isinstance(each, ParametrizationList)]
    inner = [each for each in heads if each not in roots] or heads
    return set([each for each in inner if next(each.children(), None) is not None] or inner)


def _encloses(module: nn.Module, found: Collection[nn.Module]) -> bool:
    return any(each in found for each in list(module.modules())[1:])


def innermost(found: Collection[nn.Module], modules: Sequence[nn.Module]) -> list[nn.Module]:
    return [each for each in modules if each in found and not _encloses(each, found)]


def is_recomputed(index: int, fraction: float) -> bool:
    """Those blocks are spread evenly."""
    return math.ceil((index + 1) * fraction) > math.ceil(index * fraction)


def choose(
    roots: Sequence[nn.Module],
    new: Collection[nn.Module],
    recompute: float,
    options: dict[str, Any] | None,
    *,
    offloads_inputs: bool = False,
) -> None:
    """Only blocks that are `new` get the options. The others keep what they were sharded with."""
    modules = list(dict.fromkeys(each for root in roots for each in root.modules()))
    heads = [
        each for each in modules if module_state.of(each).is_head and module_state.of(each).units
    ]
    found = candidates(heads, roots)
    for block in (each for each in heads if module_state.of(each).block.is_transformed):
        # It stays a block when it gains units, such as those of adapters.
        found.difference_update(each for each in block.modules() if each in new)
        found.add(block)
    inner = set(innermost(found, modules))
    for module in modules:
        state = module_state.of(module)
        state.block.encloses_blocks, state.block.is_block = (
            _encloses(module, found),
            module in inner,
        )
    chosen = [each for each in modules if each in inner and each in new]
    for index, module in enumerate(chosen):
        state = module_state.of(module)
        state.block.recomputes = is_recomputed(index, recompute)
        state.block.offloads_inputs = offloads_inputs
        if options is not None and not state.block.is_compiled_by_user:
            state.block.compiled = torch.compile(compiling.caller_of(type(module)), **options)  # type: ignore[arg-type]
    transformed = {each for each in inner if module_state.of(each).block.is_transformed}
    for module in modules:
        module_state.of(module).block.encloses_transformed = bool(transformed) and _encloses(
            module, transformed
        )
    if (recompute or options is not None) and not chosen and any(root in new for root in roots):
        warnings.warn(
            "recompute and compile have no block to act on, since all are sharded already. "
            "Pass them when you shard each block.",
            stacklevel=1,
        )


def has_compiled(model: nn.Module) -> bool:
    """Whether the compiler will see any of it in this call."""
    found = filter(None, map(module_state.find, model.modules()))
    is_inside = compiling.outer.callback is not None
    return is_inside or any(
        state.block.compiled or state.block.is_compiled_by_user for state in found
    )


def transformed(
    module: nn.Module, forward: Callable[..., Any], enter: Callable[..., Any]
) -> Callable[..., Any]:
    """The block's forward with its options. `enter` calls a function inside the engine."""
    state = module_state.of(module)
    if _private.current_task() == _private.NO_TASK:
        state.block.compiler = (
            compiling.outer.callback
        )  # The model may itself recompute it in backward.
    compiles = (
        state.block.compiled or state.block.is_compiled_by_user or state.block.compiler is not None
    )
    if state.block.encloses_blocks or not (compiles or state.block.recomputes):
        return forward
    inner = forward
    if compiles:
        compiled = functools.partial(compiling.run, module, forward, state.block.compiler)
        inner = functools.partial(inputs.run_compiled, compiled)

    def block(*args: Any, **kwargs: Any) -> Any:
        if _hf_conventions.has_cache(args, kwargs):
            return forward(*args, **kwargs)
        if state.block.recomputes and torch.is_grad_enabled():
            return recomputing.run(module, lambda *a, **k: enter(inner, a, k), args, kwargs)
        return inner(*args, **kwargs)

    return block


def without_cache(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """The keywords for a forward whose blocks could not take a cache of keys and values."""
    if not torch.is_grad_enabled() or not _hf_conventions.fills_cache(module, args, kwargs):
        return kwargs
    is_compiled = compiling.outer.callback is not None and module.training
    if is_compiled or module_state.of(module).block.encloses_transformed:
        return {**kwargs, "use_cache": False}
    return kwargs
