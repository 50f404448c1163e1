"""One forward or one backward of all ranks: opening it, serving its schedule, closing it."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardwise import _private
from shardwise._comm.communicator import Communicator
from shardwise._comm.votes import Vote
from shardwise._engine import agreement
from shardwise._engine.agreement import BACKWARD, FORWARD, LEAVE, Agreements, BackwardError
from shardwise._engine.all_gather import Portion
from shardwise._engine.cache import UnshardedCache
from shardwise._engine.gradients import Contribution, Gradients, deliver
from shardwise._engine.reduce_scatter import ReduceScatter
from shardwise._engine.schedule import Schedule
from shardwise._spec.buckets import ALL_GATHER, REDUCE_SCATTER, BucketRule, Op, digest
from shardwise._weights import aliases
from shardwise._weights.unit import ShardedWeight, Unit, UnitRegistry, mask_of
from shardwise._weights.unsharded import Edits
from shardwise._weights.write_back import low_precision_edit, write_back

_REMEMBERED = 8
"""How many forwards, and backwards since, tell one kind of backward from another."""


@dataclass(eq=False)
class Pass:
    phase: str
    kind: int
    units: dict[int, Unit]
    rules: dict[int, BucketRule]
    task: int = _private.NO_TASK
    """Autograd's id for a backward."""
    is_served: bool = False
    """Whether some rank is at the end of a join."""
    with_grad: bool = False
    accumulates: bool = False
    captures: bool = False
    """Whether `autograd.grad` has asked for a weight's gradient."""
    results: dict[ShardedWeight, Tensor] = field(default_factory=dict)
    """After the close: mean gradients that have yet to be handed over."""
    graphs: dict[ShardedWeight, list[Tensor]] = field(default_factory=dict)
    """Under `create_graph`: this rank's own gradients, which later derivatives flow into."""


