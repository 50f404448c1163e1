"""Noticing that the ranks have changed a weight differently, so that its parts no longer fit.

Each agreement carries one hash of all the weights' lineages. Only if those differ do the ranks
spend more agreements, to find out which weights it is.
"""

from collections.abc import Mapping

from shardwise._comm.communicator import Communicator
from shardwise._comm.votes import Vote
from shardwise._weights.shard_tensor import lineage_of, lineages_of
from shardwise._weights.unit import Unit

_WHAT = "the others to compare their weights' histories"


class DriftError(RuntimeError):
    """Raised once, on all ranks. After that each weight concerned refuses to be used."""


def _lineages(units: Mapping[int, Unit]) -> list[int]:
    shards = [weight.shard for unit in units.values() for weight in unit.weights]
    return [each.value for each in lineages_of(shards)]


def propose(vote: Vote, units: Mapping[int, Unit]) -> None:
    vote.compare("lineages", hash(tuple(_lineages(units))))


def check(comm: Communicator, verdict: Vote, units: Mapping[int, Unit]) -> None:
    """Raise on all ranks if they have drifted. `units` are those that all of them have."""
    if not verdict.differs("lineages"):
        return
    own = _lineages(units)
    pairs = enumerate(zip(own, comm.share(own, _WHAT), strict=True))
    mask = sum(1 << index for index, (value, first) in pairs if value != first)
    vote = Vote({"rank": comm.members[comm.rank]} if mask else {}, {"weights": mask})
    verdict = comm.agree(vote, _WHAT)
    weights = enumerate(weight for unit in units.values() for weight in unit.weights)
    drifted = [weight for index, weight in weights if verdict.union["weights"] >> index & 1]
    if not drifted:  # A rank had yet to collect a model that the others have dropped.
        return
    others = f" and {len(drifted) - 1} other weights" if len(drifted) > 1 else ""
    message = (
        f"The ranks have drifted apart: rank {verdict.lowest['rank']} has changed "
        f"{drifted[0].name}{others} differently from rank {comm.members[0]}, and each holds only "
        "a part of a weight. One of them skipped optimizer.step() or zero_grad(), stepped with "
        "another learning rate, or loaded or edited weights alone. Do the same on every rank: "
        "all-reduce a loss before it decides on a step or drives a scheduler. To go on, load a "
        "checkpoint on all ranks."
    )
    for weight in drifted:
        # From here on the flag refuses them, and other models can go on.
        weight.drift, lineage_of(weight.shard).value = message, weight.id
        weight.cleared_at = 0
    raise DriftError(message)
