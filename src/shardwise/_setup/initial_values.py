"""Where each tensor's first values come from: rank 0's copy, an initialiser, a replay or a file."""

import contextlib
import json

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._comm.mesh import ParallelMesh
from shardwise._comm.votes import Vote
from shardwise._engine.runtime import Runtime
from shardwise._files import unread
from shardwise._setup import deferred_values, meta_checks, reading, same_model
from shardwise._setup.meta_init import materialise
from shardwise._setup.options import NOT_META, ShardOptions
from shardwise._spec.inventory import Entry, Inventory
from shardwise._spec.plan import ShardingPlan
from shardwise._weights.origins import leaves


def make_missing(
    runtime: Runtime,
    root: nn.Module,
    verdict: Vote,
    found: Inventory,
    plan: ShardingPlan,
    options: ShardOptions,
) -> dict[Entry, Tensor]:
    """This rank's shard of each tensor that has no values in memory. The model stays as it is."""
    values = {}
    if options.read is not None:
        values = options.read([each for each in found.entries if each.is_meta], plan, options.mesh)
    elif options.as_fsdp is None:
        values = _initialised(runtime, root, found, plan, options)
    values |= reading.unread_parts(runtime, verdict, found, plan, options.mesh)
    for entry, full in deferred_values.replayed(runtime, found, options):
        values[entry] = _own_part(entry, full, plan, options.mesh)
        del full  # Before the next one is made.
    return values


def _initialised(
    runtime: Runtime, root: nn.Module, found: Inventory, plan: ShardingPlan, options: ShardOptions
) -> dict[Entry, Tensor]:
    comm = runtime.comm
    if not any(entry.is_meta for entry in found.entries):
        if options.init is not None:
            raise ValueError(NOT_META)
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
        values = {entry: _own_part(entry, full, plan, options.mesh) for entry, full in fulls}
    return values


def from_rank_0(entry: Entry, plan: ShardingPlan, mesh: ParallelMesh) -> Tensor:
    """This rank's shard of the tensor as rank 0 has it. All ranks call this."""
    return _own_part(entry, _broadcast(entry, mesh), plan, mesh)


def _broadcast(entry: Entry, mesh: ParallelMesh) -> Tensor:
    tensor, comm = entry.tensor.detach(), mesh.comm
    if entry.is_meta and isinstance(tensor, DTensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    if entry.is_meta:
        return tensor.to("meta")
    if isinstance(tensor, DTensor) and not tensor.is_meta:
        is_ours = tensor.device_mesh == mesh.device_mesh
        tensor = _private.waited(tensor.full_tensor())
        if is_ours:
            return tensor
    if comm.rank == 0 or (_private.is_wrapper_subclass(tensor) and not isinstance(tensor, DTensor)):
        full = unread.materialize(tensor).to(comm.device).contiguous()
    else:
        full = torch.empty(tensor.shape, dtype=tensor.dtype, device=comm.device)
    for leaf in leaves(full):
        mesh.broadcast(leaf, f"rank 0's {entry.name}")
    return full


def _own_part(entry: Entry, full: Tensor, plan: ShardingPlan, mesh: ParallelMesh) -> Tensor:
    if entry.is_parameter:
        return plan.params[entry].copy_shard(full, mesh.shard_device)
    return full if full.is_meta else full.to(mesh.comm.device)
