"""Playing a trace through the engine's own schedule, residence, layouts and pool.

Only the two ends are modelled here: the buffers that `AllGather` and `ReduceScatter` take, and the clocks.
A test holds the pool and the bytes on the wire to those of a real run.
"""

import collections
import functools
import types
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardwise import _options
from shardwise._comm import transport
from shardwise._comm.pool import Lease, Pool
from shardwise._comm.votes import Vote
from shardwise._engine.cache import UnshardedCache
from shardwise._engine.schedule import Schedule
from shardwise._planner.choice import Choice
from shardwise._planner.clusters import Cluster
from shardwise._planner.loads import UnitLayout
from shardwise._planner.optimizer import Stepping
from shardwise._planner.outline import Outline, PlannedUnit
from shardwise._planner.trace import Level, Stretch, Trace
from shardwise._planner.twin import BACKWARD, END, ENTER, EXIT, GRADIENT, READ, SEND
from shardwise._spec.buckets import REDUCE_SCATTER, BucketRule, Op, shared_limit
from shardwise._spec.layout import slice_bytes
from shardwise._weights.memory_usage import Parts
from shardwise._weights.unit import Settings

_STEPS = 3
"""The first learns the schedule, and the second which units stay from forward to backward."""
COMPUTE, GATHERS, REDUCES, REPLICAS, TENSOR, HOST = LANES = (
    *("compute", "gathers", "reduces"),
    *("replicas", "tensor axis", "host"),
)


class Moment(NamedTuple):
    seconds: float
    parts: Parts
    when: str


class Span(NamedTuple):
    lane: str
    start: float
    end: float
    name: str


@dataclass
class Step:
    moments: list[Moment] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    sent: collections.Counter[str] = field(default_factory=collections.Counter)
    seconds: float = 0
    exposed: float = 0
    host_bytes: int = 0
    """Under offload from a GPU."""

    @functools.cached_property
    def peak(self) -> Moment:
        return max(self.moments, key=lambda each: sum(each.parts))


@dataclass
class _Gather:
    replay: "Replay"
    unit: UnitLayout
    leases: list[Lease]
    end: float

    def finish(self) -> list[Lease]:
        self.replay.wait_until(self.end)
        self.replay.keep_slice(self.unit)
        del self.leases[1:]
        return self.leases[:1]


@dataclass
class _Reduce:
    unit: UnitLayout
    leases: list[Lease]
    end: float
    stages: list[str]


