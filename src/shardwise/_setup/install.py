"""Sharding a model: all that can fail comes first, and only then is the model changed."""

import contextlib
import copy
import dataclasses
import functools
import json
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _options, _private
from shardwise._comm import transport
from shardwise._comm.mesh import from_local
from shardwise._deferred import recording
from shardwise._eager import meshes
from shardwise._engine.lazy import ReplacedParameter
from shardwise._engine.runtime import Runtime
from shardwise._files import unread
from shardwise._hooks import loading, patches, wrapping
from shardwise._modules import late_parameters, module_state, parameter_table
from shardwise._modules.module_state import ModuleState
from shardwise._parallel.tensor import group
from shardwise._setup import (
    connecting,
    deferred_values,
    inventory,
    meta_attributes,
    meta_checks,
    reading,
    same_model,
)
from shardwise._setup.inventory import Entry, Inventory, ShardOptions
from shardwise._setup.meta_init import materialise
from shardwise._spec import pieces
from shardwise._transforms import blocks, compiling
from shardwise._weights import unreduced
from shardwise._weights.origins import leaves
from shardwise._weights.shard_tensor import tags_of
from shardwise._weights.unit import ParameterTable, ShardedWeight, Unit

Request = tuple[Sequence[nn.Module], ShardOptions, Collection[int]]
"""The modules to shard as one, how, and the ids of what to ignore."""


def refuse_sharded(module: nn.Module) -> None:
    state = module_state.find(module)
    if state is None:
        return
    name, root = type(module).__name__, module_state.root_of(module)
    if root is module or state.as_fsdp:
        raise RuntimeError(f"This {name} is sharded already. Shard each module only once.")
    raise RuntimeError(
        f"This {name} is part of a {type(root).__name__} that is sharded already. "
        "Shard inner modules first, and the outer one last."
    )


def install(runtime: Runtime, read_request: Callable[[], Request]) -> None:
    """`read_request` checks the options, so that a bad one on any rank stops all."""
    comm = runtime.comm
    if recording.is_recording():
        raise RuntimeError(
            "A model cannot be sharded inside shardwise.deferred_init(). Build it inside the "
            "`with` block, and shard it after."
        )
    with same_model.together(runtime) as vote:
        roots, options, ignored = read_request()
        wire = transport.choose(_options.transport_name(), comm.backend, comm.device)
        pack_below = _options.pack_below()
        if options.compile is not None:
            compiling.refuse_cuda_graphs(
                comm.device, torch.compile(lambda: None, **options.compile)
            )
        found = inventory.take(roots, options, ignored)
        initialises = options.as_fsdp is None and options.read is None
        meta_checks.mark_meta(found, initialises=initialises, has_init=options.init is not None)
        deferred_values.note_extras(found)
        lines = same_model.describe(
            found, options, f"the transport {wire.__name__}, packing below {pack_below} bytes"
        )
        same_model.propose(vote, lines, found, comm.rank)
        reading.propose(vote, found)
    same_model.conclude(runtime, vote, lines, found)
    settings = connecting.connect(options, wire, pack_below)
    values = _initial_values(runtime, roots[0], options, found)
    values |= reading.unread_parts(runtime, vote, found, options)
    for entry, full in deferred_values.replayed(runtime, found, options):
        values[entry] = _own_part(entry, full, options)
        del full  # Before the next one is made.

    has_meta = any(entry.tensor.is_meta for entry in found.entries)
    deferred_values.make_plain(found, values)
    new = {each for each in found.modules if module_state.find(each) is None}
    _mark_modules(runtime, roots, options, found)
    for head, entries in found.groups().items():
        weights = []
        for entry in entries:
            value = values.pop(entry, None)
            if value is None:
                value = _own_part(entry, _first_ranks_value(entry, options), options)
            if entry.split is None:
                _place_buffer(entry, value, options)
            else:
                weights.append(_place_weight(entry, value, options))
        if weights := [weight for weight in weights if not hasattr(weight, "unit")]:
            unit = Unit(unit_name(head, found), weights, copy.copy(settings), runtime)
            for each in roots if head is roots[0] else [head]:
                module_state.of(each).owned = [*module_state.of(each).owned, unit]
    _finish(roots, found)
    meta_checks.refuse_until_set(found)
    if has_meta:
        unseen = {module: name for module, name in found.modules.items() if module in new}
        meta_attributes.guard_meta(unseen, awaits_to_empty=options.as_fsdp is not None)
    blocks.choose(roots, new, options.recompute, options.compile)
    if options.group is not None:
        _private.keep_seeds_apart(options.mesh.tensor_mesh)
        group.attach([each for each in found.modules if each in new], options.group)
    late_parameters.ignored.update(
        {id(p): p for root in roots for p in root.parameters() if not isinstance(p, DTensor)}
    )
    meshes.register(options.mesh, runtime, options.precision.param_dtype)
    patches.install()


