"""The order of all-gathers and reduce-scatters that all ranks follow.

Collectives pair up by their order alone, so every rank issues the same ones in the same order,
whether or not it needs them. The operations of the last pass of the same kind are *expected* again,
and that list drives prefetching. A rank that needs an unexpected operation first issues all the
expected ones, and then asks for it in an agreement. A rank waits only for what it has issued
itself, so the rank that has issued least can always go on.

An *exchange* is an all-gather after which the ranks compute for each other, as experts do. A rank
that has no use for one must still serve it before it goes past.

The schedule touches no tensor and calls nobody. Its methods yield commands for an `Executor`.
"""

from collections.abc import Generator, Mapping
from typing import NamedTuple, TypeVar

from shardwise._comm.votes import Vote
from shardwise._spec import buckets
from shardwise._spec.buckets import ALL_GATHER, BucketRule, Op

# What a rank asks for in an agreement. The lowest wins.
_NEED, _RESTART, _END = range(3)

_MAX_KINDS = 256
_MAX_PREFETCHED = 8


class StartAllGather(NamedTuple):
    """Start a bucket. Later commands name each operation by its slot."""

    ops: list[Op]
    slots: list[int]


class Abandon(NamedTuple):
    """This rank has no use for an all-gather that it started."""

    slot: int


class AddGradients(NamedTuple):
    """Copy the caller's gradients into a bucket that waits for further units."""

    ops: list[Op]
    bucket: int


class StartReduceScatter(NamedTuple):
    """Start a bucket. Units whose gradients it was not given contribute zeros."""

    ops: list[Op]
    bucket: int
    adds_gradients: bool
    """Whether the caller's gradients go into it first."""


class Serve(NamedTuple):
    """Take part in an exchange for the other ranks' sake. That runs commands of its own."""

    op: Op


class Agree(NamedTuple):
    """The only command with an answer, which is the merge of all ranks' votes."""

    vote: Vote
    waiting_for: Op | None


T = TypeVar("T")
Command = StartAllGather | Abandon | AddGradients | StartReduceScatter | Serve | Agree
Commands = Generator[Command, Vote, T]


