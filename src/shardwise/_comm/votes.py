"""What ranks exchange in an agreement, and who talks to whom. This does not import torch."""

from collections.abc import Iterator
from typing import Any, NamedTuple


class Vote(NamedTuple):
    """One rank's input to an agreement, or the agreement's result.

    Merging is commutative, associative and idempotent, so all ranks end with the same vote.
    """

    lowest: dict[Any, Any]
    """For each key, the least value that any rank gave."""
    union: dict[Any, int]
    """For each key, the bits that any rank set."""

    def compare(self, key: str, value: int) -> "Vote":
        """Add a value that should be the same on all ranks. Ask the merged vote if it `differs`."""
        self.lowest.update({("least", key): value, ("most", key): -value})
        return self

    def differs(self, key: str) -> bool:
        return self.lowest["least", key] != -self.lowest["most", key]

    def merge(self, other: "Vote") -> "Vote":
        lowest, union = dict(self.lowest), self.union
        for key, value in other.lowest.items():
            lowest[key] = min(lowest.get(key, value), value)
        if other.union != union:
            union = dict(union)
            for key, bits in other.union.items():
                union[key] = union.get(key, 0) | bits
        return Vote(lowest, union)


def partners(rank: int, ranks: int) -> Iterator[tuple[int, int]]:
    """Yield (source, target) for each of the ceil(log2(ranks)) steps of an agreement."""
    distance = 1
    while distance < ranks:
        yield (rank - distance) % ranks, (rank + distance) % ranks
        distance *= 2
