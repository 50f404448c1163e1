"""Tensor parallelism in one process: real styles split the weights, and collectives are counted."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from shardwise import _private
from shardwise._parallel.tensor import plans, styles
from shardwise._spec.plan import ModelSplits

Sent = Callable[[float], None]
"""Takes the bytes that a collective sends from each rank."""


def split(
    model: nn.Module, plan: Any, tensor: int, ranks: int
) -> tuple[ModelSplits, dict[nn.Module, Any]]:
    """How the plan splits each weight, and each module's style. The model is left as it was."""
    if (plan is None) != (tensor == 1):
        raise ValueError(
            "tensor_plan and a mesh with a tensor axis need each other. Pass both, as in "
            'mesh={"tensor": 2}, tensor_plan="auto", or neither.'
        )
    if plan is None:
        return {}, {}
    modules = plans.modules_of(model)
    named = plans.read(plan, modules, tensor, ranks)
    for name, style in named:
        if style is not plans.SUMMED and not _splits_features(modules[name], style):
            raise ValueError(
                f"tensor_plan: the style of {name} cannot be planned, though it may train. A plan "
                "follows ColwiseParallel and RowwiseParallel that split only the last dim."
            )
    with contextlib.ExitStack() as undo:
        splits, applied = styles.apply(
            modules, named, _private.mesh_without_groups(tensor), (), undo
        )
    return splits, dict(applied)


def _splits_features(module: nn.Module, style: Any) -> bool:
    is_layer = isinstance(module, (nn.Linear, nn.Embedding))
    if not is_layer or not isinstance(style, (ColwiseParallel, RowwiseParallel)):
        return False
    layouts = (*style.input_layouts, *style.output_layouts)
    return style.use_local_output and all(getattr(each, "dim", -1) == -1 for each in layouts)


class _Collective(torch.autograd.Function):
    """Each way has the width of the result, and how often the larger tensor goes around a ring."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sent: Sent, there: Any, back: Any) -> Tensor:
        ctx.sent, ctx.back = sent, back
        return _Collective.run(tensor, sent, *there)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return _Collective.run(grad, ctx.sent, *ctx.back), None, None, None

    @staticmethod
    def run(tensor: Tensor, sent: Sent, width: int, laps: int) -> Tensor:
        if not laps and width == tensor.shape[-1]:
            return tensor.view_as(tensor)
        result = tensor.new_empty(*tensor.shape[:-1], width)
        if laps:
            sent(laps * max(tensor.nbytes, result.nbytes))
        if laps == 1:  # Torch gathers along dim 0, and then joins the parts.
            result = result.clone()
        return result


def attach(module: nn.Module, style: Any, sent: Sent) -> None:
    """The module has its part of the weights already."""
    is_linear, by_output = isinstance(module, nn.Linear), isinstance(style, ColwiseParallel)
    full: Any = module.out_features if is_linear else module.embedding_dim

    def before(module: Any, args: Any) -> Any:
        width, own = args[0].shape[-1], module.weight.shape[1]
        if not is_linear or (width == own and not by_output):
            return args
        return _Collective.apply(args[0], sent, (own, 0), (width, 2 if by_output else 1)), *args[1:]

    def after(module: Any, args: Any, output: Tensor) -> Tensor:
        width = output.shape[-1]
        if not by_output:
            return _Collective.apply(output, sent, (width, 2), (width, 0))
        if style.output_layouts[0].is_shard():
            return output
        return _Collective.apply(output, sent, (full, 1), (width, 0))

    module.register_forward_pre_hook(before)
    module.register_forward_hook(after)
