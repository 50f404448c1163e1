"""The bytes that weights take in an all-gather and a reduce-scatter, by the engine's layouts."""

from shardwise._comm.transport import Transport
from shardwise._planner.outline import PlannedWeight
from shardwise._spec import bucket_layouts
from shardwise._spec.bucket_layouts import Gradient, ReduceScatterLayout
from shardwise._spec.dims import EXPERT


class BucketSizes:
    """For one unit, or for several that share a bucket."""

    def __init__(
        self, name: str, weights: list[PlannedWeight], transport: type[Transport], pack_below: int
    ) -> None:
        self.name, self.weights, self.transport = name, weights, transport
        self.ranks = weights[0].split.ranks
        self.expert_ranks = weights[0].spec.dims[EXPERT].size
        self.numels = tuple(each.parameter.numel() for each in weights)
        self.numel = sum(self.numels)
        self.shard_bytes = sum(each.split.piece * each.shard_dtype.itemsize for each in weights)
        regions = (r for w in weights for r in w.spec.codec.regions(w.split, w.shard_dtype))
        self.all_gather = bucket_layouts.all_gather_layout(tuple(regions), pack_below)
        self.unsharded_bytes = self.all_gather.weight_bytes
        self.trainable = [each for each in weights if each.parameter.requires_grad]
        self.mask = sum(each.parameter.requires_grad << at for at, each in enumerate(weights))
        self.reduce_scatters = bucket_layouts.reduce_scatter_layouts(
            tuple(
                Gradient(w.split, w.dtype, w.reduce_dtype, w.shard_dtype) for w in self.trainable
            ),
            owner_sums=transport.owner_sums(self.ranks),
        )
        self.row_bytes = sum(each.row_bytes for each in self.reduce_scatters)
        self.gradient_bytes = sum(each.row * each.stored.itemsize for each in self.reduce_scatters)

    def inbox_rows(self, layout: ReduceScatterLayout) -> int:
        ranks = self.ranks
        return self.transport.inbox_rows(ranks, is_narrow=layout.is_narrow) if ranks > 1 else 0


def padding(weights: list[PlannedWeight]) -> int:
    """The bytes of shards that rank 0 holds beyond an even share."""
    splits = ((each.split, each.shard_dtype.itemsize) for each in weights)
    return sum((each.piece - -(-each.numel // each.ranks)) * size for each, size in splits)
