"""Which operations of a plan travel together, and in what order. No torch in here."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

ALL_GATHER, REDUCE_SCATTER = 0, 1

_SHARED_PIECES = 4
_SHARED_RANKS = 64
_WINDOW_SHARE = 4


class Op(NamedTuple):
    verb: int
    unit: int
    mask: int = 0
    """Which of the unit's weights a reduce carries."""
    wide: bool = False
    """Whether a reduce carries gradients that are wider than the computation's dtype."""


class BucketRule(NamedTuple):
    """What a unit puts on the wire."""

    nbytes: int
    limit: int = 0
    """It may share a message of up to this many bytes."""
    route: Hashable = None
    """With units whose route is equal."""


def shared_limit(pack_below: int, ranks: int) -> int:
    """Up to this size, a message's time is mostly latency and the host's work."""
    return _SHARED_PIECES * pack_below * min(ranks, _SHARED_RANKS)


def digest(rules: Mapping[int, BucketRule]) -> int:
    """Equal on ranks that would form the same messages. A route means nothing to another rank."""
    first: dict[Hashable, int] = {}
    return hash(
        tuple((id, c.nbytes, c.limit, first.setdefault(c.route, id)) for id, c in rules.items())
    )


def messages(plan: Sequence[Op], rules: Sequence[BucketRule]) -> list[list[int]]:
    """The indices of each message's operations, in the order in which messages are issued.

    Gathers leave when the first of them is due, and reduces when the last is.
    """
    found: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], set[int], int]] = {}
    for index, (op, bucket_rule) in enumerate(zip(plan, rules, strict=True)):
        if bucket_rule.nbytes >= bucket_rule.limit:
            found.append([index])
            continue
        key = (op.verb, op.wide, bucket_rule.route)
        message, units, room = filling.get(key) or ([], set(), -1)
        if bucket_rule.nbytes > room or op.unit in units:
            message, units, room = [], set(), bucket_rule.limit
            found.append(message)
        message.append(index)
        units.add(op.unit)
        filling[key] = (message, units, room - bucket_rule.nbytes)
    found.sort(key=lambda each: each[0 if plan[each[0]].verb == ALL_GATHER else -1])
    return _gathers_first(plan, found)


def _gathers_first(plan: Sequence[Op], found: list[list[int]]) -> list[list[int]]:
    """Each gather moves ahead of the reduces just before it.

    The wire is first come, first served, and the next unit's compute waits for its gather.
    """
    order: list[list[int]] = []
    reduces: list[list[int]] = []
    for message in found:
        if plan[message[0]].verb == ALL_GATHER:
            order += [message, *reduces]
            reduces = []
        else:
            reduces.append(message)
    return order + reduces


def window(sizes: Sequence[int]) -> float:
    """The bytes that count as one prefetch: a share of the message that a typical byte is in."""
    return max(sum(each**2 for each in sizes) / max(sum(sizes), 1) / _WINDOW_SHARE, 1)
