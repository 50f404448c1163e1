"""A mesh with its process groups."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardwise._comm.communicator import Axis, Communicator
from shardwise._comm.offload import Offloader
from shardwise._files.stored import row_major
from shardwise._spec.dims import ParallelDims


@dataclass(frozen=True, eq=False)
class ParallelMesh:
    """The live counterpart of `ParallelDims`: how this rank reaches the others along each axis."""

    dims: ParallelDims
    comm: Communicator
    axes: dict[str, Axis]
    """By name, in the order of `dims`. "replicate" is here even if it has only one rank."""
    device_mesh: DeviceMesh
    """The mesh that the shards are DTensors on."""
    model_mesh: DeviceMesh | None = None
    """The model-parallel axes alone, if there are any. Split activations are DTensors on it."""
    offloader: Offloader | None = None
    """Set if the shards are kept in host memory."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "ParallelMesh":
        return self

    @property
    def shard_device(self) -> torch.device:
        return self.comm.device if self.offloader is None else torch.device("cpu")

    @property
    def model_axes(self) -> list[Axis]:
        return [self.axes[name] for name in self.dims.model_axes]

    def for_storage(self, shard: Tensor) -> Tensor:
        """A new shard, moved to pinned host memory if shards are offloaded."""
        return shard if self.offloader is None else self.offloader.holding(shard)

    def broadcast(self, tensor: Tensor, what: str) -> None:
        """Overwrite a contiguous tensor with rank 0's.

        This and `stacked` go axis by axis: a group of all ranks would be one more communicator.
        """
        axes = list(self.axes.values())
        for index, axis in enumerate(axes):
            if not any(later.rank for later in axes[index + 1 :]):
                axis.broadcast(tensor, what)

    def stacked(self, own: Tensor, what: str) -> Tensor:
        """Every rank's tensor, along a new first dim, beginning with rank 0's."""
        rows = own.to(self.comm.device)
        for axis in reversed(self.axes.values()):
            if axis.communicates:
                rows = axis.stacked(rows, what)
        return rows.reshape(-1, *own.shape).to(own.device)


def from_local(local: Tensor, device_mesh: Any, placements: Any, shape: Any) -> DTensor:
    """`DTensor.from_local` for parts that may be uneven."""
    shape, stride = torch.Size(shape), row_major(shape)
    return DTensor.from_local(
        local, device_mesh, placements, run_check=False, shape=shape, stride=stride
    )


def is_copy(tensor: Any) -> bool:
    """Whether an earlier rank of a DTensor's mesh holds the same as this one."""
    place = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=True)
    return any(placement.is_replicate() and index for placement, index in place)


def is_replicated(tensor: Any) -> bool:
    return all(placement.is_replicate() for placement in tensor.placements)


def is_partial(tensor: Any) -> bool:
    return any(placement.is_partial() for placement in tensor.placements)
