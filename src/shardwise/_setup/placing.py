"""Putting a shard, or a buffer's new value, in the place of a model's own tensor."""

import dataclasses

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._comm.mesh import ParallelMesh, from_local
from shardwise._engine.runtime import runtime_of
from shardwise._files import unread
from shardwise._hooks import earlier_uses
from shardwise._modules import module_state, parameter_table
from shardwise._setup.options import ShardOptions
from shardwise._spec.inventory import Entry
from shardwise._spec.param_spec import ParamSpec
from shardwise._transforms.precision import master_weights
from shardwise._weights import replaced, unreduced
from shardwise._weights.shard_tensor import tags_of
from shardwise._weights.unit import ShardedWeight


def place_buffer(entry: Entry, value: Tensor, options: ShardOptions) -> None:
    old, model_mesh = entry.tensor, options.mesh.model_mesh
    is_on_model_mesh = isinstance(old, DTensor) and old.device_mesh == model_mesh
    if is_on_model_mesh or (
        old.dim() and any(each in options.model_splits for each in entry.places)
    ):
        value = DTensor.from_local(value, model_mesh, run_check=False)
        value = value.redistribute(placements=getattr(old, "placements", value.placements))
    elif (old.device, old.dtype) == (value.device, value.dtype):
        old.data = value  # Whoever else holds the buffer keeps it.
        return
    for module, name in entry.places:
        _private.buffers_of(module)[name] = value


def place_weight(
    entry: Entry, spec: ParamSpec, local: Tensor, mesh: ParallelMesh, *, is_late: bool
) -> ShardedWeight | None:
    """Returns the weight if it is new, and so has yet to join a unit."""
    old = entry.tensor
    is_in_graph = _private.may_be_in_a_graph(old)
    unread.discard(old)
    shard = _shard_like(
        old, from_local(mesh.for_storage(local), mesh.device_mesh, spec.placements(), spec.shape)
    )
    earlier = _vacant_weight(entry, spec)
    weight = earlier or ShardedWeight(spec, shard, mesh)
    if earlier is not None:
        if type(spec.codec) is not type(earlier.spec.codec):
            earlier.spec = dataclasses.replace(earlier.spec, codec=spec.codec)
        earlier.rebind(shard)
        runtime_of(earlier).invalidate(earlier.unit)
    if entry.has_grad:
        shard.grad = _mean_gradient(weight, old.grad)
    for module, name in entry.places:
        register(weight, module, name)
    if not _private.is_wrapper_subclass(old):  # Whoever still refers to it keeps no memory alive.
        old.grad = None
        if is_in_graph:
            earlier_uses.forward_gradient(old, weight, differs=entry.differs_in_graph)
        if not (is_in_graph and is_late):
            old.data = old.data.new_empty(0)
    replaced.redirect(old, weight)
    return None if earlier else weight


def register(weight: ShardedWeight, module: nn.Module, name: str) -> None:
    state = module_state.of(module)
    if state.precision.has_master_weights and not parameter_table.weights_of(module):
        master_weights.attach(module)
    parameter_table.register(weight, module, name, state.late.new_names)


def _shard_like(old: Tensor, values: DTensor) -> DTensor:
    """A parameter with the old one's attributes and hooks."""
    shard = _private.as_parameter(values, old.requires_grad)
    if not _private.is_wrapper_subclass(old):
        vars(shard).update(tags_of(old))
    if getattr(old, "grad_dtype", old.dtype) not in (old.dtype, None):
        shard.grad_dtype = old.grad_dtype
    _private.move_hooks(old, shard)
    return shard


def _vacant_weight(entry: Entry, spec: ParamSpec) -> ShardedWeight | None:
    """The weight whose only place a new parameter of the same shape has taken."""
    module, name = entry.places[0]
    weight = parameter_table.weights_of(module).get(name)
    if weight is None or (weight.shape, weight.split) != (spec.shape, spec.split):
        return None
    return None if weight.places.holding(weight.shard) else weight


def _mean_gradient(weight: ShardedWeight, grad: Tensor | None) -> DTensor:
    """Of the gradients that the ranks had before sharding."""
    shard = weight.shard
    grad = torch.zeros(weight.shape, dtype=shard.dtype) if grad is None else grad
    if isinstance(grad, DTensor) and grad.device_mesh != shard.device_mesh:
        grad = grad.full_tensor()
    if not isinstance(grad, DTensor):
        own = weight.spec.unsharded_part(grad).to(weight.local.device).contiguous()
        grad = unreduced.wrap(weight, own)
    return grad.redistribute(placements=shard.placements)
