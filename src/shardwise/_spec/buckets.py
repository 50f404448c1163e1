"""Which collectives of a pass share a bucket, and the order in which buckets are sent."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from shardwise._spec.param_spec import ParamSpec

ALL_GATHER, REDUCE_SCATTER = 0, 1

# A bucket may grow to this many times `pack_below` for each rank, counting at most this many ranks.
# Up to that size, a collective's time is mostly latency and the host's work.
_BUCKET_PIECES = 4
_BUCKET_RANKS = 64

_WINDOW_SHARE = 4


class Op(NamedTuple):
    """The all-gather or the reduce-scatter of one unit."""

    kind: int
    unit: int
    mask: int = 0
    """For a reduce-scatter, a bit for each of the unit's weights that it carries. An all-gather
    with a mask is followed by the unit's `Exchange`, and the mask says which kind."""
    includes_accumulated: bool = False
    """Whether a reduce-scatter carries accumulated gradients, which have the stored dtype."""

    @property
    def is_exchange(self) -> bool:
        return self.kind == ALL_GATHER and self.mask != 0


class BucketRule(NamedTuple):
    """What a unit may share a bucket with."""

    nbytes: int
    """The unit's own size, the same on every rank."""
    limit: int = 0
    """The largest bucket that it may join. With 0 it is sent alone."""
    route: Hashable = None
    """Only units with equal routes share a bucket."""
    lead: int = 1
    """How many later all-gathers start before the unit's reduce-scatter."""
    numels: tuple[int, ...] = ()
    """Of its weights. A reduce-scatter counts only those that it carries, such as adapters."""


def rule_for(
    first: ParamSpec,
    numels: tuple[int, ...],
    itemsize: int,
    pack_below: int,
    route: Hashable | None,
) -> BucketRule:
    """For a unit with this first weight, and these full sizes. Without a route it is sent alone."""
    nbytes = sum(numels) * itemsize // first.dims.model_parallel_size
    if route is None:
        return BucketRule(nbytes)
    limit = _BUCKET_PIECES * pack_below * min(first.split.ranks, _BUCKET_RANKS)
    return BucketRule(nbytes, limit, route, numels=numels)


@functools.lru_cache(maxsize=4096)
def _carried_bytes(nbytes: int, numels: tuple[int, ...], mask: int) -> int:
    carried = sum(numel for index, numel in enumerate(numels) if mask >> index & 1)
    return nbytes * carried // sum(numels) if carried else nbytes


def digest(rules: Mapping[int, BucketRule]) -> int:
    """Equal on ranks that would form the same buckets. A route itself means nothing to another."""
    first: dict[Hashable, int] = {}
    return hash(
        tuple(
            [
                (id, r.nbytes, r.limit, r.lead, r.numels, first.setdefault(r.route, id))
                for id, r in rules.items()
            ]
        )
    )


def form(ops: Sequence[Op], rules: Mapping[int, BucketRule]) -> list[list[int]]:
    """The indices of each bucket's operations, in the order in which the buckets are sent.

    A bucket of all-gathers is sent when its first is due, and one of reduce-scatters with its last.
    """
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], set[int], int]] = {}
    for index, op in enumerate(ops):
        rule = rules[op.unit]
        nbytes = rule.nbytes
        if op.kind == REDUCE_SCATTER:
            nbytes = _carried_bytes(nbytes, rule.numels, op.mask)
        if nbytes >= rule.limit:
            buckets.append([index])
            continue
        key = (op.kind, op.includes_accumulated, rule.route)
        bucket, units, room = filling.get(key) or ([], set(), -1)
        if nbytes > room or op.unit in units:
            bucket, units, room = [], set(), rule.limit
            buckets.append(bucket)
        bucket.append(index)
        units.add(op.unit)
        filling[key] = (bucket, units, room - nbytes)
    buckets.sort(key=lambda each: each[0 if ops[each[0]].kind == ALL_GATHER else -1])
    return _all_gathers_first(ops, buckets, rules)


def _all_gathers_first(
    ops: Sequence[Op], buckets: list[list[int]], rules: Mapping[int, BucketRule]
) -> list[list[int]]:
    """Delay each reduce-scatter until the all-gathers that its units prefetch have started.

    A process group runs collectives in order, and the next unit's compute waits for its all-gather.
    """
    order: list[list[int]] = []
    delayed: list[tuple[int, list[int]]] = []
    started = 0
    for bucket in buckets:
        if ops[bucket[0]].kind != ALL_GATHER:
            delayed.append((started + max(rules[ops[each].unit].lead for each in bucket), bucket))
            continue
        order.append(bucket)
        started += 1
        while delayed and delayed[0][0] <= started:
            order.append(delayed.pop(0)[1])
    return order + [bucket for _, bucket in delayed]


def window(sizes: Sequence[int]) -> float:
    """The bytes that count as one prefetch: a quarter of the byte-weighted mean bucket size."""
    return max(sum(each**2 for each in sizes) / max(sum(sizes), 1) / _WINDOW_SHARE, 1)
