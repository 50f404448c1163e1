"""A mesh as the engine uses it: the ranks along each axis, and how a weight lies on them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shardwise._comm.communicator import Axis, Communicator
from shardwise._files.stored import row_major
from shardwise._spec.layout import Split


class Cut(NamedTuple):
    """How tensor parallelism holds a weight. The model computes with a DTensor of this kind."""

    dim: int | None
    """`None` if each rank of the tensor axis has all of it."""
    is_summed: bool = False
    """The model gets a plain tensor, which each rank applies to its own heads."""

    @classmethod
    def of(cls, value: DTensor) -> "Cut":
        """For a DTensor on the tensor axis."""
        dim = getattr(value.placements[0], "dim", None)
        return cls(dim if dim is None else dim % value.dim())


def _placement(dim: int | None) -> Placement:
    return Replicate() if dim is None else Shard(dim)


@dataclass(eq=False)
class ParallelMesh:
    """A weight is cut along the tensor axis first, and that *part* is split into shards.

    The shards' mesh has its axes in that order, so that plain `Shard` placements describe them at
    any size. The other order would need torch's strided placement, which is right only for some.
    """

    comm: Communicator
    replicate: Axis
    shard: Axis
    tensor: Axis
    device_mesh: DeviceMesh
    """That of the shards. Its axes: replicate if there are several, tensor if any, and shard."""
    tensor_mesh: DeviceMesh | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "ParallelMesh":
        return self

    @property
    def data_ranks(self) -> int:
        return self.replicate.ranks * self.shard.ranks

    @property
    def _axes(self) -> tuple[Axis, ...]:
        return self.replicate, self.tensor, self.shard

    def broadcast(self, tensor: Tensor, what: str) -> None:
        """Overwrite a contiguous tensor with the first rank's.

        Like `stacked`, it goes axis by axis: a group of all ranks would be one more communicator.
        """
        for index, axis in enumerate(self._axes):
            if not any(later.rank for later in self._axes[index + 1 :]):
                axis.broadcast(tensor, what)

    def stacked(self, own: Tensor, what: str) -> Tensor:
        """Every rank's tensor, along a new first dim, beginning with the first rank's."""
        rows = own.to(self.comm.device)
        for axis in (each for each in self._axes[::-1] if each.communicates):
            rows = axis.stacked(rows, what)
        return rows.reshape(-1, *own.shape).to(own.device)

    def _along(self, replicate: Placement, cut: Cut | None, shard: Placement) -> tuple[Any, ...]:
        tensor = [] if self.tensor_mesh is None else [_placement(cut.dim if cut else None)]
        return (*[replicate] * (self.replicate.ranks > 1), *tensor, shard)

    def placements(self, split: Split, cut: Cut | None) -> tuple[Placement, ...]:
        return self._along(Replicate(), cut, _placement(split.dim))

    def unreduced_placements(self, cut: Cut | None) -> tuple[Placement, ...]:
        return self._along(Partial("avg"), cut, Partial("avg"))

    def unshared_placements(self, split: Split, cut: Cut | None) -> tuple[Placement, ...]:
        return self._along(Partial("avg"), cut, _placement(split.dim))

    def part_of(self, whole: Tensor, cut: Cut | None) -> Tensor:
        """This rank's view of a whole weight, along the tensor axis."""
        if cut is None or cut.dim is None:
            return whole
        along = Split(tuple(whole.shape), self.tensor.ranks, cut.dim)
        return whole.narrow(cut.dim, *along.span(self.tensor.rank))

    def spread(self, part: Tensor, cut: Cut, shape: torch.Size) -> DTensor:
        """The parts of the tensor axis's ranks as one DTensor, differentiably."""
        return from_local(part, self.tensor_mesh, (_placement(cut.dim),), shape)

    def for_model(self, tensor: Tensor, cut: Cut, shape: torch.Size, *, is_whole: bool) -> Tensor:
        """What a module that is split along the tensor axis computes with."""
        spread = self.spread(tensor, Cut(None) if is_whole else cut, shape)
        if cut.is_summed:
            return spread.to_local(grad_placements=[Partial()])
        return spread.redistribute(placements=[_placement(cut.dim)]) if is_whole else spread


def from_local(local: Tensor, device_mesh: Any, placements: Any, shape: Any) -> DTensor:
    """`DTensor.from_local` for parts that may be uneven."""
    return DTensor.from_local(
        local,
        device_mesh,
        placements,
        run_check=False,
        shape=torch.Size(shape),
        stride=row_major(shape),
    )


def is_copy(tensor: Any) -> bool:
    """Whether an earlier rank of a DTensor's mesh holds the same as this one."""
    place = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=True)
    return any(placement.is_replicate() and index for placement, index in place)


def is_partial(tensor: Any) -> bool:
    return any(placement.is_partial() for placement in tensor.placements)
