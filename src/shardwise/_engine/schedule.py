"""The order of gathers and reduces that all ranks follow. No torch in here.

Every rank issues the same operations in the same order, whether or not it needs them. A plan
learnt from the last pass of the same kind lists them in advance. What it does not list, the ranks
agree on in a round, which each enters only after issuing the whole plan. A rank waits only for
what it has issued itself, so the rank that has issued least can always go on.
"""

from collections.abc import Callable, Collection
from typing import Any, Protocol

from shardwise._comm.votes import Vote
from shardwise._spec.buckets import ALL_GATHER, BucketRule, Op, messages, window

# What a rank wants from a round. The lowest wins.
_NEED, _RESTART, _END = range(3)

_MAX_PLANS = 256
_MAX_AHEAD = 8


class Driver(Protocol):
    """What the schedule acts through."""

    def gather(self, ops: list[Op]) -> list[Any]:
        """Start one message of gathers. Returns something for each."""

    def pack(self, ops: list[Op], parcel: Any, payload: Any) -> Any:
        """Add one reduce's payload to the parcel of its message, which is `None` at first."""

    def reduce(self, ops: list[Op], parcel: Any, payload: Any) -> None:
        """Start a message, with its last payload. Reduces without one contribute zeros."""

    def abandon(self, gather: Any) -> None:
        """This rank has no use for a gather that it started."""

    def bucket_rule(self, unit: int) -> BucketRule: ...

    def agree(self, vote: Vote, op: Op | None) -> Vote:
        """One round. `op` is what this rank is waiting for, if anything."""