def unit_name(head: nn.Module, found: Inventory) -> str:
    name = found.modules[head]
    return f"unit {name}" if name else f"the root unit ({type(head).__name__})"


def _initial_values(
    runtime: Runtime, root: nn.Module, options: ShardOptions, found: Inventory
) -> dict[Entry, Tensor]:
    """This rank's part of each meta tensor."""
    comm = runtime.comm
    if options.as_fsdp is not None:
        return {}
    if options.read is not None:
        return options.read([entry for entry in found.entries if entry.is_meta], options)
    if not any(entry.is_meta for entry in found.entries):
        if options.init is not None:
            raise ValueError(inventory.NOT_META)
        return {}
    with same_model.together(runtime) as vote:
        vote.lowest["seed"] = (comm.rank, int(torch.randint(2**62, (), device="cpu")))
        own = meta_checks.find(root, found) if options.init is None else {}
        vote.lowest["doubts"] = (comm.rank, json.dumps(own))
    seed, reasons = vote.lowest["seed"][1], json.loads(vote.lowest["doubts"][1])
    for entry in found.entries:
        entry.doubt = reasons.get(entry.name)
    with (
        same_model.together(runtime),
        contextlib.closing(materialise(root, found, options.init, seed, comm.device)) as fulls,  # type: ignore[type-var]
    ):
        values = {entry: _own_part(entry, full, options) for entry, full in fulls}
    return values


