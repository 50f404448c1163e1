"""The NCCL communicators of a step, and an estimate of their memory.

NCCL allocates outside torch's allocator, so this memory is in no part of a plan's peak. It connects
at a communicator's first collective, which for a reduce-scatter is close to that peak.
"""

from typing import NamedTuple

from shardwise._comm.transport import PointToPoint
from shardwise._planner.bucket_sizes import BucketSizes
from shardwise._planner.choice import Choice

# Both sizes are what users of NCCL have reported. We have measured neither.
COMMUNICATOR_BYTES = 1_600_000_000
ALL_PAIRS_BYTES = 3_300_000_000
"""What connecting every pair of eight H100s adds, as an all-to-all does."""


class Communicators(NamedTuple):
    axes: tuple[str, ...] = ()
    """What each communicator connects."""
    all_pairs: bool = False
    """Whether the transport, or an axis's all-to-all, connects every pair of ranks."""

    @property
    def nbytes(self) -> int:
        return len(self.axes) * COMMUNICATOR_BYTES + self.all_pairs * ALL_PAIRS_BYTES


def communicators(choice: Choice, units: list[BucketSizes]) -> Communicators:
    """One for each group of several ranks. The shard axis has one for both of its collectives."""
    sizes = {
        "shard": choice.sharding,
        "replicate": choice.replicate,
        "tensor": choice.tensor,
        "context": choice.context,
        # An axis of all the ranks that shard is the shard axis.
        "expert": choice.expert_parallel if choice.expert_parallel < choice.sharding else 0,
        "expert shard": choice.sharding // choice.expert_parallel * (choice.expert_parallel > 1),
        "neighbours": choice.reshard_to if choice.reshard_to < choice.sharding else 0,
    }
    axes = tuple(name for name, ranks in sizes.items() if ranks > 1)
    by_transport = choice.sharding > 1 and any(map(_connects_all_pairs, units))
    return Communicators(axes, by_transport or max(choice.context, choice.expert_parallel) > 1)


def _connects_all_pairs(unit: BucketSizes) -> bool:
    # A reduce-scatter receives one row, and an all-to-all one from each rank.
    is_all_to_all = any(unit.inbox_rows(each) > 1 for each in unit.reduce_scatters)
    return is_all_to_all or unit.transport is PointToPoint