class Schedule:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._plans: dict[int, list[Op]] = {}
        self._reverse = False
        self._load(0)

    def begin(self, kind: int, *, reverse: bool) -> None:
        """Start a pass of a kind that the ranks have agreed on. Backward runs in `reverse`."""
        self._reverse = reverse
        self._load(kind)

    def _load(self, kind: int) -> None:
        self._kind = kind
        self._ops = list(self._plans.get(kind, ()))
        rules = [self._driver.bucket_rule(op.unit) for op in self._ops]
        self._order = messages(self._ops, rules)
        self._position = {index: at for at, message in enumerate(self._order) for index in message}
        self._gathers = {  # Their bytes, by position.
            at: sum(rules[index].nbytes for index in message)
            for at, message in enumerate(self._order)
            if self._ops[message[0]].verb == ALL_GATHER
        }
        self._window = window(list(self._gathers.values()))
        self._last_gather = max(self._gathers, default=-1)
        large = (at for at, nbytes in self._gathers.items() if nbytes >= self._window)
        self._last_large = max(large, default=-1)
        self._issued = 0  # How much of `_order` is on the wire.
        self._cursor = 0  # This rank is past everything in `_ops` before this.
        self._needed = 0  # A bit for each of `_ops` that this rank had a use for.
        self._ahead: dict[int, Any] = {}  # Gathers that have started and are not yet claimed.
        self._parcels: dict[int, Any] = {}  # Messages of reduces that are filling, by position.

    def need(self, op: Op, payload: Any = None) -> Any:
        """Bring the schedule up to `op`. Returns what the driver made of a gather."""
        index = self._find(op)
        if index is None:
            return self._ask(op, payload)
        self._cursor = index
        self._needed |= 1 << index
        self._abandon(lambda earlier: earlier < index)
        at = self._position[index]
        if op.verb == ALL_GATHER or index == self._order[at][-1]:
            while self._issued <= at:
                self._issue_next(payload if self._issued == at else None)
        else:
            ops = [self._ops[each] for each in self._order[at]]
            self._parcels[at] = self._driver.pack(ops, self._parcels.get(at), payload)
        self._cursor = index + 1
        return self._ahead.pop(index, None)

    def prefetch(self, depth: int) -> None:
        """Issue the gathers that come next, until `depth` messages are under way.

        One that is smaller than the window counts for its share of that.
        """
        while self._issued in self._gathers:
            started = {self._position[index] for index in self._ahead}
            unused = [at for at in started if self._order[at][0] >= self._cursor]
            under_way = sum(min(self._gathers.get(at, 0) / self._window, 1) for at in unused)
            if under_way >= depth or len(unused) >= max(depth, _MAX_AHEAD):
                return
            self._issue_next()

    @property
    def has_large_gathers_left(self) -> bool:
        """Whether the plan has any, not yet issued, that idle buffers are worth keeping for."""
        return self._issued <= self._last_large

    def is_among_last(self, op: Op) -> bool:
        """Whether a gather has started, and so have all others of the plan."""
        all_issued = self._issued > self._last_gather
        return all_issued and any(self._ops[each] == op for each in self._ahead)

    def disown(self) -> None:
        """After an error, this rank contributes only zeros."""
        self._parcels.clear()

    def discard(self, unit: int) -> None:
        """Give up prefetched copies of a unit whose shards have changed."""
        self._abandon(lambda index: self._ops[index].unit == unit)

    def restart(self, kind: int) -> None:
        """Go on with the plan of `kind`, so that a loop within a pass is learnt only once."""
        while self._round((_RESTART, kind)).lowest["choice"][0] == _NEED:
            pass

    def end(self, report: Callable[[], Vote]) -> Vote:
        """Serve the others until all are done. Returns the merge of everybody's `report`."""
        while True:
            self.drain()
            verdict = self._round((_END,), report=report())
            if verdict.lowest["choice"][0] == _END:
                return verdict

    def forget(self, units: Collection[int]) -> None:
        """Drop units that no longer exist from all plans."""
        for kind, plan in self._plans.items():
            self._plans[kind] = [op for op in plan if op.unit not in units]

    def _find(self, op: Op) -> int | None:
        for index in range(self._cursor, len(self._ops)):
            if self._ops[index] == op and (
                index in self._ahead or self._position[index] >= self._issued
            ):
                return index
        return None

    def _issue_next(self, payload: Any = None) -> None:
        message = self._order[self._issued]
        ops = [self._ops[index] for index in message]
        if ops[0].verb != ALL_GATHER:
            self._driver.reduce(ops, self._parcels.pop(self._issued, None), payload)
            self._issued += 1
            return
        self._ahead.update(zip(message, self._driver.gather(ops), strict=True))
        self._issued += 1
        self._abandon(lambda index: index < self._cursor)

    def _abandon(self, unwanted: Callable[[int], bool]) -> None:
        for index in [index for index in self._ahead if unwanted(index)]:
            self._driver.abandon(self._ahead.pop(index))

    def drain(self) -> None:
        """Issue the rest of the plan, for the other ranks' sake."""
        self._cursor = len(self._ops)
        self._abandon(lambda _: True)
        while self._issued < len(self._order):
            self._issue_next()

    def _append(self, op: Op) -> None:
        self._position[len(self._ops)] = len(self._order)
        self._order.append([len(self._ops)])
        self._needed |= 1 << len(self._ops)
        self._ops.append(op)

    def _ask(self, op: Op, payload: Any) -> Any:
        # The rank that is furthest behind goes first, so that it can catch up with the others.
        choice = (_NEED, -op.unit if self._reverse else op.unit, *op)
        while self._round(choice, op).lowest["choice"] != choice:
            pass
        return self.need(op, payload)

    def _round(
        self, choice: tuple[int, ...], op: Op | None = None, report: Vote | None = None
    ) -> Vote:
        """An operation that wins is appended to the plan, and so issued before the next round."""
        self.drain()
        lowest, union = report or ({}, {})
        vote = Vote({**lowest, "choice": choice}, {**union, "needed": self._needed})
        verdict = self._driver.agree(vote, op)
        want, *detail = verdict.lowest["choice"]
        if want == _NEED:
            self._append(Op(*detail[1:]))
            return verdict
        self._learn(verdict.union["needed"])
        if want == _RESTART:
            self._load(detail[0])
        return verdict

    def _learn(self, needed: int) -> None:
        self._plans.pop(self._kind, None)
        self._plans[self._kind] = [op for i, op in enumerate(self._ops) if needed >> i & 1]
        if len(self._plans) > _MAX_PLANS:
            del self._plans[next(iter(self._plans))]
