"""The named axes of a mesh, as plain numbers."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

REPLICATE, SHARD, EXPERT = "replicate", "shard", "expert"


class MeshAxis(NamedTuple):
    name: str
    size: int
    rank: int = 0
    """This rank's coordinate along the axis."""


@dataclass(frozen=True)
class ParallelDims:
    """The axes of the mesh that shards lie on, in the order of their DTensor placements.

    Weights are all-gathered, and gradients reduce-scattered, along "shard". Ranks along "replicate"
    hold equal shards, and all-reduce their gradients. Along both, ranks get different batches. An
    axis of any other name is model-parallel: its ranks compute one batch together.

    Model-parallel axes come before the axis that shards, because a weight is split along them
    first. Plain `Shard` placements then describe it at any size. The opposite order would need
    torch's strided placement, which is right only for sizes that the ranks divide.
    """

    axes: tuple[MeshAxis, ...]

    @classmethod
    def of_sizes(cls, **sizes: int) -> "ParallelDims":
        """As rank 0 sees them. That rank has the largest shards."""
        return cls(tuple(MeshAxis(name, size) for name, size in sizes.items()))

    def __getitem__(self, name: str) -> MeshAxis:
        """An axis that the mesh lacks counts as having one rank."""
        return next((axis for axis in self.axes if axis.name == name), MeshAxis(name, 1))

    def with_experts(self, size: int) -> "ParallelDims":
        """For experts: `size` neighbours along the shard axis divide them, and the rest shard."""
        *others, shard = self.axes
        experts = MeshAxis(EXPERT, size, shard.rank % size)
        return ParallelDims(
            (*others, experts, MeshAxis(SHARD, shard.size // size, shard.rank // size))
        )

    @property
    def model_axes(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.axes if axis.name not in (REPLICATE, SHARD))

    @functools.cached_property
    def data_size(self) -> int:
        """How many different batches the ranks have."""
        return self[REPLICATE].size * self[SHARD].size

    @functools.cached_property
    def model_parallel_size(self) -> int:
        """How many ranks compute each batch together."""
        return math.prod(axis.size for axis in self.axes) // self.data_size