def _first_ranks_value(entry: Entry, options: ShardOptions) -> Tensor:
    tensor, comm = entry.tensor.detach(), options.mesh.comm
    if entry.is_meta and isinstance(tensor, DTensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    if entry.is_meta:
        return tensor.to("meta")
    if isinstance(tensor, DTensor) and not tensor.is_meta:
        is_ours = tensor.device_mesh == options.mesh.device_mesh
        tensor = _private.waited(tensor.full_tensor())
        if is_ours:
            return tensor
    if comm.rank == 0 or (_private.is_wrapper_subclass(tensor) and not isinstance(tensor, DTensor)):
        full = unread.settled(tensor).to(comm.device).contiguous()
    else:
        full = torch.empty(tensor.shape, dtype=tensor.dtype, device=comm.device)
    for leaf in leaves(full):
        options.mesh.broadcast(leaf, f"the first rank's {entry.name}")
    return full


def _own_part(entry: Entry, whole: Tensor, options: ShardOptions) -> Tensor:
    mesh = options.mesh
    if entry.split is None:
        return whole if whole.is_meta else whole.to(mesh.comm.device)
    return pieces.cut(mesh.part_of(whole, entry.cut), entry.split, mesh.shard.rank, options.home)


def keeps_dtype(entry: Entry) -> bool:
    """Kernels want a norm's weights in the dtype of its running statistics.

    An embedding with `max_norm` edits its weight in each forward, so it needs the exact values.
    """
    return entry.is_exempt or any(
        (isinstance(module, _private.RunningStatsNorm) and module.running_mean is not None)
        or (isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None)
        for module, _ in entry.places
    )


def _place_buffer(entry: Entry, value: Tensor, options: ShardOptions) -> None:
    old, dtype = entry.tensor, options.precision.buffer_dtype
    is_spread = isinstance(old, DTensor) and old.device_mesh == options.mesh.tensor_mesh
    is_spread |= old.dim() > 0 and any(place in options.cuts for place in entry.places)
    if dtype is not None and value.is_floating_point() and not keeps_dtype(entry):
        value = value.to(dtype)
    if is_spread:
        value = DTensor.from_local(value, options.mesh.tensor_mesh, run_check=False)
        value = value.redistribute(placements=getattr(old, "placements", value.placements))
    elif (old.device, old.dtype) == (value.device, value.dtype):
        old.data = value  # Whoever else holds the buffer keeps it.
        return
    for module, name in entry.places:
        _private.buffers_of(module)[name] = value


def _replaced_weight(entry: Entry) -> ShardedWeight | None:
    """The weight whose only place a new parameter of the same shape has taken."""
    module, name = entry.places[0]
    weight = module_state.weights_of(module).get(name)
    if weight is None or (weight.shape, weight.split) != (entry.tensor.shape, entry.split):
        return None
    return None if any(True for _ in weight.own_slots()) else weight


def _place_weight(entry: Entry, local: Tensor, options: ShardOptions) -> ShardedWeight:
    assert entry.split is not None
    old, shape = entry.tensor, entry.tensor.shape
    mesh = options.mesh
    unread.discard(old)
    local = local if options.host is None else options.host.holding(local)
    values = from_local(local, mesh.device_mesh, mesh.placements(entry.split, entry.cut), shape)
    shard = _private.as_parameter(values, old.requires_grad)
    if not _private.is_wrapper_subclass(old):
        vars(shard).update(tags_of(old))
    if getattr(old, "grad_dtype", old.dtype) not in (old.dtype, None):
        shard.grad_dtype = old.grad_dtype
    _private.move_hooks(old, shard)
    weight = _replaced_weight(entry)
    if weight is None:
        layout = (mesh, entry.split, entry.cut)
        weight = ShardedWeight(entry.name, shard, *layout, keeps_dtype=keeps_dtype(entry))
    else:
        weight.rebind(shard)
        weight.unit.runtime.invalidate(weight.unit)
    if hasattr(local, "fsdp_pre_all_gather"):
        weight.extension = (entry.places[0][0], options.as_fsdp or options.precision)
    if entry.has_grad:
        mean = torch.zeros(shape, dtype=shard.dtype) if old.grad is None else old.grad
        if isinstance(mean, DTensor) and mean.device_mesh != mesh.device_mesh:
            mean = mean.full_tensor()
        if not isinstance(mean, DTensor):
            part = mesh.part_of(mean, entry.cut)
            mean = unreduced.wrap(weight, part.to(local.device).contiguous())
        shard.grad = mean.redistribute(placements=shard.placements)
    for module, name in entry.places:
        parameter_table.place(weight, module, name)
    ReplacedParameter.retire(old, weight)
    return weight


def _mark_modules(
    runtime: Runtime, roots: Sequence[nn.Module], options: ShardOptions, found: Inventory
) -> None:
    once: dict[str, Any] = {"init": None, "read": None, "group": None, "cuts": {}}
    adopt = functools.partial(_adopt, dataclasses.replace(options, **once))
    for module in found.modules:
        if module_state.find(module) is None:
            state = ModuleState(runtime, options.precision, adopt, weakref.ref(roots[0]))
            state.group = options.group
            state.is_head = module in found.heads
            state.as_fsdp = module in roots and options.as_fsdp is not None
            module_state.attach(module, state)
            module.register_load_state_dict_pre_hook(loading.before_load)


def _finish(roots: Sequence[nn.Module], found: Inventory) -> None:
    for weight, module, name in found.aliases:
        parameter_table.place(weight, module, name)
    for module in found.modules:
        module_state.of(module).fresh.clear()
        table = _private.parameters_of(module)
        if isinstance(table, ParameterTable):
            table.weights = {k: w for k, w in table.weights.items() if table.stored(k) is not None}
    for root in roots:
        module_state.survey(root)
    for module in found.modules:
        if module_state.of(module).units:
            wrapping.attach(module)


def _adopt(options: ShardOptions, root: nn.Module) -> None:
    found = inventory.take([root], options, ())
    if found.entries:
        group.refuse_wrappers(found.modules)
        install(module_state.of(root).runtime, lambda: ([root], options, ()))
    else:  # Nothing to agree on, so one rank may do this alone.
        _mark_modules(module_state.of(root).runtime, [root], options, found)
        _finish([root], found)
