"""Sharding a model: survey, plan, agree, and only then change it."""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, nn

from shardwise import _options, _private, _quantized
from shardwise._comm import transport
from shardwise._comm.mesh import ParallelMesh
from shardwise._deferred import recording
from shardwise._eager import meshes
from shardwise._engine.runtime import Runtime
from shardwise._hooks import loading, patches, wrapping
from shardwise._modules import late_parameters, module_state
from shardwise._modules.module_state import LateState, ModuleState
from shardwise._modules.parameter_table import ParameterTable
from shardwise._setup import (
    connecting,
    deferred_values,
    initial_values,
    meta_attributes,
    meta_checks,
    placing,
    reading,
    same_model,
)
from shardwise._setup.options import ShardOptions
from shardwise._setup.survey import plan_for, survey
from shardwise._spec.inventory import Entry, Inventory
from shardwise._spec.plan import ShardingPlan
from shardwise._transforms import blocks, compiling
from shardwise._transforms.precision import master_weights
from shardwise._weights.parallelism import Parallelism
from shardwise._weights.policies import ReshardPolicy, Transports
from shardwise._weights.unit import Unit, weight_of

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
        if options.is_late and runtime.passes.agreements.in_join:
            raise RuntimeError(
                f"This {type(roots[0]).__name__} has parameters that are not sharded yet, and that "
                "cannot be done inside shardwise.join(). Call it once on all ranks before, with "
                "gradients enabled."
            )
        kind = transport.choose(_options.transport_name(), comm.backend, comm.device)
        pack_below = _options.pack_below()
        if options.compile is not None:
            compiling.refuse_cuda_graphs(
                comm.device, torch.compile(lambda: None, **options.compile)
            )
        for root in roots:
            _quantized.pack(root, {*ignored, *late_parameters.ignored})
        found = survey(roots, options.choose_heads, ignored, options)
        plan = plan_for(found, options)
        initialises = options.as_fsdp is None and options.read is None
        meta_checks.mark_meta(found, initialises=initialises, has_init=options.init is not None)
        deferred_values.note_extras(found)
        carrier = f"the transport {kind.__name__}, packing below {pack_below} bytes"
        lines = same_model.describe(found, plan, options, carrier)
        same_model.propose(vote, lines, found, comm.rank)
        reading.propose(vote, found)
    same_model.conclude(runtime, vote, lines, found)
    transports = {
        mesh: connecting.connect(mesh, options.reshard_to, kind, pack_below)
        for mesh in options.meshes
    }
    values = initial_values.make_missing(runtime, roots[0], vote, found, plan, options)

    # All that can fail is done, and the model changes.
    _patch_process(options)
    plain = late_parameters.plain_parameters(roots)
    unnoticed = {id(each[-1]) for each in plain if late_parameters.is_unnoticed(*each)}
    del plain  # So that each full weight is freed once it is sharded.
    has_meta = any(entry.tensor.is_meta for entry in found.entries)
    deferred_values.make_plain(found, values)
    new = {each: name for each, name in found.modules.items() if module_state.find(each) is None}
    _attach_states(runtime, roots, options, found)
    _make_units(runtime, roots, found, plan, options, values, transports)
    _wrap_modules(roots, found)
    meta_checks.refuse_until_set(found)
    if has_meta:
        meta_attributes.guard_meta(new, awaits_to_empty=options.as_fsdp is not None)
    for parallelism in dict.fromkeys(each.parallelism for each in options.other_meshes.values()):
        parallelism.attach(new)
    blocks.choose(
        roots, new, options.recompute, options.compile, offloads_inputs=options.offloads_inputs
    )
    options.parallelism.attach(new)
    late_parameters.leave_plain(roots, but=unnoticed.difference(ignored))
    for mesh in options.meshes:
        meshes.register(mesh, runtime, options.precision.param_dtype, options.as_fsdp is not None)
    for root in roots:
        _private.mark_as_fully_sharded(root)
        if options.precision.has_master_weights:
            master_weights.attach_to_root(root)
    runtime.lone.holdings.note_write()


