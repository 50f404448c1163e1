"""Listing the tensors that a call has to shard, and planning for them. The model stays as it is."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardwise import _private
from shardwise._modules import module_state, parameter_table
from shardwise._setup.options import OtherMesh, ShardOptions
from shardwise._spec.inventory import Entry, Inventory
from shardwise._spec.param_spec import ModelSplit
from shardwise._spec.plan import ShardingPlan, make_plan
from shardwise._spec.units import Chooser
from shardwise._weights.unit import weight_of
from shardwise._weights.unsharded import at_rest


def survey(
    roots: Sequence[nn.Module],
    choose_heads: Chooser,
    ignored: Collection[int],
    options: ShardOptions | None = None,
) -> Inventory:
    """`ignored` has the ids of modules and parameters. Several roots make one unit.

    DTensors are refused, unless they fit the mesh in `options`.
    """
    found = Inventory()
    chosen = {head for root in roots for head in choose_heads(root)}
    entries: dict[int, Entry] = {}

    def note(
        tensor: Tensor, module: nn.Module, name: str, prefix: str, heads: list[nn.Module]
    ) -> Entry:
        entry = entries.setdefault(id(tensor), Entry(prefix + name, tensor, heads))
        entry.heads = [head for head in entry.heads if head in heads]
        if (module, name) not in entry.places:
            entry.places.append((module, name))
        return entry

    def visit(
        module: nn.Module, prefix: str, heads: list[nn.Module], above: set[nn.Module], skip: bool
    ) -> None:
        state = module_state.find(module)
        skip = skip or id(module) in ignored
        found.modules.setdefault(module, prefix[:-1])
        if module in roots or (state.is_head if state else module in chosen):
            found.heads.add(module)
            heads = heads if module in roots else [*heads, module]
        for name, value in _private.parameters_of(module).items():
            if (
                value is None
                or skip
                or id(value) in ignored
                or (state and name not in state.late.new_names)
            ):
                continue
            value, earlier = at_rest(value), parameter_table.weights_of(module).get(name)
            if earlier is not None and value is earlier.unsharded_param:
                continue  # The user holds it unsharded.
            if weight_of(value) is not None:
                found.aliases.append((value, module, name))
            else:
                is_late = state is not None or module_state.find(roots[0]) is not None
                own = None if options is None else options.mesh_of((module, name))
                _check(value, prefix + name, own, is_late=is_late)
                note(value, module, name, prefix, heads).is_parameter = True
        for name, value in _private.buffers_of(module).items():
            if value is not None and not skip and state is None and id(value) not in ignored:
                own = None if options is None else options.mesh_of((module, name))
                _check(value, prefix + name, own, is_late=False)
                note(value, module, name, prefix, heads)
        for name, child in _private.children_of(module).items():
            if child is not None and child not in above:
                visit(child, f"{prefix}{name}.", heads, above | {child}, skip)

    for index, root in enumerate(roots):
        visit(root, f"{index}." if len(roots) > 1 else "", [roots[0]], {root}, False)
    # The closure refers to itself, and that cycle would keep the model alive.
    visit = None  # type: ignore[assignment]
    found.entries = list(entries.values())
    return found


def plan_for(found: Inventory, options: ShardOptions) -> ShardingPlan:
    """A weight may also be split already, or take the place of one that was."""
    splits = dict(options.model_splits)
    for entry in found.entries:
        tensor = entry.tensor
        for module, name in entry.places:
            mesh, parallelism = options.mesh_of((module, name))
            if (own := parallelism.splits_of(tensor)) is not None:
                splits[module, name] = own
            elif isinstance(tensor, DTensor) and tensor.device_mesh == mesh.model_mesh:
                pairs = zip(mesh.dims.model_axes, tensor.placements, strict=True)
                splits[module, name] = tuple(ModelSplit.of(*each, tensor.dim()) for each in pairs)
            elif (earlier := parameter_table.weights_of(module).get(name)) is not None:
                splits[module, name] = earlier.spec.model_splits
    return make_plan(
        found,
        options.mesh.dims,
        options.precision,
        model_splits=splits,
        dim_of=options.dim_of,
        policy=options.as_fsdp,
        apart=options.other_meshes,
        other_dims={place: each.mesh.dims for place, each in options.other_meshes.items()},
    )


def _check(tensor: Tensor, name: str, on: OtherMesh | None, *, is_late: bool) -> None:
    if nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name} is lazy and has no shape yet. Run one forward before sharding.")
    if on is not None and on.parallelism.splits_of(tensor) is not None:
        return
    if isinstance(tensor, DTensor):
        mesh = None if on is None else on.mesh
        own, kinds = tensor.device_mesh, set(map(type, tensor.placements))
        is_split = mesh is not None and own == mesh.model_mesh and kinds <= {Shard, Replicate}
        is_ours = mesh is not None and own == mesh.device_mesh and (is_late or kinds == {Replicate})
        if not is_split and not is_ours:
            raise ValueError(
                f"{name} is a DTensor already, with {tensor.placements} on the ranks "
                f"{own.mesh.tolist()!s:.80}. Only Shard or Replicate along one tensor axis can be "
                "sharded further: pass the other axes as the mesh, as in mesh=mesh['dp']. Or "
                "shard the plain model, or list it in `ignore`."
            )
    elif tensor.layout != torch.strided or tensor.is_quantized:
        raise ValueError(
            f"{name} is sparse or quantized, and cannot be sharded. List its module in `ignore`."
        )
    elif (
        _private.is_wrapper_subclass(tensor)
        and isinstance(tensor, nn.Parameter)
        and not hasattr(tensor, "fsdp_pre_all_gather")
    ):
        raise ValueError(
            f"{name} is a {type(tensor).__name__}, which does not say how it is all-gathered. Give "
            "the class fsdp_pre_all_gather and fsdp_post_all_gather, or list it in `ignore`."
        )