class Replay:
    def __init__(
        self, outline: Outline, choice: Choice, stepping: Stepping, device: str, cluster: Cluster
    ) -> None:
        self._choice, self._stepping, self._cluster = choice, stepping, cluster
        self._is_apart = choice.offload and device != "cpu"
        self._near = choice.reshard_to if choice.reshard_to < choice.shard else 0
        byte = torch.empty(1, dtype=torch.uint8, device="cpu")
        self.pool = Pool(byte.device, lambda nbytes: byte.expand(nbytes))
        backend = "gloo" if device == "cpu" else "nccl"
        kind = transport.choose(_options.transport_name(), backend, torch.device(device))
        group: Any = types.SimpleNamespace(rank=lambda: 0, size=lambda: choice.shard)
        wire = kind(group, self.pool)
        settings = Settings(
            outline.precision, choice.reshard_to > 0, wire, wire, _options.pack_below()
        )
        heads = {unit.head for unit in outline.units}
        self.units = [
            UnitLayout(unit, settings, len(heads.intersection(unit.head.modules())) > 1)
            for unit in outline.units
        ]
        self._planned = outline.units
        self._shared: dict[tuple[int, ...], UnitLayout] = {(u.id,): u for u in self.units}
        self._schedule = Schedule(self)
        self._cache: Any = UnshardedCache(self._schedule)
        self._whole = outline.whole_bytes
        self._whole_gradients = sum(each.nbytes for each in outline.ignored if each.requires_grad)
        self._shards = sum(unit.shards for unit in self.units)
        self._padding = sum(unit.padding(unit.splits) for unit in self.units)
        lanes = [lane for unit in self.units for lane in unit.lanes]
        self._share = sum(e.padding for e in lanes) / max(sum(e.stored for e in lanes), 1)
        """Of gradients and optimizer state, how much is padding."""
        self._slices: dict[UnitLayout, Lease] = {}

    def run(self, trace: Trace, microbatches: int) -> Step:
        for number in range(_STEPS):
            self._step, self._now, self._busy = (
                Step(),
                0.0,
                collections.defaultdict[str, float](float),
            )
            self._level, self._place = Level(0, 0), "the start"
            self._reduced: dict[UnitLayout, int] = {}
            self._in_flight: list[_Reduce] = []
            self._temporary = 0
            for _ in range(microbatches if number == _STEPS - 1 else 1):
                self._open(backward=False)
                for stretch in trace.stretches:
                    self._play(stretch)
            self._optimize()
        return self._step

    # The trace

    def _open(self, *, backward: bool) -> None:
        self._schedule.begin(backward, reverse=backward)
        self._cache.backward = backward
        self._phase = "backward" if backward else "forward"
        self._running: list[UnitLayout] = []

    def _close(self) -> None:
        self._schedule.end(lambda: Vote({}, {}))
        is_backward = self._cache.backward
        if is_backward:
            self.pool.release()
        while self._in_flight:
            self._advance()
        self._cache.end_pass(backward_follows=not is_backward)
        if is_backward:
            self._slices.clear()
            self.pool.release()

    def _play(self, stretch: Stretch) -> None:
        for work, self._level in ((stretch.rise, stretch.highest), (stretch.fall, stretch.last)):
            self._compute(self._cluster.seconds_for(work))
        kind, planned, detail = stretch.event
        if kind == SEND:
            self.wait_until(self._send(TENSOR, detail, self._choice.tensor, 1, self._place))
        elif kind in (BACKWARD, END):
            self._close()
            if kind == BACKWARD:
                self._open(backward=True)
                self._place = "the loss"
        elif planned is not None:
            self._at(self.units[planned.id], kind)
        self._note()

    def _at(self, unit: UnitLayout, kind: int) -> None:
        self._place = unit.name
        if kind == ENTER:
            unit.calls += 1
            self._running.append(unit)
        elif kind == EXIT:
            unit.calls -= 1
            self._running.pop()
            self._place = self._running[-1].name if self._running else unit.name
        elif kind == GRADIENT:
            self._cache.release(unit)
            self._schedule.need(Op(REDUCE_SCATTER, unit.id))
        is_saved = self._cache.backward and not self._running
        if kind == READ or (kind == ENTER and not unit.has_inner):
            if is_saved:
                self._cache.fetch(unit)
            elif self._cache.visit_of(unit) is None:
                self._cache.fetch(unit).visit = ()

    def _optimize(self) -> None:
        self._phase, self._place, self._level = "the optimizer's step", "", Level(0, 0)
        work = self._stepping.work
        on_host = work.nbytes / self._cluster.host_gbps / 1e9
        self._temporary = 0 if self._is_apart else self._stepping.temporary
        self._note()
        self._compute(on_host if self._is_apart else self._cluster.seconds_for(work))
        self._step.seconds = self._now
        if self._is_apart:
            own = self._shards + sum(self._reduced.values())
            self._step.host_bytes = own + self._stepping.state + self._stepping.temporary

    # The schedule's driver

    def gather(self, ops: list[Op]) -> list[_Gather]:
        return [self._gather(self._together(ops))] * len(ops)

    def pack(self, ops: list[Op], parcel: list[Lease] | None, payload: Any) -> list[Lease]:
        """The staging buffers, which only a reduce of several units has."""
        lanes = self._together(ops).lanes if len(ops) > 1 else []
        return parcel or [self.pool.take(lane.staging) for lane in lanes]

    def reduce(self, ops: list[Op], parcel: list[Lease] | None, payload: Any) -> None:
        if not self._schedule.has_large_gathers_left:
            self.pool.release()
        self._advance()
        self._reduce(self._together(ops), self.pack(ops, parcel, payload))

    def _together(self, ops: list[Op]) -> UnitLayout:
        ids = tuple(op.unit for op in ops)
        if ids not in self._shared:
            first, *_, last = units = [self._planned[each] for each in ids]
            weights = [weight for unit in units for weight in unit.weights]
            joined = PlannedUnit(first.id, f"{first.name} to {last.name}", first.head, weights)
            self._shared[ids] = UnitLayout(joined, self.units[first.id].settings, False)
        return self._shared[ids]

    def abandon(self, gather: _Gather) -> None:
        gather.finish()

    def bucket_rule(self, unit: int) -> BucketRule:
        own, choice = self.units[unit], self._choice
        limit = 0 if self._near else shared_limit(own.settings.pack_below, choice.shard)
        return BucketRule(own.weighs // choice.tensor, limit)

    def agree(self, vote: Vote, op: Op | None) -> Vote:
        return vote

    # Gathers and reduces

    def _gather(self, unit: UnitLayout) -> _Gather:
        ranks, stride, slices = self._choice.shard, self._choice.tensor, self._near or 1
        each = slice_bytes(unit.layout.nbytes, slices)
        own = self._slices.pop(unit, None) if self._cache.backward else None
        leases = [self.pool.take(slices * each, weights=unit.gathered)]
        if own is not None:
            end = self._send(GATHERS, each * (slices - 1), slices, stride, unit.name)
            return _Gather(self, unit, leases, end)
        leases.append(self.pool.take(unit.layout.staging))
        ready = self._copy(unit.shards, unit.name)
        end = self._send(GATHERS, unit.layout.piece * (ranks - 1), ranks, stride, unit.name, ready)
        return _Gather(self, unit, leases, end)

    def keep_slice(self, unit: UnitLayout) -> None:
        if self._near and not self._cache.backward:
            each = slice_bytes(unit.layout.nbytes, self._near)
            self._slices[unit] = self.pool.take(each, weights=each)

    def _reduce(self, unit: UnitLayout, stagings: list[Lease]) -> None:
        ranks, leases = self._choice.shard, []
        for lane in unit.lanes:
            leases.append(self.pool.take(ranks * lane.row))
            del stagings[:1]
            leases.append(self.pool.take(lane.inbox))
        row = sum(lane.row for lane in unit.lanes)
        packing = (unit.gathered + ranks * row) / self._cluster.memory_gbps / 1e9
        self._compute(packing)
        end = self._send(REDUCES, row * (ranks - 1), ranks, self._choice.tensor, unit.name)
        stages = [REDUCES] + [REPLICAS] * (self._choice.replicate > 1) + [HOST] * self._is_apart
        self._in_flight.append(_Reduce(unit, leases, end, stages))

    def _advance(self) -> None:
        """Each reduce moves on a stage."""
        choice = self._choice
        for reduce in list(self._in_flight):
            unit = reduce.unit
            self.wait_until(reduce.end)
            total = sum(lane.stored for lane in unit.lanes)
            if reduce.stages.pop(0) == REDUCES:
                self._sum(unit)
                reduce.leases = []
            if not reduce.stages:
                self._in_flight.remove(reduce)
                self._temporary -= total
                self._reduced[unit] = total
            elif reduce.stages[0] == HOST:
                reduce.end = self._copy(total, unit.name)
            else:
                nbytes = 2 * total * (1 - 1 / choice.replicate)
                stride = choice.shard * choice.tensor
                reduce.end = self._send(REPLICAS, nbytes, choice.replicate, stride, unit.name)

    def _sum(self, unit: UnitLayout) -> None:
        for lane in unit.lanes:
            widened = lane.wide if lane.wide > lane.stored else 0
            self._temporary += lane.stored + widened
            self._note()
            self._temporary -= widened

    # Clocks

    def _compute(self, seconds: float) -> None:
        spans, name = self._step.spans, self._when()
        if spans and spans[-1][::3] == (COMPUTE, name) and spans[-1].end == self._now:
            spans[-1] = spans[-1]._replace(end=self._now + seconds)
        elif seconds:
            spans.append(Span(COMPUTE, self._now, self._now + seconds, name))
        self._now += seconds
        self._note()

    def _send(
        self, lane: str, nbytes: float, ranks: int, stride: int, name: str, ready: float = 0
    ) -> float:
        seconds = self._cluster.seconds_to_send(nbytes, ranks, stride)
        return self._queue(lane, nbytes, seconds, name, ready)

    def _copy(self, nbytes: int, name: str) -> float:
        seconds = nbytes / self._cluster.host_gbps / 1e9
        return self._queue(HOST, nbytes, seconds, name, 0) if self._is_apart else 0

    def _queue(self, lane: str, nbytes: float, seconds: float, name: str, ready: float) -> float:
        """Gathers and reduces share a process group, and so take turns."""
        wire = GATHERS if lane == REDUCES else lane
        start = max(self._now, self._busy[wire], ready)
        self._busy[wire] = start + seconds
        if nbytes:
            self._step.spans.append(Span(lane, start, start + seconds, name))
            self._step.sent[lane] += round(nbytes)
        return start + seconds

    def wait_until(self, seconds: float) -> None:
        if seconds > self._now:
            self._step.exposed += seconds - self._now
            self._now = seconds

    def _when(self) -> str:
        return f"{self._phase}, at {self._place}" if self._place else self._phase

    def _note(self) -> None:
        on_device, stepping = not self._is_apart, self._stepping
        reduced, state = on_device * sum(self._reduced.values()), on_device * stepping.state
        padded = round(reduced * self._share), round(state * self._share)
        weights, padding = self.pool.weights()
        is_stepping = not self._place
        parts = Parts(
            shards=on_device * (self._shards - self._padding) + self._whole,
            gradients=reduced
            - padded[0]
            + self._level.gradients
            + self._temporary * (not is_stepping)
            + self._whole_gradients * is_stepping,
            optimizer_state=state - padded[1] + self._temporary * is_stepping,
            gathered_weights=weights,
            communication_buffers=self.pool.nbytes - weights - padding,
            activations=self._level.activations,
            padding=on_device * self._padding + sum(padded) + padding,
        )
        self._step.moments.append(Moment(self._now, parts, self._when()))
