"""One tensor rank's share of a layer, with stand-ins for the collectives around it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from shardwise._parallel.tensor import plans

Sent = Callable[[float], None]
"""Takes the bytes that a collective sends from each rank."""


def styles_of(model: nn.Module, plan: Any, tensor: int, ranks: int) -> dict[nn.Module, Any]:
    if (plan is None) != (tensor == 1):
        raise ValueError(
            "tensor_plan and a mesh with a tensor axis need each other. Pass both, as in "
            'mesh={"tensor": 2}, tensor_plan="auto", or neither.'
        )
    if plan is None:
        return {}
    modules = plans.modules_of(model)
    named = plans.read(plan, modules)
    plans.check_heads(named, modules, tensor, ranks)
    styles = {}
    for name, style in named:
        is_layer = isinstance(modules[name], (nn.Linear, nn.Embedding))
        if is_layer and isinstance(style, (ColwiseParallel, RowwiseParallel)):
            layouts = (*style.input_layouts, *style.output_layouts)
            if style.use_local_output and all(getattr(e, "dim", -1) == -1 for e in layouts):
                styles[modules[name]] = style
        if modules[name] not in styles and style is not plans.SUMMED:
            raise ValueError(
                f"tensor_plan: the style of {name} cannot be planned, though it may train. A plan "
                "follows ColwiseParallel and RowwiseParallel that split only the last dim."
            )
    dims = {id(module.weight): dim_of(style, module, "weight") for module, style in styles.items()}
    for module in modules.values():
        dim = dims.get(id(getattr(module, "weight", None)))
        if module not in styles and (style := plans.for_tied(module, dim)):
            styles[module] = style
    return styles


def dim_of(style: Any, module: nn.Module, name: str) -> int | None:
    if style is None:
        return None
    by_output = isinstance(style, ColwiseParallel)
    if name != "weight":
        return 0 if by_output else None
    return 0 if by_output == isinstance(module, nn.Linear) else 1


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
    whole: Any = module.out_features if is_linear else module.embedding_dim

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
        return _Collective.apply(output, sent, (whole, 1), (width, 0))

    module.register_forward_pre_hook(before)
    module.register_forward_hook(after)