class Passes:
    """Drives the schedule. `changed` is called when a pass has opened or closed."""

    def __init__(
        self, comm: Communicator, registry: UnitRegistry, changed: Callable[[], None]
    ) -> None:
        self.comm = comm
        self.agreements = Agreements(comm, registry)
        self.schedule = Schedule(self)
        self.gradients = Gradients()
        self.cache = UnshardedCache(self.schedule)
        self.current: Pass | None = None
        self.observers: list[Callable[[str], None]] = []
        self.backward_count = 0
        """Of all backwards so far, those that this rank only served included."""
        self._changed = changed
        self._settled: Pass | None = None
        self._forwards: tuple[int, ...] = ()
        self._backwards = 0
        self._lock = threading.RLock()
        """A backward that is started below `torch.autograd` has a thread for each device."""

    def observe(self, when: str = "") -> None:
        for observer in self.observers:
            phase = "backward" if self.cache.backward else "forward"
            observer(when or f"{phase}, at {self.cache.place}")

    # The schedule's driver

    def gather(self, ops: list[Op]) -> list[Portion]:
        units = [self._unit(op.unit) for op in ops]
        self.observe()
        return self.cache.slices.gather(units).portions(units)

    def pack(
        self, ops: list[Op], parcel: ReduceScatter | None, given: Contribution | None
    ) -> ReduceScatter:
        if parcel is None:
            weights = [weight for op in ops for weight in self._unit(op.unit).selected(op.mask)]
            parcel = ReduceScatter(weights, wide=ops[0].wide)
        if given is not None:
            parcel.put(given.grads, direct=given.direct)
        return parcel

    def reduce(
        self, ops: list[Op], parcel: ReduceScatter | None, given: Contribution | None
    ) -> None:
        self.observe()
        if not self.schedule.has_large_gathers_left:
            self.comm.pool.release()
        self.gradients.make_way(self._unit(ops[0].unit))
        self.gradients.start(self.pack(ops, parcel, given))

    def abandon(self, portion: Portion) -> None:
        portion.gather.abandon()

    def bucket_rule(self, unit: int) -> BucketRule:
        assert self.current is not None
        return self.current.rules[self._unit(unit).id]

    def agree(self, vote: Vote, op: Op | None) -> Vote:
        assert self.current is not None
        what = f"the others to finish {self.current.phase}, after {self.cache.place}"
        if op is not None:
            noun = "gather" if op.verb == ALL_GATHER else "gradients"
            what = f"the {noun} of {self._unit(op.unit).name}"
        return self.comm.agree(vote, what)

    def _unit(self, id: int) -> Unit:
        assert self.current is not None
        if id not in self.current.units:
            raise RuntimeError(
                "This sharded model does not exist on all ranks. Every rank must make each "
                "copy.deepcopy of a sharded model, and keep it for as long as any rank calls it."
            )
        return self.current.units[id]

    # Opening

    def agree_on(
        self,
        phase: str,
        vote: Vote | None = None,
        error: BaseException | None = None,
        *,
        checks_drift: bool = True,
    ) -> Vote:
        """A round outside any pass, before something that all ranks do in the same way."""
        with self.agreements.owner.held():
            self.interrupt()
            verdict, _, dead = self.agreements.agree(phase, vote, error, checks_drift=checks_drift)
            self.schedule.forget(dead)
        return verdict

    def open(self, phase: str, kind: int | None, error: BaseException | None = None) -> Pass | None:
        """Returns `None` if no rank has any work, which is how a `join` ends."""
        owner = self.agreements.owner
        with owner.held():
            current = self._open(phase, kind, error)
            if current is not None:
                owner.acquire()  # Until the pass closes.
                aliases.watchers.add(self)
        return current

    def _open(self, phase: str, kind: int | None, error: BaseException | None) -> Pass | None:
        self.interrupt()
        self.observe("the loss" if phase == BACKWARD else "what came before a forward")
        vote = Vote({} if kind is None else {"kind": (kind, phase != FORWARD)}, {})
        vote.union["keeps"] = phase == FORWARD and torch.is_grad_enabled()
        vote.union["lacking"] = ~self.cache.slices.held()
        alive = self.agreements.registry.alive()
        rules = {id: unit.bucket_rule() for id, unit in alive.items() if unit.weights}
        own = digest(rules)
        vote.lowest.update({"least cargo": own, "most cargo": -own})
        place = f", in {self.cache.place}" if phase in (FORWARD, BACKWARD) else ""
        verdict, units, dead = self.agreements.agree(phase, vote, error, place)
        if dead:
            self.schedule.forget(dead)
        if "kind" not in verdict.lowest or error is not None:
            return None
        kind, reverse = verdict.lowest["kind"]
        if verdict.lowest["least cargo"] != -verdict.lowest["most cargo"]:
            # A rank has settings of its own, such as a hook. Units that travel alone still pair up.
            rules = {id: BucketRule(bucket_rule.nbytes) for id, bucket_rule in rules.items()}
        is_served = ("phase", LEAVE) in verdict.lowest
        self.current = Pass(phase, kind, units, rules, is_served=is_served)
        self.backward_count += ("phase", BACKWARD) in verdict.lowest
        self.schedule.begin(kind, reverse=reverse)
        self.cache.backward = phase == BACKWARD
        self.gradients.is_flushing = phase not in (FORWARD, BACKWARD, LEAVE)
        usable = ~verdict.union["lacking"] if reverse else 0
        self.cache.slices.begin(keeps=bool(verdict.union["keeps"]), usable=usable)
        self._changed()
        return self.current

    def open_forward(self, kind: int) -> None:
        with self.agreements.owner.held():
            lost = self.cache.expire_kept_weights()
            current = self.open(FORWARD, kind, lost)
        if lost is not None:
            raise lost
        assert current is not None
        current.with_grad = torch.is_grad_enabled()
        if current.with_grad:
            before = () if self._backwards else self._forwards
            self._forwards, self._backwards = (*before, kind)[-_REMEMBERED:], 0

    def open_backward(self) -> Pass:
        """The pass of the running backward, which ends when autograd is done with it."""
        with self._lock:
            if self.current is not None and self.current.phase == BACKWARD:
                return self.current
            syncs = all(unit.settings.sync for unit in self.agreements.registry.alive().values())
            current = self.open(BACKWARD, hash((self._forwards, self._backwards, syncs)))
            assert current is not None
            self.agreements.owner.start_step()
            self._backwards = min(self._backwards + 1, _REMEMBERED)
            current.task = _private.current_task()
            _private.after_backward(_Ending(self, current))
            return current

    # Gradients

    def contribute(
        self, unit: Unit, mask: int, grads: Mapping[ShardedWeight, Tensor], *, direct: bool
    ) -> None:
        """Contribute full gradients, with any of the unit's that were waiting for a reduce."""
        waiting = self.gradients.deferred(unit) if direct else {}
        grads = dict(grads)
        for weight, part in waiting.items():
            part = part.to(self.comm.device)
            grads[weight] = part.add_(grads[weight]) if weight in grads else part
            weight.shard.grad = None
        op = Op(REDUCE_SCATTER, unit.id, mask | mask_of(waiting), bool(waiting))
        self.schedule.need(op, Contribution(grads, direct))

    def flush(self, phase: str) -> None:
        """Reduce the gradients that are still unreduced. All ranks call this."""
        current = self.open(phase, 1)
        assert current is not None
        with _private.hidden():
            self._reduce_waiting()
        self.close()

    def _reduce_waiting(self) -> None:
        """A flush takes all of them, and a backward those of the units that sync."""
        assert self.current is not None
        # Not those of a model that other ranks have dropped, and this one has yet to collect.
        takes_all, live = self.gradients.is_flushing, self.current.units
        for unit in self.gradients.deferring_units():
            if unit.id in live and (takes_all or unit.settings.sync):
                self.contribute(unit, 0, {}, direct=True)
        for unit in dict.fromkeys(weight.unit for weight in self.gradients.unshared()):
            # A reduce that another rank has asked for meanwhile may have taken them.
            mask = mask_of(weight for weight in self.gradients.unshared() if weight.unit is unit)
            syncs = unit.settings.sync and unit.settings.sync_replicas
            if mask and unit.id in live and (takes_all or syncs):
                self.contribute(unit, mask, {}, direct=True)

    def leave_join(self, error: BaseException | None) -> None:
        """Serve the ranks that still have work."""
        if error is None or not self.agreements.join_is_abandoned:
            while self.open(LEAVE, None, error) is not None:
                self.close()

    # Closing

    def settle(self) -> Pass | None:
        """Close the running backward's pass, unless this backward is inside another."""
        task = _private.current_task()
        if self.current is not None and self.current.task == task:
            self._settled = self.current
            self.close()
        return self._settled if self._settled and self._settled.task == task else None

    def interrupt(self) -> None:
        """Close a pass that is still open: that of a method which goes on to train, say."""
        with self._lock:
            if self.current is None:
                return
            if self.current.phase != BACKWARD:
                self.close()
            elif _private.current_task() == _private.NO_TASK:
                self.close(BackwardError(_BACKWARD_FAILED))
            else:
                raise RuntimeError(
                    "Gradients are not complete until backward has ended. Clip, step or gather "
                    "after backward, or in a hook from register_post_accumulate_grad_hook."
                )

    def close(self, error: BaseException | None = None) -> None:
        """Serve the other ranks until all are done. With an `error`, they all raise."""
        current = self.current
        assert current is not None
        watchdog = self.comm.watchdog
        try:
            if not isinstance(error, Exception | None) and self.comm.ranks > 1:
                watchdog.broken = (
                    watchdog.broken or f"{type(error).__name__} during {current.phase}."
                )
            if error is not None and watchdog.broken:
                return
            with _private.hidden():
                self._finish(current, error)
        finally:
            self.observe()
            self.current = None
            self.cache.end_pass(backward_follows=current.with_grad and error is None)
            self.comm.pool.age()
            if current.phase != FORWARD and not watchdog.broken:  # Else messages may be under way.
                self.comm.pool.release()
            self._changed()
            aliases.watchers.discard(self)
            self.agreements.owner.release()
        if current.phase != BACKWARD:
            deliver(current.results)

    def _finish(self, current: Pass, error: BaseException | None) -> None:
        edits, own = self.cache.all_edits(), None
        if error is None:
            try:
                self._complete(current, edits)
            except Exception as failure:
                if self.comm.watchdog.broken:  # No round can tell the others.
                    raise
                own = error = failure
        try:
            if error is not None:
                self.schedule.disown()
                self.gradients.disown()
            verdict = self.schedule.end(lambda: self._report(current, edits, error))
            for host in {unit.settings.host for unit in current.units.values()}:
                if host is not None:
                    host.finish_uploads()
            mixed = verdict.union["captures"] and verdict.union["accumulates"]
            if not mixed and "failure" not in verdict.lowest:
                self._keep(current, edits, verdict)
                return
            self.gradients.abandon()
            # Which gradients have arrived differs between ranks, and so what `zero_grad` clears.
            for weight in (each for unit in current.units.values() for each in unit.weights):
                weight.cleared_at = self.backward_count
        except BaseException as second:
            self.comm.watchdog.broken = self.comm.watchdog.broken or str(second)
            raise
        if current.is_served:
            # A rank that only serves cannot skip the batch as the others might.
            self.agreements.abandon_join()
        if own is not None:
            raise own
        if error is None:
            agreement.raise_failure(verdict, current.phase)
            raise RuntimeError(
                "Some ranks called autograd.grad for a sharded parameter and others did not. "
                "Its result is the mean over ranks, so all must call it, outside join()."
            )

    def _complete(self, current: Pass, edits: Edits) -> None:
        """This rank's last work, before the round in which the others would hear of its error."""
        if edits.refused is not None:
            raise RuntimeError(
                f"{edits.refused.name}: a leaf Variable that requires grad is being used in an "
                "in-place operation. Edit it under torch.no_grad()."
            )
        for weight in (each for each in edits if each.is_rounded):
            raise RuntimeError(
                f"{weight.name} is edited in the forward, which would store its 8-bit values. "
                "Edit it between steps, or leave out gather_dtype."
            )
        for weight in (each for each in edits if each.is_cast_down):
            raise low_precision_edit(weight)
        if current.accumulates:
            self._reduce_waiting()
        self.schedule.drain()
        if current.phase == BACKWARD:
            self.comm.pool.release()
        self.gradients.land_alone()

    def _keep(self, current: Pass, edits: Edits, verdict: Vote) -> None:
        current.captures = bool(verdict.union["captures"])
        current.results = self.gradients.close(verdict.union, current.units)
        for key in sorted(key for key in verdict.union if key[0] == "edited"):
            unit = current.units[key[1]]
            for weight in unit.selected(verdict.union[key]):
                write_back(weight, edits.get(weight), weight.dtype)
            self.cache.drop(unit)
        torch.autograd.graph.increment_version([weight.shard for weight in edits.tracked])

    def _report(self, current: Pass, edits: Edits, error: BaseException | None) -> Vote:
        union = self.gradients.report()
        union["captures"] = current.captures
        union["accumulates"] = current.accumulates or current.phase != BACKWARD
        for weight in edits:
            key = ("edited", weight.unit.id)
            union[key] = union.get(key, 0) | 1 << weight.index
        return Vote(agreement.failure(error), union)

    def end_backward(self, current: Pass, *, failed: bool) -> None:
        with self._lock:
            if self._settled is current:
                self._settled = None
            if self.current is current:
                self.close(BackwardError(_BACKWARD_FAILED) if failed else None)
        if failed:
            return
        if current.captures and current.results:
            raise RuntimeError(
                f"autograd.grad cannot return the gradient of {next(iter(current.results)).name} "
                "on this rank, whose output used no weight of that model. Use backward()."
            )
        deliver(current.results)


_BACKWARD_FAILED = "Its backward raised, perhaps because it ran out of memory: see its log."


class _Ending:
    """Autograd calls this when a backward succeeds, and only frees it when one fails."""

    def __init__(self, passes: Passes, current: Pass) -> None:
        self._passes, self._current = passes, current

    @_private.opaque
    def __call__(self) -> None:
        self._passes.end_backward(self._current, failed=False)

    @_private.opaque
    def __del__(self) -> None:
        self._passes.end_backward(self._current, failed=True)
