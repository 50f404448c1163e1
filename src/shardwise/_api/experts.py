"""`expert_parallel=`: putting a model's experts on a mesh of their own."""

import dataclasses
import functools
import weakref
from typing import Any

from torch import nn

from shardwise import _options
from shardwise._comm.mesh import ParallelMesh
from shardwise._parallel.expert.axis import ExpertAxis
from shardwise._parallel.expert.parallelism import (
    ExpertParallelism,
    experts_in,
    parallelism_of,
    places_of,
)
from shardwise._setup.expert_mesh import expert_mesh
from shardwise._setup.options import OtherMesh, ShardOptions
from shardwise._spec.dims import EXPERT


def check(model: nn.Module, size: Any, ranks: int) -> bool:
    """Whether experts are to be divided, among some of the `ranks` that shard."""
    if _options.read_expert_parallel(size, ranks) == 1:
        return False
    layers = list(experts_in(model))
    if not layers:
        raise ValueError(
            f"expert_parallel={size} needs experts, and this {type(model).__name__} has none "
            "behind transformers' interface. Mark your own with shardwise.mark_experts, or use 1."
        )
    own = [id(each) for layer in layers for each in layer.parameters()]
    if len(set(own)) < len(own) or any(map(parallelism_of, layers)):
        raise ValueError(
            "expert_parallel cannot divide experts that are sharded already, or that several "
            "layers share. Pass it when you first shard them, or use 1."
        )
    for layer in layers:
        places_of(layer)
    return True


def with_experts(options: ShardOptions, model: nn.Module, size: int) -> ShardOptions:
    """All ranks call this, since it connects them."""
    mesh = expert_mesh(options.mesh, size)
    place = functools.partial(_place, mesh, ExpertAxis(mesh.axes[EXPERT]))
    return place(dataclasses.replace(options, with_other_meshes=place), model)


def _place(
    mesh: ParallelMesh, axis: ExpertAxis, options: ShardOptions, model: nn.Module
) -> ShardOptions:
    meshes: dict[tuple[nn.Module, str], OtherMesh] = {}
    splits = dict(options.model_splits)
    parents = {child: each for each in model.modules() for child in each.children()}
    for layer in experts_in(model):
        has_shared = any("shared" in name for name, _ in parents[layer].named_children())
        parallelism = parallelism_of(layer) or ExpertParallelism(
            mesh, axis, layer, overlaps=has_shared
        )
        if parallelism.exchanges:
            parallelism.outermost, places = weakref.ref(layer), places_of(layer)
            meshes |= dict.fromkeys(places, OtherMesh(mesh, parallelism))
            splits |= places
    return dataclasses.replace(options, other_meshes=meshes, model_splits=splits)
