"""Listing the tensors that a call has to shard, without changing the model."""

import types
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardwise import _private
from shardwise._comm.mesh import Cut, ParallelMesh
from shardwise._comm.offload import Offloader
from shardwise._modules import module_state
from shardwise._modules.parameter_table import at_rest
from shardwise._options import Precision, is_exempt
from shardwise._parallel.tensor.group import TensorGroup
from shardwise._spec.layout import Split, split_part
from shardwise._spec.units import Chooser
from shardwise._weights.unit import ShardedWeight, weight_of

NOT_META = (
    "init= is for a model on the meta device, and this one has real or deferred weights. Build "
    "it under `with torch.device('meta'):`, or call model.apply(init) before sharding."
)


@dataclass(frozen=True)
class ShardOptions:
    """The options of one call, once checked."""

    mesh: ParallelMesh
    precision: Precision
    reshard_to: int
    choose: Chooser
    dim_of: Callable[[Tensor], int | None] = lambda _: None
    init: Callable[[nn.Module], object] | None = None
    read: "Callable[[list[Entry], ShardOptions], dict[Entry, Tensor]] | None" = None
    """In place of initialising meta tensors: reads this rank's part of each."""
    as_fsdp: Any = None
    """The policy that `fully_shard` got. That leaves meta tensors, and casts each unit's output."""
    host: Offloader | None = None
    """If the shards are offloaded."""
    group: TensorGroup | None = None
    """If the mesh has a tensor axis."""
    cuts: Mapping[tuple[nn.Module, str], Cut] = field(default_factory=dict)
    """What a tensor plan says of each module's parameters."""
    recompute: float = 0.0
    compile: dict[str, Any] | None = None

    @property
    def home(self) -> torch.device:
        """Where shards belong."""
        return self.mesh.comm.device if self.host is None else torch.device("cpu")


@dataclass(eq=False)
class Entry:
    """A parameter or a buffer, however many names it has."""

    name: str
    tensor: Tensor
    heads: list[nn.Module]
    """Those around all of its uses, outermost first."""
    places: list[tuple[nn.Module, str]] = field(default_factory=list)
    split: Split | None = None
    """`None` for a buffer."""
    cut: Cut | None = None
    is_exempt: bool = False
    """From the precision's `param_dtype`."""
    is_meta: bool = False
    is_deferred: bool = False
    """Both as the first rank has it."""
    doubt: str | None = None
    """Why its initial values may not be those that the constructor meant."""
    has_grad: bool = False
    """On any rank."""


@dataclass
class Inventory:
    entries: list[Entry] = field(default_factory=list)
    modules: dict[nn.Module, str] = field(default_factory=dict)
    heads: set[nn.Module] = field(default_factory=set)
    aliases: list[tuple[ShardedWeight, nn.Module, str]] = field(default_factory=list)
    """New names for weights that are sharded already."""
    extras: list[Entry] = field(default_factory=list)
    """Deferred tensors that only need their values: plain attributes, and ignored ones."""

    def groups(self) -> dict[nn.Module, list[Entry]]:
        """The entries of each head, in the model's order."""
        groups: dict[nn.Module, list[Entry]] = {module: [] for module in self.modules}
        for entry in self.entries:
            groups[entry.heads[-1]].append(entry)
        return {head: entries for head, entries in groups.items() if entries}


def take(roots: Sequence[nn.Module], options: ShardOptions, ignored: Collection[int]) -> Inventory:
    """`ignored` has the ids of modules and parameters. Several roots make one unit."""
    found = Inventory()
    chosen = {head for root in roots for head in options.choose(root)}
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
            if value is None or skip or id(value) in ignored or (state and name not in state.fresh):
                continue
            value = at_rest(value)
            if (weight := weight_of(value)) is not None:
                found.aliases.append((weight, module, name))
            else:
                _check(
                    value,
                    prefix + name,
                    options,
                    is_new=state is not None or module_state.find(roots[0]) is not None,
                )
                entry = note(value, module, name, prefix, heads)
                _lay_out(entry, _cut_at(module, name, value, options), prefix + name, options)
        for name, value in _private.buffers_of(module).items():
            if value is not None and not skip and state is None:
                _check(value, prefix + name, options, is_new=False)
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


def of_one_process(
    model: nn.Module, precision: Precision, choose: Chooser, ignored: Collection[int]
) -> Inventory:
    """For those who need the units and the ties, and have no ranks."""
    axis = types.SimpleNamespace(ranks=1, rank=0)
    mesh: Any = types.SimpleNamespace(tensor=axis, shard=axis, device_mesh=None, tensor_mesh=None)
    return take([model], ShardOptions(mesh, precision, 0, choose), ignored)


def _cut_at(module: nn.Module, name: str, value: Tensor, options: ShardOptions) -> Cut | None:
    if isinstance(value, DTensor) and value.device_mesh == options.mesh.tensor_mesh:
        return Cut.of(value)
    earlier = module_state.weights_of(module).get(name)
    return options.cuts.get((module, name)) if earlier is None else earlier.cut


def _lay_out(entry: Entry, cut: Cut | None, name: str, options: ShardOptions) -> None:
    if entry.split is not None:
        if cut != entry.cut:
            raise ValueError(
                f"{name} is tied to {entry.name}, and tensor parallelism splits them differently. "
                "Give an embedding RowwiseParallel where its head has ColwiseParallel."
            )
        return
    mesh, tensor = options.mesh, entry.tensor
    along = Split(tuple(tensor.shape), mesh.tensor.ranks, cut.dim if cut else None)
    entry.cut, entry.is_exempt = cut, is_exempt(tensor, name, options.precision)
    entry.split = split_part(along, mesh.tensor.rank, mesh.shard.ranks, options.dim_of(tensor))


def _check(tensor: Tensor, name: str, options: ShardOptions, *, is_new: bool) -> None:
    if nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name} is lazy and has no shape yet. Run one forward before sharding.")
    if isinstance(tensor, DTensor):
        mesh, kinds = tensor.device_mesh, set(map(type, tensor.placements))
        is_split = mesh == options.mesh.tensor_mesh and kinds <= {Shard, Replicate}
        if not is_split and (
            mesh != options.mesh.device_mesh or not (is_new or kinds == {Replicate})
        ):
            raise ValueError(
                f"{name} is a DTensor already, with {tensor.placements} on the ranks "
                f"{mesh.mesh.tolist()!s:.80}. Only Shard or Replicate along one tensor axis can be "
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
            f"{name} is a {type(tensor).__name__}, which does not say how it is gathered. Give the "
            "class fsdp_pre_all_gather and fsdp_post_all_gather, or list it in `ignore`."
        )
