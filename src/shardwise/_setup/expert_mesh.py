"""The second mesh that experts lie on. It divides the shard axis of the model's own."""

import dataclasses

from torch.distributed.device_mesh import DeviceMesh

from shardwise import _private
from shardwise._comm.communicator import Axis
from shardwise._comm.mesh import ParallelMesh
from shardwise._setup import world
from shardwise._spec.dims import EXPERT, SHARD


def expert_mesh(mesh: ParallelMesh, size: int) -> ParallelMesh:
    """`size` neighbouring ranks divide the experts, and the ranks that are left shard each part."""
    shard, comm, own = mesh.axes[SHARD], mesh.comm, mesh.device_mesh
    first = shard.rank // size * size
    axes = {name: axis for name, axis in mesh.axes.items() if name != SHARD}
    axes[EXPERT] = comm.axis(shard.members[first : first + size], shard.like)
    axes[SHARD] = comm.axis(shard.members[shard.rank % size :: size], shard.like)

    def group_of(axis: Axis) -> object:
        # Offloaded shards are CPU tensors, which a group with only NCCL refuses.
        return axis.group() if own.device_type == comm.device.type else axis.host_group

    with _private.hidden():
        ranks = own.mesh.unflatten(-1, (-1, size)).transpose(-1, -2).contiguous()
    groups = [*own.get_all_groups()[:-1], group_of(axes[EXPERT]), group_of(axes[SHARD])]
    dims = mesh.dims.with_experts(size)
    names = tuple(axis.name for axis in dims.axes)
    device_mesh = world.shared_mesh(
        ("experts", own, size),
        lambda: DeviceMesh.from_group(groups, own.device_type, ranks, mesh_dim_names=names),  # type: ignore[arg-type]
    )
    line = DeviceMesh.from_group(axes[EXPERT].group(), comm.device.type, mesh_dim_names=(EXPERT,))
    return dataclasses.replace(mesh, dims=dims, axes=axes, device_mesh=device_mesh, model_mesh=line)
