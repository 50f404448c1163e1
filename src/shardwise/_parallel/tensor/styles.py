"""Applying a tensor plan. The modules get the styles' hooks, and keep their parameters.

A style only ever sees meta tensors, which show how it would cut the real ones. So ties survive,
no weight moves twice, and it is the same for a model whose weights are still in their files.
"""

import contextlib
import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from shardwise import _private
from shardwise._comm.mesh import Cut
from shardwise._modules import module_state
from shardwise._parallel.tensor import plans, uneven
from shardwise._parallel.tensor.group import Switched, TensorGroup

Cuts = dict[tuple[nn.Module, str], Cut]


def apply(
    model: nn.Module,
    plan: Any,
    group: TensorGroup,
    ignored: Collection[int],
    undo: contextlib.ExitStack,
) -> Cuts:
    """`undo` takes the hooks off again."""
    if plan is None:
        refuse_broken_ties(model)
        return {}
    modules = plans.modules_of(model)
    styles = plans.read(plan, modules)
    plans.check_heads(styles, modules, group.mesh.tensor.ranks, group.mesh.comm.ranks)
    cuts: Cuts = {}
    done: set[tuple[nn.Module, int]] = set()

    def split(name: str, style: Any) -> None:
        module = modules[name]
        if (module, id(style)) not in done:
            done.add((module, id(style)))
            _remember(module, undo)
            new = _split(module, name, style, group)
            for owner, key in new:
                _check_free(owner, key, name, ignored, cuts)
            cuts.update(new)

    for name, style in styles:
        split(name, style)
    dims = {id(_table_of(*place)[place[1]]): cut.dim for place, cut in cuts.items()}
    for name, module in modules.items():
        dim = dims.get(id(_private.parameters_of(module).get("weight")))
        if (module, "weight") not in cuts and (style := plans.for_tied(module, dim)):
            split(name, style)
    group.is_planned = True
    order = {name: index for index, name in enumerate(modules)}
    group.checks_batches = not uneven.takes_parts(min(styles, key=lambda e: order[e[0]])[1])
    return cuts


def refuse_broken_ties(model: Any) -> None:
    """`parallelize_module` gives each module a new weight, and the two would train apart."""
    if getattr(getattr(model, "config", None), "tie_word_embeddings", True) is False:
        return
    own = dict(model.named_parameters(remove_duplicate=False))
    for name, source in getattr(model, "all_tied_weights_keys", {}).items():
        if own.get(name) is not own.get(source) and name in own and source in own:
            raise ValueError(
                f"{name} is no longer tied to {source}, since parallelize_module gives each module "
                "a new weight. Tie them again before sharding, or pass tensor_plan instead. To "
                "train them apart, set config.tie_word_embeddings = False."
            )


def _table_of(module: nn.Module, name: str) -> dict[str, Any]:
    parameters = _private.parameters_of(module)
    return parameters if name in parameters else _private.buffers_of(module)


def _refuse_sharded(module: nn.Module, name: str) -> None:
    if module_state.find(module) is not None:
        raise ValueError(
            f"tensor_plan: {name} is sharded already. Pass the plan when you shard that part."
        )


def _check_free(
    owner: nn.Module, key: str, name: str, ignored: Collection[int], cuts: Cuts
) -> None:
    _refuse_sharded(owner, name)
    tensor = _table_of(owner, key)[key]
    if isinstance(tensor, DTensor) or (owner, key) in cuts:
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


def _split(module: nn.Module, name: str, style: Any, group: TensorGroup) -> Cuts:
    if not isinstance(style, ParallelStyle):
        parts = [(each, each.named_parameters(recurse=False)) for each in module.modules()]
        return {(each, key): Cut(None, is_summed=True) for each, own in parts for key, _ in own}
    if isinstance(module, nn.Embedding) and (module.max_norm is not None or module.sparse):
        raise ValueError(
            f"tensor_plan: {name} has max_norm or sparse gradients, and torch cannot split such an "
            "embedding. Leave it out of the plan."
        )
    for each in module.modules():
        _refuse_sharded(each, name)
    parts_of = (_private.parameters_of, _private.buffers_of)
    owned = [(each, table_of(each)) for each in module.modules() for table_of in parts_of]
    hooks = [_private.pre_hooks_of(module), _private.post_hooks_of(module)]
    before = [set(each) for each in hooks]
    real = [(table, dict(table)) for _, table in owned]
    try:
        for table, contents in real:
            table.update({k: _blank(v) for k, v in contents.items() if v is not None})
        parallelize_module(module, group.mesh.tensor_mesh, copy.copy(style), src_data_rank=None)
        cuts = {
            (owner, key): _cut_of(value, f"{name}.{key}")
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
    uneven.attach_for_style(module, style, group)
    for own, old in zip(hooks, before, strict=True):
        own.update({key: Switched(own[key], group) for key in own.keys() - old})
    return cuts


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    new = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(new, False) if isinstance(tensor, nn.Parameter) else new


def _cut_of(value: DTensor, name: str) -> Cut:
    if value.device_mesh.ndim != 1 or type(value.placements[0]) not in (Shard, Replicate):
        raise ValueError(
            f"tensor_plan: {name} would be placed as {value.placements}, and only Shard or "
            "Replicate along the tensor axis can be sharded further. Use another style."
        )
    return Cut.of(value)
