"""Playing a trace through the engine's own schedule, cache, layouts and pool.

Only two things are modelled here: when `AllGather` and `ReduceScatter` take their buffers, and the
clocks. A test holds the pool, and the bytes that are sent, to those of a real run.
"""

import collections
import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardwise import _options
from shardwise._comm import transport
from shardwise._comm.pool import Lease, Pool
from shardwise._comm.votes import Vote
from shardwise._engine.cache import UnshardedCache
from shardwise._engine.executor import Executor
from shardwise._parallel.expert import exchange
from shardwise._planner.bucket_sizes import BucketSizes, padding
from shardwise._planner.choice import Choice
from shardwise._planner.clusters import Cluster
from shardwise._planner.optimizer import Stepping
from shardwise._planner.outline import Outline
from shardwise._planner.trace import Level, Stretch, Trace
from shardwise._planner.twin import BACKWARD, COPY, END, ENTER, EXCHANGE, EXIT, GRADIENT, READ, SEND
from shardwise._spec import buckets
from shardwise._spec.buckets import ALL_GATHER, REDUCE_SCATTER, Op
from shardwise._weights.memory_usage import Parts
from shardwise._weights.policies import ReshardPolicy
from shardwise._weights.unit import Hold, UnitState

_STEPS = 3
"""The first learns the schedule, and the second which units stay from forward to backward."""
COMPUTE, GATHERS, REDUCES, REPLICAS, TENSOR, HOST, CONTEXT, EXPERT = LANES = (
    *("compute", "gathers", "reduces"),
    *("replicas", "tensor axis", "host", "context axis", "expert axis"),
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
    """Under either kind of offload from a GPU."""

    @functools.cached_property
    def peak(self) -> Moment:
        return max(self.moments, key=lambda each: sum(each.parts))


@dataclass
class _AllGather:
    replay: "Replay"
    unit: BucketSizes
    leases: list[Lease]
    end: float

    def finish(self) -> list[Lease]:
        self.replay.wait_until(self.end)
        self.replay.keep_slice(self.unit)
        del self.leases[1:]
        return self.leases[:1]

    def abandon(self) -> None:
        self.finish()


@dataclass
class _Reduction:
    unit: BucketSizes
    leases: list[Lease]
    end: float
    stages: list[str]


class Replay(Executor[list[Lease]]):
    """An executor that moves nothing. It owns a pool without memory, and the clocks."""

    def __init__(
        self, outline: Outline, choice: Choice, stepping: Stepping, device: str, cluster: Cluster
    ) -> None:
        super().__init__()
        self._choice, self._stepping, self._cluster = choice, stepping, cluster
        self._is_apart = choice.offload and device != "cpu"
        self._has_host = device != "cpu"
        self._near = choice.reshard_to if choice.reshard_to < choice.sharding else 0
        byte = torch.empty(1, dtype=torch.uint8, device="cpu")
        self.pool = Pool(byte.device, lambda nbytes: byte.expand(nbytes))
        backend = "gloo" if device == "cpu" else "nccl"
        self._transport = transport.choose(_options.transport_name(), backend, torch.device(device))
        self._pack_below, planned = _options.pack_below(), outline.units_on(choice.sharding)
        self.units = [
            BucketSizes(u.name, u.weights, self._transport, self._pack_below) for u in planned
        ]
        self._buckets: dict[tuple[int, ...], BucketSizes] = {
            (id,): u for id, u in enumerate(self.units)
        }
        self._states = [
            UnitState(u.id, u.name, ReshardPolicy(choice.reshard_to > 0)) for u in planned
        ]
        self._rules = dict(enumerate(map(self._rule_for, self.units)))
        heads = {unit.head for unit in planned}
        self._innermost = {u.id for u in planned if len(heads.intersection(u.head.modules())) == 1}
        self._cache = UnshardedCache(self)
        self._replicated = outline.replicated_bytes
        self._replicated_gradients = sum(
            each.nbytes for each in outline.ignored if each.requires_grad
        )
        self._shards = sum(unit.shard_bytes for unit in self.units)
        self._padding = sum(padding(unit.weights) for unit in self.units)
        gradients = sum(unit.gradient_bytes for unit in self.units)
        self._share = sum(padding(unit.trainable) for unit in self.units) / max(gradients, 1)
        """Of gradients and optimizer state, how much is padding."""
        self._slices: dict[BucketSizes, Lease] = {}
        self._exchanging: list[Lease] = []
        self._will_reduce = False

    def _rule_for(self, unit: BucketSizes) -> buckets.BucketRule:
        is_alone = self._near or unit.expert_ranks > 1
        first, route = unit.weights[0], None if is_alone else "the same for all"
        return buckets.rule_for(
            first.spec, unit.numels, first.dtype.itemsize, self._pack_below, route
        )

    def play(self, trace: Trace, microbatches: int) -> Step:
        for number in range(_STEPS):
            self._step, self._now, self._busy = (
                Step(),
                0.0,
                collections.defaultdict[str, float](float),
            )
            self._level, self._place = Level(0, 0), "the start"
            self._reduced: dict[BucketSizes, int] = {}
            self._in_flight: list[_Reduction] = []
            self._temporary = 0
            for _ in range(microbatches if number == _STEPS - 1 else 1):
                self._copied, self._on_host = 0.0, 0
                self._open(backward=False)
                for stretch in trace.stretches:
                    self._play(stretch)
            self._optimize()
        return self._step

    # The trace

    def _open(self, *, backward: bool) -> None:
        self.schedule.begin(backward, self._rules, reverse=backward)
        self._cache.is_backward = backward
        self._phase = "backward" if backward else "forward"
        self._running: list[UnitState] = []

    def _close(self) -> None:
        self.end(lambda: Vote({}, {}))
        is_backward = self._cache.is_backward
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
            self.wait_until(self._send_along(*detail))
        elif kind == EXCHANGE and planned is not None:
            self._exchange(planned.id, detail)
        elif kind == COPY:
            self._copy_input(detail)
        elif kind in (BACKWARD, END):
            self._close()
            if kind == BACKWARD:
                self._open(backward=True)
                self._place = "the loss"
        elif planned is not None:
            self._at(self._states[planned.id], kind)
        self._note()

    def _send_along(self, axis: str, nbytes: float) -> float:
        choice = self._choice
        if axis == "expert":
            seconds = self._cluster.seconds_to_exchange(
                nbytes, choice.expert_parallel, choice.tensor
            )
            return self._queue(EXPERT, nbytes, seconds, self._place, 0)
        lane, stride = {"tensor": (TENSOR, 1), "context": (CONTEXT, choice.tensor)}[axis]
        return self._send(lane, nbytes, getattr(choice, axis), stride, self._place)

    def _exchange(self, unit: int, kind: int) -> None:
        """The experts are all-gathered for each one. The kind 0 ends it.

        A backward keeps them until the reduce-scatter of their gradients has started.
        """
        if kind:
            self._place = self._place if self._running else self.units[unit].name
            self._exchanging = []
            all_gather = self.claim(Op(ALL_GATHER, unit, kind), only_serves=False)
            self.run(self.schedule.prefetch(1))
            self._exchanging = all_gather.finish()
            self._will_reduce = kind == exchange.BACKWARD and bool(self.units[unit].trainable)
        elif not self._will_reduce:
            self._exchanging = []

    def _copy_input(self, nbytes: int) -> None:
        """To the host, or back if negative. A block waits for the copy of the one before it."""
        if self._has_host:
            self.wait_until(self._copied)
            seconds = abs(nbytes) / self._cluster.host_gbps / 1e9
            self._copied = self._queue(HOST, abs(nbytes), seconds, self._place, 0)
            self._on_host += max(nbytes, 0)
            self._step.host_bytes = max(self._step.host_bytes, self._on_host)

    def _at(self, unit: UnitState, kind: int) -> None:
        self._place = unit.name
        if kind == ENTER:
            unit.holds[Hold.CALL] += 1
            self._running.append(unit)
        elif kind == EXIT:
            unit.holds[Hold.CALL] -= 1
            self._running.pop()
            self._place = self._running[-1].name if self._running else unit.name
        elif kind == GRADIENT:
            self._cache.finish_backward_of(unit)
            self.run(self.schedule.need(Op(REDUCE_SCATTER, unit.id, self.units[unit.id].mask)))
            self._exchanging = []
        is_saved = self._cache.is_backward and not self._running
        if kind == READ or (kind == ENTER and unit.id in self._innermost):
            if is_saved:
                self._cache.fetch(unit)
            elif unit.unsharded is None or unit.unsharded.outputs is None:
                self._cache.fetch(unit).outputs = ()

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
            self._step.host_bytes += own + self._stepping.state + self._stepping.temporary

    # The schedule's commands

    def start_all_gather(self, ops: list[Op]) -> list[_AllGather]:
        return [self._gather(self._bucket(ops))] * len(ops)

    def add_gradients(
        self, ops: list[Op], bucket: list[Lease] | None, gradients: Any
    ) -> list[Lease]:
        """A bucket is its staging buffers, which only one of several units has."""
        layouts = self._bucket(ops).reduce_scatters if len(ops) > 1 else ()
        return bucket or [self.pool.take(each.staging_bytes) for each in layouts]

    def start_reduce_scatter(
        self, ops: list[Op], bucket: list[Lease] | None, gradients: Any
    ) -> None:
        if not self.schedule.has_large_all_gathers_left:
            self.pool.release()
        self._advance()
        self._reduce(self._bucket(ops), self.add_gradients(ops, bucket, gradients))

    def serve(self, op: Op) -> None:
        self.claim(op, only_serves=True).abandon()

    def agree(self, vote: Vote, waiting_for: Op | None) -> Vote:
        return vote

    def _bucket(self, ops: list[Op]) -> BucketSizes:
        ids = tuple(op.unit for op in ops)
        if ids not in self._buckets:
            first, *_, last = units = [self.units[each] for each in ids]
            weights = [weight for unit in units for weight in unit.weights]
            name = f"{first.name} to {last.name}"
            self._buckets[ids] = BucketSizes(name, weights, self._transport, self._pack_below)
        return self._buckets[ids]

    # Buffers

    def _gather(self, unit: BucketSizes) -> _AllGather:
        ranks, stride = unit.ranks, self._choice.tensor * unit.expert_ranks
        slices = self._near if self._near and unit.expert_ranks == 1 else 1
        each = unit.all_gather.slice_bytes(slices)
        own = self._slices.pop(unit, None) if self._cache.is_backward else None
        leases = [self.pool.take(slices * each, weights=unit.unsharded_bytes)]
        if own is not None:
            end = self._send(GATHERS, each * (slices - 1), slices, stride, unit.name)
            return _AllGather(self, unit, leases, end)
        leases.append(self.pool.take(unit.all_gather.staging_bytes))
        ready = self._copy(unit.shard_bytes, unit.name)
        end = self._send(
            GATHERS, unit.all_gather.sent_bytes * (ranks - 1), ranks, stride, unit.name, ready
        )
        return _AllGather(self, unit, leases, end)

    def keep_slice(self, unit: BucketSizes) -> None:
        if self._near and unit.expert_ranks == 1 and not self._cache.is_backward:
            each = unit.all_gather.slice_bytes(self._near)
            self._slices[unit] = self.pool.take(each, weights=each)

    def _reduce(self, unit: BucketSizes, stagings: list[Lease]) -> None:
        ranks, stride, leases = unit.ranks, self._choice.tensor * unit.expert_ranks, []
        for layout in unit.reduce_scatters:
            leases.append(self.pool.take(ranks * layout.row_bytes))
            del stagings[:1]
            leases.append(self.pool.take(unit.inbox_rows(layout) * layout.row_bytes))
        row = unit.row_bytes
        packing = (unit.unsharded_bytes + ranks * row) / self._cluster.memory_gbps / 1e9
        self._compute(packing)
        end = self._send(REDUCES, row * (ranks - 1), ranks, stride, unit.name)
        stages = [REDUCES] + [REPLICAS] * (self._choice.replicate > 1) + [HOST] * self._is_apart
        self._in_flight.append(_Reduction(unit, leases, end, stages))

    def _advance(self) -> None:
        """Each reduction moves on a stage."""
        choice = self._choice
        for reduce in list(self._in_flight):
            unit = reduce.unit
            self.wait_until(reduce.end)
            total = unit.gradient_bytes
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
                stride = choice.sharding * choice.tensor
                reduce.end = self._send(REPLICAS, nbytes, choice.replicate, stride, unit.name)

    def _sum(self, unit: BucketSizes) -> None:
        for layout in unit.reduce_scatters:
            stored, wide = layout.stored.itemsize, max(layout.wire_dtype.itemsize, 4)
            widened = layout.row * wide if wide > stored else 0
            self._temporary += layout.row * stored + widened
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
        """All-gathers and reduce-scatters share a process group, and so take turns."""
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
        weights, around = self.pool.weights()
        is_stepping = not self._place
        parts = Parts(
            shards=on_device * (self._shards - self._padding) + self._replicated,
            gradients=reduced
            - padded[0]
            + self._level.gradients
            + self._temporary * (not is_stepping)
            + self._replicated_gradients * is_stepping,
            optimizer_state=state - padded[1] + self._temporary * is_stepping,
            gathered_weights=weights,
            communication_buffers=self.pool.nbytes - weights - around,
            activations=self._level.activations,
            padding=on_device * self._padding + sum(padded) + around,
        )
        self._step.moments.append(Moment(self._now, parts, self._when()))
