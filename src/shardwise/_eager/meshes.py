"""The meshes that shardwise shards over, which lead from a sharded tensor to its ranks."""

from dataclasses import dataclass, field

import torch
from torch.distributed.device_mesh import DeviceMesh

from shardwise._comm.mesh import ParallelMesh
from shardwise._engine.runtime import Runtime
from shardwise._weights.shard_tensor import ShardTensor


@dataclass
class Use:
    runtime: Runtime
    mesh: ParallelMesh
    dtypes: set[torch.dtype] = field(default_factory=set)
    """Those that models on the mesh compute in, under mixed precision."""
    as_fsdp: bool = False
    """Whether the last model on the mesh was from `fully_shard`."""


_uses: dict[DeviceMesh, Use] = {}


def register(
    mesh: ParallelMesh, runtime: Runtime, dtype: torch.dtype | None, as_fsdp: bool
) -> None:
    use = _uses.setdefault(mesh.device_mesh, Use(runtime, mesh))
    use.runtime, use.mesh, use.as_fsdp = runtime, mesh, as_fsdp
    if dtype is not None:
        use.dtypes.add(dtype)


def clear() -> None:
    """The process groups of all meshes so far have been destroyed."""
    _uses.clear()


def runtimes() -> list[Runtime]:
    return [use.runtime for use in _uses.values()]


def use_of(tensor: object) -> Use | None:
    return _uses.get(tensor.device_mesh) if isinstance(tensor, ShardTensor) else None


def is_offloaded(tensor: object) -> bool:
    """Whether it is a shard, or a shard's gradient, that the host keeps for a device."""
    use = use_of(tensor)
    return use is not None and use.mesh.device_mesh.device_type != use.mesh.comm.device.type