class Schedule:
    """Owns the expected operations of each kind of pass, and this rank's place among them."""

    def __init__(self) -> None:
        self._expected: dict[int, list[Op]] = {}
        self.begin(0, {}, reverse=False)

    def begin(self, kind: int, rules: Mapping[int, BucketRule], *, reverse: bool) -> None:
        """Start a pass, with a rule for each unit that all ranks have. Backward is in `reverse`."""
        self._rules, self._reverse = rules, reverse
        self._load(kind)

    def _load(self, kind: int) -> None:
        self._kind = kind
        self._ops = [op for op in self._expected.get(kind, ()) if op.unit in self._rules]
        self._buckets = buckets.form(self._ops, self._rules)
        self._bucket_of = {slot: at for at, slots in enumerate(self._buckets) for slot in slots}
        self._gather_bytes = {  # Of each bucket of all-gathers.
            at: sum(self._rules[self._ops[slot].unit].nbytes for slot in slots)
            for at, slots in enumerate(self._buckets)
            if self._ops[slots[0]].kind == ALL_GATHER
        }
        self._window = buckets.window(list(self._gather_bytes.values()))
        self._last_gather = max(self._gather_bytes, default=-1)
        large = (at for at, nbytes in self._gather_bytes.items() if nbytes >= self._window)
        self._last_large_gather = max(large, default=-1)
        self._exchanges = [
            slot for slot, op in enumerate(self._ops) if op.mask and op.kind == ALL_GATHER
        ]
        self._issued = 0  # How many buckets have been started.
        self._cursor = 0  # This rank is past all slots of `_ops` before this one.
        self._needed = 0  # A bit for each slot that this rank had a use for.
        self._unclaimed: list[int] = []  # The slots of all-gathers that nobody has claimed yet.

    def need(self, op: Op, *, only_serves: bool = False) -> Commands[int]:
        """Issue everything up to `op`, and return its slot."""
        while (slot := self._find(op)) is None or (self._exchanges and self._exchanges[0] < slot):
            if slot is not None:
                yield Serve(self._ops[self._exchanges[0]])
                continue
            # The rank that is furthest behind goes first, so that it can catch up with the others.
            request = (_NEED, -op.unit if self._reverse else op.unit, *op)
            while (yield from self._agree(request, op)).lowest["request"] != request:
                pass
        self._cursor = slot
        self._needed |= (not only_serves) << slot
        if self._unclaimed and min(self._unclaimed) < slot:
            yield from self._abandon([each for each in self._unclaimed if each < slot])
        at, is_exchange = self._bucket_of[slot], slot in self._exchanges
        if is_exchange:
            # It blocks until the others come, and they may first wait for a delayed reduce-scatter.
            at = max([at, *(i for i, slots in enumerate(self._buckets) if slots[-1] < slot)])
        if op.kind == ALL_GATHER or slot == self._buckets[at][-1]:
            while self._issued <= at:
                yield from self._issue_next(
                    adds_gradients=self._issued == at and op.kind != ALL_GATHER
                )
        else:
            yield AddGradients([self._ops[each] for each in self._buckets[at]], at)
        self._cursor = slot + 1
        if op.kind == ALL_GATHER:
            self._unclaimed.remove(slot)
        if is_exchange:
            self._exchanges.remove(slot)
        return slot

    def prefetch(self, depth: int) -> Commands[None]:
        """Issue the all-gathers that come next, until `depth` buckets are in flight.

        A bucket that is smaller than the window counts only for its share of the window.
        """
        while self._issued in self._gather_bytes:
            started = {self._bucket_of[slot] for slot in self._unclaimed}
            unused = [at for at in started if self._buckets[at][0] >= self._cursor]
            in_flight = sum([min(self._gather_bytes.get(at, 0) / self._window, 1) for at in unused])
            if in_flight >= depth or len(unused) >= max(depth, _MAX_PREFETCHED):
                return
            yield from self._issue_next()

    def discard(self, unit: int) -> Commands[None]:
        """Give up prefetched copies of a unit whose shards have changed."""
        return self._abandon([e for e in self._unclaimed if self._ops[e] == Op(ALL_GATHER, unit)])

    def meet(self, kind: int, report: Vote) -> Commands[Vote]:
        """As `restart`. Returns the merge of the reports, which says if any rank "ends" instead."""
        while True:
            verdict = yield from self._agree((_RESTART, kind), report=report)
            if verdict.lowest["request"][0] != _NEED:
                return verdict

    def restart(self, kind: int) -> Commands[int]:
        """Go on as a pass of `kind`, so that a loop within a pass is learnt only once.

        Returns the lowest kind that any rank asked for, which is the one that all follow.
        """
        yield from self.meet(kind, Vote({}, {}))
        return self._kind

    def drain(self) -> Commands[None]:
        """Issue the rest of the expected operations, for the other ranks' sake."""
        while self._exchanges:
            yield Serve(self._ops[self._exchanges[0]])
        self._cursor = len(self._ops)
        yield from self._abandon(list(self._unclaimed))
        while self._issued < len(self._buckets):
            yield from self._issue_next()

    def try_to_end(self, report: Vote) -> Commands[Vote | None]:
        """Returns the merge of all ranks' reports, or `None` if some rank still has work."""
        report = Vote(report.lowest, {**report.union, "ends": True})
        verdict = yield from self._agree((_END,), report=report)
        return verdict if verdict.lowest["request"][0] == _END else None

    @property
    def has_large_all_gathers_left(self) -> bool:
        """Whether one of at least the prefetch window is still to come, to use idle buffers."""
        return self._issued <= self._last_large_gather

    def is_prefetched_and_none_follow(self, op: Op) -> bool:
        """Whether this all-gather has been prefetched, and no further one is expected."""
        return self._issued > self._last_gather and op in map(
            self._ops.__getitem__, self._unclaimed
        )

    def _find(self, op: Op) -> int | None:
        for slot in range(self._cursor, len(self._ops)):
            if self._ops[slot] == op and (
                slot in self._unclaimed or self._bucket_of[slot] >= self._issued
            ):
                return slot
        return None

    def _issue_next(self, *, adds_gradients: bool = False) -> Commands[None]:
        """A command that raises has not been issued, and is yielded again by the next `drain`."""
        slots = self._buckets[self._issued]
        ops = [self._ops[slot] for slot in slots]
        if ops[0].kind != ALL_GATHER:
            yield StartReduceScatter(ops, self._issued, adds_gradients)
            self._issued += 1
            return
        yield StartAllGather(ops, slots)
        self._issued += 1
        self._unclaimed += slots
        yield from self._abandon([each for each in self._unclaimed if each < self._cursor])

    def _abandon(self, slots: list[int]) -> Commands[None]:
        for slot in slots:
            self._unclaimed.remove(slot)
            yield Abandon(slot)

    def _agree(
        self, request: tuple[int, ...], op: Op | None = None, report: Vote | None = None
    ) -> Commands[Vote]:
        """An operation that wins becomes expected, and so is issued before the next agreement."""
        yield from self.drain()
        lowest, union = report or ({}, {})
        vote = Vote({**lowest, "request": request}, {**union, "needed": self._needed})
        verdict = yield Agree(vote, op)
        winner, *detail = verdict.lowest["request"]
        if winner == _NEED:
            self._append(Op(*detail[1:]))
            return verdict
        self._learn(verdict.union["needed"])
        if winner == _RESTART:
            self._load(detail[0])
        return verdict

    def _append(self, op: Op) -> None:
        slot = len(self._ops)
        self._bucket_of[slot] = len(self._buckets)
        self._buckets.append([slot])
        self._needed |= 1 << slot
        self._exchanges += [slot] * op.is_exchange
        self._ops.append(op)

    def _learn(self, needed: int) -> None:
        """Expect what any rank needed this time. The least recently used kind is forgotten."""
        self._expected.pop(self._kind, None)
        if ops := [op for i, op in enumerate(self._ops) if needed >> i & 1]:
            self._expected[self._kind] = ops
        if len(self._expected) > _MAX_KINDS:
            del self._expected[next(iter(self._expected))]