def _patch_process(options: ShardOptions) -> None:
    patches.for_sharding()
    if options.precision.param_dtype is not None:
        patches.for_mixed_precision()
    for mesh in options.meshes:
        if mesh.model_mesh is not None:
            patches.for_model_parallelism(mesh.model_mesh)


def _attach_states(
    runtime: Runtime, roots: Sequence[nn.Module], options: ShardOptions, found: Inventory
) -> None:
    # Copies of the model share `adopt`, so it must not refer to any module.
    lasting = dataclasses.replace(
        options, init=None, read=None, parallelism=Parallelism(), model_splits={}, other_meshes={}
    )
    adopt = functools.partial(_adopt, lasting)
    for module in found.modules:
        if module_state.find(module) is None:
            state = ModuleState(
                runtime,
                options.mesh,
                options.precision,
                options.parallelism,
                weakref.ref(roots[0]),
                LateState(adopt),
                is_head=module in found.heads,
                as_fsdp=module in roots and options.as_fsdp is not None,
            )
            module_state.attach(module, state)
            module.register_load_state_dict_pre_hook(loading.before_load)


def _make_units(
    runtime: Runtime,
    roots: Sequence[nn.Module],
    found: Inventory,
    plan: ShardingPlan,
    options: ShardOptions,
    values: dict[Entry, Tensor],
    transports: dict[ParallelMesh, Transports],
) -> None:
    """Replace the tensors one at a time, so that each full weight is freed before the next."""
    mesh, new = options.mesh, {}
    for entry in (each for entries in found.groups().values() for each in entries):
        value = (
            values.pop(entry) if entry in values else initial_values.from_rank_0(entry, plan, mesh)
        )
        if not entry.is_parameter:
            placing.place_buffer(
                entry, value.to(plan.buffer_dtypes.get(entry, value.dtype)), options
            )
            continue
        own, parallelism = options.mesh_of(entry.places[0])
        parallelism.note_weight(plan.params[entry], entry.tensor)
        spec = plan.params[entry]
        if weight := placing.place_weight(entry, spec, value, own, is_late=options.is_late):
            new[entry] = weight
    for name, head, entries in plan.units:
        if weights := [new[each] for each in entries if each in new]:
            own, parallelism = options.mesh_of(entries[0].places[0])
            settings = (
                options.precision,
                copy.copy(transports[own]),
                ReshardPolicy(options.reshard_to > 0),
            )
            unit = Unit(name, runtime.registry, own, *settings, parallelism)
            unit.as_fsdp = options.as_fsdp
            for weight in weights:
                unit.add(weight)
            for each in roots if head is roots[0] else [head]:
                state = module_state.of(each)
                state.owned = [*filter(_has_modules, state.owned), unit]


def _has_modules(unit: Unit) -> bool:
    """Not after all of them are gone, as when a small head in the root's care is replaced."""
    return any(any(True for _ in weight.places) for weight in unit.weights)


def _wrap_modules(roots: Sequence[nn.Module], found: Inventory) -> None:
    for shard, module, name in found.aliases:
        if (weight := weight_of(shard)) is not None:
            placing.register(weight, module, name)
    for module in found.modules:
        module_state.of(module).late.new_names.clear()
        table = _private.parameters_of(module)
        if isinstance(table, ParameterTable):
            table.weights = {k: w for k, w in table.weights.items() if table.get(k) is not None}
    for root in roots:
        module_state.index_units(root)
    for module in found.modules:
        if module_state.of(module).units:
            wrapping.attach(module)


def _adopt(options: ShardOptions, root: nn.Module) -> None:
    """Shard what a model has gained since it was sharded with these options."""
    state = module_state.of(root)
    options = dataclasses.replace(options, parallelism=state.parallelism, is_late=True)
    if options.with_other_meshes is not None:
        options = options.with_other_meshes(options, root)
    found = survey([root], options.choose_heads, (), options)
    if found.entries:
        state.parallelism.check_new_modules(found.modules)
        # Shards that are made in inference mode could never train.
        with torch.inference_mode(False), torch.no_grad():
            install(state.runtime, lambda: ([root], options, ()))
    else:  # Nothing to agree on, so one rank may do this alone.
        _attach_states(state.runtime, [root], options, found)
        _wrap_modules([root], found)
