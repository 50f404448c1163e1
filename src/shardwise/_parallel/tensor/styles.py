"""Applying a tensor plan. The modules get the styles' hooks, and keep their parameters.

A style only ever sees meta tensors, which show how it would split the real ones. So ties survive,
no weight moves twice, and it is the same for a model whose weights are still in their files.
"""

import contextlib
import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from shardwise import _private
from shardwise._modules import module_state
from shardwise._parallel.tensor import plans
from shardwise._parallel.tensor.state import TENSOR
from shardwise._spec.inventory import Place
from shardwise._spec.param_spec import ModelSplit

Splits = dict[Place, tuple[ModelSplit, ...]]


def apply(
    modules: Mapping[str, nn.Module],
    styles: list[tuple[str, Any]],
    mesh: DeviceMesh | None,
    ignored: Collection[int],
    undo: contextlib.ExitStack,
) -> tuple[Splits, list[tuple[nn.Module, ParallelStyle]]]:
    """Returns how each tensor is to be split, and each module's style, also those that ties need.

    `undo` takes the styles' hooks off again.
    """
    splits: Splits = {}
    applied: dict[tuple[nn.Module, int], Any] = {}

    def split(name: str, style: Any) -> None:
        module = modules[name]
        if (module, id(style)) not in applied:
            applied[module, id(style)] = style
            _remember(module, undo)
            new = _split(module, name, style, mesh)
            for owner, key in new:
                _check_free(owner, key, name, ignored, splits)
            splits.update(new)

    for name, style in styles:
        split(name, style)
    dims = {id(_table_of(*place)[place[1]]): own[0].dim for place, own in splits.items()}
    for name, module in modules.items():
        dim = dims.get(id(_private.parameters_of(module).get("weight")))
        if (module, "weight") not in splits and (style := plans.for_tied(module, dim)):
            split(name, style)
    return splits, [(key[0], style) for key, style in applied.items() if style is not plans.SUMMED]


def _table_of(module: nn.Module, name: str) -> dict[str, Any]:
    parameters = _private.parameters_of(module)
    return parameters if name in parameters else _private.buffers_of(module)


def _refuse_sharded(module: nn.Module, name: str) -> None:
    if module_state.find(module) is not None:
        raise ValueError(
            f"tensor_plan: {name} is sharded already. Pass the plan when you shard that part."
        )


def _check_free(
    owner: nn.Module, key: str, name: str, ignored: Collection[int], splits: Splits
) -> None:
    _refuse_sharded(owner, name)
    tensor = _table_of(owner, key)[key]
    if isinstance(tensor, DTensor) or (owner, key) in splits:
        raise ValueError(f"tensor_plan: {name} is split already. Give it one style.")
    if id(tensor) in ignored:
        raise ValueError(f"tensor_plan: {name} is also in `ignore`. Take it out of one of them.")


def _remember(module: nn.Module, undo: contextlib.ExitStack) -> None:
    for each in module.modules():
        tables = [vars(each), *(value for value in vars(each).values() if isinstance(value, dict))]
        undo.callback(_restore, [(table, dict(table.items())) for table in tables])


def _restore(tables: list[tuple[dict[Any, Any], dict[Any, Any]]]) -> None:
    for table, contents in tables:
        table.clear()
        table.update(contents)


def _split(module: nn.Module, name: str, style: Any, mesh: DeviceMesh | None) -> Splits:
    if not isinstance(style, ParallelStyle):
        summed = (ModelSplit(TENSOR, None, sums_gradient=True),)
        parts = [(each, each.named_parameters(recurse=False)) for each in module.modules()]
        return {(each, key): summed for each, own in parts for key, _ in own}
    if isinstance(module, nn.Embedding) and (module.max_norm is not None or module.sparse):
        raise ValueError(
            f"tensor_plan: {name} has max_norm or sparse gradients, and torch cannot split such an "
            "embedding. Leave it out of the plan."
        )
    for each in module.modules():
        _refuse_sharded(each, name)
    parts_of = (_private.parameters_of, _private.buffers_of)
    owned = [(each, table_of(each)) for each in module.modules() for table_of in parts_of]
    real = [(table, dict(table)) for _, table in owned]
    try:
        for table, contents in real:
            table.update({k: _blank(v) for k, v in contents.items() if v is not None})
        parallelize_module(module, mesh, copy.copy(style), src_data_rank=None)
        splits: Splits = {
            (owner, key): (_split_of(value, f"{name}.{key}"),)
            for owner, table in owned
            for key, value in table.items()
            if isinstance(value, DTensor)
        }
    except NotImplementedError as error:
        raise ValueError(
            f"tensor_plan: {name} is a {type(module).__name__}, which {type(style).__name__} "
            f"cannot split ({error}). Name the linear layers inside it, or leave it out."
        ) from error
    finally:
        _restore(real)
    return splits


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    new = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(new, False) if isinstance(tensor, nn.Parameter) else new


def _split_of(value: DTensor, name: str) -> ModelSplit:
    if value.device_mesh.ndim != 1 or type(value.placements[0]) not in (Shard, Replicate):
        raise ValueError(
            f"tensor_plan: {name} would be placed as {value.placements}, and only Shard or "
            "Replicate along the tensor axis can be sharded further. Use another style."
        )
    return ModelSplit.of(TENSOR, value.placements[0], value.dim())
