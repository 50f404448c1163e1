"""Hooks that follow from how a model's weights are split, whoever has split them."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from shardwise import _hf_conventions, _private
from shardwise._modules import module_state, parameter_table
from shardwise._parallel.tensor import dropout, uneven
from shardwise._parallel.tensor.state import TENSOR, TensorState


class Switched:
    """A hook of a style, which a model with full weights has no use for."""

    def __init__(self, hook: Callable[..., Any], state: TensorState) -> None:
        self.hook, self.state = hook, state

    def __call__(self, *given: Any) -> Any:
        return None if self.state.is_off else self.hook(*given)


def _has_style(module: nn.Module) -> bool:
    hooks = (*_private.pre_hooks_of(module).values(), *_private.post_hooks_of(module).values())
    packages = (getattr(each, "__module__", None) or "" for each in hooks)
    return (
        any(isinstance(each, Switched) for each in hooks)
        or any(each.startswith("torch.distributed.tensor.") for each in packages)
        or _dim_of(module) is not None
    )


def attach(modules: Collection[nn.Module], state: TensorState) -> None:
    for module in modules:
        if _has_style(module):
            dropout.follow_style(module, state)
        dropout.share_if_by_sample(module, state.mesh)
        state.drops_layers |= _hf_conventions.drops_layers(module)
    for module in modules:
        layers = [(each, dim) for each in module.children() if (dim := _dim_of(each)) is not None]
        if sum(dim for _, dim in layers) == 1:
            layers.sort(key=lambda each: each[1])
        columns: list[Any] = []
        for layer, dim in layers:
            if dim == 0:
                columns.append(layer)
                continue
            uneven.attach_to_rowwise(layer, state)
            layer.register_forward_hook(_finish_sum)
            if columns:
                dropout.attach(module, columns, layer, state.mesh)
            columns = []


def _finish_sum(module: nn.Module, args: Any, output: Any) -> None:
    """A recomputation may stop before it uses the sum, which would then leak."""
    if not torch.compiler.is_compiling():
        _private.finish_pending(output)


def _dim_of(module: nn.Module) -> int | None:
    """Along which a linear layer's weight is split."""
    weight = (
        parameter_table.weights_of(module).get("weight") if isinstance(module, nn.Linear) else None
    )
    splits = weight.spec.model_splits if weight else ()
    return next((each.dim for each in splits if each.axis == TENSOR), None)


def refuse_wrappers(modules: Mapping[nn.Module, str]) -> None:
    """An adapter would add its full output to the part that the layer inside it gives."""
    for module, name in modules.items():
        if module_state.find(module) is None and any(
            _dim_of(e) is not None for e in module.children()
        ):
            raise ValueError(
                f"{name} wraps a layer that tensor parallelism has split, as an adapter does. "
                "Use a mesh with tensor=1, or adapt only layers outside the plan."
            )
