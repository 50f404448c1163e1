"""The options of one call of `shard` or `fully_shard`, once they are checked."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from shardwise._comm.mesh import ParallelMesh
from shardwise._options import Precision
from shardwise._spec.inventory import Entry
from shardwise._spec.plan import ModelSplits, ShardingPlan
from shardwise._spec.units import Chooser
from shardwise._weights.parallelism import Parallelism

NOT_META = (
    "init= is for a model on the meta device, and this one has real or deferred weights. Build "
    "it under `with torch.device('meta'):`, or call model.apply(init) before sharding."
)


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
    compile: dict[str, Any] | None = None
