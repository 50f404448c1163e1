"""The options of one call of `shard` or `fully_shard`, once they are checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from shardwise._comm.mesh import ParallelMesh
from shardwise._options import Precision
from shardwise._spec.inventory import Entry, Place
from shardwise._spec.plan import ModelSplits, ShardingPlan
from shardwise._spec.units import Chooser
from shardwise._weights.parallelism import Parallelism

NOT_META = (
    "init= is for a model on the meta device, and this one has real or deferred weights. Build "
    "it under `with torch.device('meta'):`, or call model.apply(init) before sharding."
)


class OtherMesh(NamedTuple):
    """A second mesh over the same ranks, for some of the weights."""

    mesh: ParallelMesh
    parallelism: Parallelism


@dataclass(frozen=True)
class ShardOptions:
    mesh: ParallelMesh
    precision: Precision
    reshard_to: int
    """How many ranks share a unit after its forward. With 0 it stays unsharded."""
    choose_heads: Chooser
    parallelism: Parallelism = field(default_factory=Parallelism)
    model_splits: ModelSplits = field(default_factory=dict)
    """For parameters that are still plain, and that `parallelism` wants split."""
    dim_of: Callable[[Tensor], int | None] = lambda _: None
    init: Callable[[nn.Module], object] | None = None
    read: Callable[[list[Entry], ShardingPlan, ParallelMesh], dict[Entry, Tensor]] | None = None
    """In place of initialising meta tensors: reads this rank's shard of each."""
    as_fsdp: Any = None
    """The policy that `fully_shard` got. That leaves meta tensors, and casts each unit's output."""
    recompute: float = 0.0
    offloads_inputs: bool = False
    """Whether the inputs of recomputed blocks wait in host memory."""
    compile: dict[str, Any] | None = None
    is_late: bool = False
    """Whether shardwise has found these parameters itself, in the middle of the user's step."""
    other_meshes: Mapping[Place, OtherMesh] = field(default_factory=dict)
    """For the parameters that do not lie on `mesh`."""
    with_other_meshes: Callable[["ShardOptions", nn.Module], "ShardOptions"] | None = None
    """Fills in `other_meshes` for a model, also when it has gained parameters."""

    def mesh_of(self, place: Place) -> OtherMesh:
        return self.other_meshes.get(place) or OtherMesh(self.mesh, self.parallelism)

    @property
    def meshes(self) -> list[ParallelMesh]:
        return list(dict.fromkeys([self.mesh, *(e.mesh for e in self.other_meshes.values())]))
