"""A *pass* is one forward or one backward of all ranks. This opens and closes them."""

import threading
import time
import zlib
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardwise import _private
from shardwise._comm import errors, signals
from shardwise._comm.communicator import Communicator
from shardwise._comm.errors import BackwardError
from shardwise._comm.votes import Vote
from shardwise._engine.agreement import BACKWARD, END_OF_JOIN, FORWARD, MODEL_PHASES, Agreements
from shardwise._engine.cache import UnshardedCache
from shardwise._engine.collectives import Collectives
from shardwise._spec import buckets
from shardwise._weights import aliases, grads
from shardwise._weights.unit import ShardedWeight, UnitRegistry

_NOUNS = {FORWARD: "forward", BACKWARD: "backward"}
_FLUSH_KIND = 1
_REMEMBERED = 8
"""How many forwards, and backwards since, tell one kind of backward from another."""


@dataclass(eq=False)
class Pass:
    phase: str
    kind: int
    """Passes of one kind are expected to need the same collectives."""
    has_joined_ranks: bool
    """Whether some rank is at the end of a `join`, and only serves the others."""
    with_grad: bool = False
    room: int = 0
    """The bytes of unsharded weights that every rank which generates can keep."""
    task: int = _private.NO_TASK
    """Autograd's id of the backward."""
    accumulates: bool = False
    """Whether a gradient is on its way into `.grad`."""
    captures: bool = False
    """Whether `autograd.grad` has asked for a weight's gradient."""
    results: dict[ShardedWeight, Tensor] = field(default_factory=dict)
    """After the close, the reduced gradients that have yet to be handed over."""
    graphs: dict[ShardedWeight, list[Tensor]] = field(default_factory=dict)
    """Under `create_graph`, this rank's own gradients, which later derivatives flow into."""
    tokens: dict[ShardedWeight, Tensor] = field(default_factory=dict)
    """The output of each weight's `GradSink`."""
    calls: set[int] = field(default_factory=set)
    """The keys of the calls since the schedule last began. One that repeats starts a loop's lap."""
    meetings: int = 0
    """How often the ranks have met in this backward, for a collective outside the schedule."""
    opened_at: float = field(default_factory=time.monotonic)


class Passes:
    """Owns the open pass, if there is one.

    A pass opens and closes with an agreement. A rank that raises in between still issues the rest
    of the schedule, with zeros for its gradients. So all ranks raise at the close, and can go on.
    """

    def __init__(self, comm: Communicator, registry: UnitRegistry) -> None:
        self.comm, self._registry = comm, registry
        self.agreements = Agreements(comm, registry)
        self.collectives = Collectives(comm)
        self.gradients = self.collectives.gradients
        self.cache = UnshardedCache(self.collectives)
        self.current: Pass | None = None
        self.backward_count = 0
        """How many backwards there have been, with those that this rank only served."""
        self._closed_early: Pass | None = None
        self._forwards: tuple[int, ...] = ()
        self._backwards = 0
        self._lock = threading.RLock()
        """A backward that is started below `torch.autograd` has a thread for each device."""

    def agree_on(
        self,
        phase: str,
        vote: Vote | None = None,
        error: BaseException | None = None,
        *,
        checks_drift: bool = True,
    ) -> Vote:
        """An agreement outside any pass, before something that all ranks do in the same way."""
        with self.comm.thread.held():
            self.interrupt()
            return self.agreements.agree(phase, vote, error, checks_drift=checks_drift)[0]

    # Opening

    def open_forward(self, kind: int, room: int | None = None) -> Pass:
        with self.comm.thread.held():
            lost_edit = self.cache.edits.expire_outlived()
            current = self._open(FORWARD, kind, lost_edit, room)
        if lost_edit is not None:
            raise lost_edit
        assert current is not None
        current.with_grad = torch.is_grad_enabled()
        if current.with_grad:
            before = () if self._backwards else self._forwards
            self._forwards, self._backwards = (*before, kind)[-_REMEMBERED:], 0
        return current

    def open_backward(self, origin: int = 0) -> Pass:
        """The pass of the running backward, which ends when autograd is done with it.

        `origin` says where it begins. That tells apart the backwards of a pipeline's stages, which
        do not follow from the forwards before them.
        """
        with self._lock:
            if self.current is not None and self.current.phase == BACKWARD:
                return self.current
            syncs = all(unit.grad_policy.reduce_scatter for unit in self._registry.alive().values())
            kind = hash((self._forwards, self._backwards, syncs))
            if part := _private.pipelines_backward():
                # Which units are still unsharded depends on what the schedule ran before.
                here = (id for id, unit in self._registry.alive().items() if unit.unsharded)
                kind = hash((origin, zlib.crc32(part.encode()), syncs, *here))
            current = self._open(BACKWARD, kind)
            assert current is not None
            self.comm.thread.start_step()
            self._backwards = min(self._backwards + 1, _REMEMBERED)
            current.task = _private.current_task()
            _private.after_backward(_EndOfBackward(self, current))
            return current

    def meet_in_backward(self, mark: int, name: str) -> None:
        """Before a collective outside the schedule: check that all ranks are at the one `mark`.

        Until they are, this rank serves those that still run layers. No pass opens if none does.
        """
        own = Vote({}, {"meets": True}).compare("mark", mark)
        with self._lock:
            current, verdict = self.current, own
            if current is None and not self.agreements.in_join:
                verdict = self.agree_on(BACKWARD, own, checks_drift=False)
                current = self.open_backward() if "kind" in verdict.lowest else None
            if current is not None and current.phase == BACKWARD:
                current.meetings += 1
                kind = hash((current.kind, current.meetings))
                with _private.hidden():
                    verdict = self.collectives.run(self.collectives.schedule.meet(kind, own))
        errors.raise_failure(verdict, BACKWARD)
        if verdict.differs("mark") or verdict.union.get("ends"):
            raise RuntimeError(
                f"The ranks went different ways: this backward reaches a use of {name} outside "
                "the model, and another rank's does not. Let each rank's loss include it, if only "
                "multiplied by zero, or move that computation into the model's forward."
            )

    def flush(self, phase: str, *, takes_all: bool = True) -> None:
        """Reduce the gradients that were put off, in a pass of its own. All ranks call this.

        Unless it `takes_all`, it leaves those of units whose gradient sync is still off.
        """
        syncing = [id for id, e in self._registry.alive().items() if e.grad_policy.reduce_scatter]
        self._open(phase, _FLUSH_KIND if takes_all else hash(tuple(syncing)))
        self.gradients.is_flushing = takes_all
        with _private.hidden():
            self.collectives.reduce_deferred()
        self.close()

    def leave_join(self, error: BaseException | None) -> None:
        """Serve the passes of the ranks that still have work."""
        if error is None or not self.agreements.join_is_abandoned:
            while self._open(END_OF_JOIN, None, error) is not None:
                self.close()

    def _open(
        self,
        phase: str,
        kind: int | None,
        error: BaseException | None = None,
        room: int | None = None,
    ) -> Pass | None:
        """Returns `None` after an error, or if no rank has any work, which is how a `join` ends."""
        collectives = self.collectives
        with self.comm.thread.held():
            self.interrupt()
            collectives.observe("the loss" if phase == BACKWARD else "what came before a forward")
            rules = {id: e.bucket_rule() for id, e in self._registry.alive().items() if e.weights}
            vote = Vote({}, {}).compare("rules", buckets.digest(rules))
            if kind is not None:
                vote.lowest["kind"] = (kind, phase != FORWARD)
            if room is not None:
                vote.lowest["room"] = room
            vote.union["keeps slices"] = phase == FORWARD and torch.is_grad_enabled()
            vote.union["lacks slices"] = ~collectives.slices.current()
            if phase == BACKWARD:
                vote.union.update(self.gradients.propose(self._registry.alive()))
                vote.lowest["waited"] = (self.comm.timing.last_wait, self.comm.rank)
            place = f", in {collectives.place}" if phase in (FORWARD, BACKWARD) else ""
            verdict, units = self.agreements.agree(phase, vote, error, place)
            if "kind" not in verdict.lowest or error is not None:
                return None
            if "meets" in verdict.union:  # Those ranks have yet to vote on the pass.
                verdict, units = self.agreements.agree(phase, vote, error, place)

            if "waited" in verdict.lowest and self.comm.timing.steps:
                self.comm.timing.slowest = self.comm.members[verdict.lowest["waited"][1]]
            agreed_kind, reverse = verdict.lowest["kind"]
            rules = {id: rule for id, rule in rules.items() if id in units}
            if verdict.differs("rules"):
                # A rank has a `GradientPolicy` of its own. Units that are sent alone still pair up.
                rules = {id: buckets.BucketRule(rule.nbytes) for id, rule in rules.items()}
            collectives.schedule.begin(agreed_kind, rules, reverse=reverse)
            usable = ~verdict.union["lacks slices"] if reverse else 0
            collectives.slices.begin(keeps_new=bool(verdict.union["keeps slices"]), usable=usable)
            collectives.units, collectives.has_failed = units, False
            collectives.phase = _NOUNS.get(phase, f"pass for {phase}")
            self.cache.is_backward = phase == BACKWARD
            self.gradients.open(verdict.union, units)
            self.gradients.is_flushing = phase not in MODEL_PHASES
            self.backward_count += ("phase", BACKWARD) in verdict.lowest
            self.current = Pass(phase, agreed_kind, ("phase", END_OF_JOIN) in verdict.lowest)
            self.current.room = verdict.lowest.get("room", 0)
            self.comm.thread.acquire()  # Until the pass closes.
            aliases.watchers.add(self)
            return self.current

    # Closing

    def close_backward_early(self) -> Pass | None:
        """So that autograd can get the reduced gradients. Not from a backward inside another."""
        task = _private.current_task()
        if self.current is not None and self.current.task == task:
            self._closed_early = self.current
            self.close()
            self.agreements.lone.holdings.note_write()
        closed = self._closed_early
        return closed if closed is not None and closed.task == task else None

    def end_backward(self, current: Pass, *, failed: bool) -> None:
        with self._lock:
            if self._closed_early is current:
                self._closed_early = None
            if self.current is current:
                self.close(BackwardError() if failed else None)
        if failed:
            return
        if current.captures and current.results:
            raise RuntimeError(
                f"autograd.grad cannot return the gradient of {next(iter(current.results)).name} "
                "on this rank, whose output used no weight of that model. Use backward()."
            )
        self._deliver(current)

    def _deliver(self, current: Pass) -> None:
        grads.deliver(current.results)
        self.agreements.lone.holdings.note_write()

    def interrupt(self) -> None:
        """Close a pass that is still open, such as that of a method which goes on to train."""
        with self._lock:
            if self.current is None:
                return
            if self.current.phase != BACKWARD:
                self.close()
            elif _private.current_task() == _private.NO_TASK:
                self.close(BackwardError())
            else:
                raise RuntimeError(
                    "Gradients are not complete until backward has ended. Clip, step or gather "
                    "after backward, or in a hook from register_post_accumulate_grad_hook."
                )

    def close(self, error: BaseException | None = None) -> None:
        """Serve the other ranks until all are done. With an `error`, they all raise."""
        current, watchdog = self.current, self.comm.watchdog
        assert current is not None
        try:
            if not isinstance(error, Exception | None) and self.comm.ranks > 1:
                watchdog.broken = (
                    watchdog.broken or f"{type(error).__name__} during {current.phase}."
                )
            if error is not None and self.comm.ranks > 1 and signals.since(current.opened_at):
                # A handler may have raised between any two lines, so the schedule cannot go on.
                watchdog.broken = watchdog.broken or f"A signal interrupted {current.phase}."
            if error is not None and watchdog.broken:
                return
            with _private.hidden():
                self._finish(current, error)
        finally:
            self.collectives.observe()
            self.collectives.serving_error = None
            self.current, self.collectives.units, current.tokens = None, {}, {}
            self.collectives.slices.begin(keeps_new=False, usable=0)
            self.cache.end_pass(backward_follows=current.with_grad and error is None)
            self.comm.pool.age()
            # After a timeout, collectives may still be writing to the buffers.
            if current.phase != FORWARD and not watchdog.broken:
                self.comm.pool.release()
            aliases.watchers.discard(self)
            self.comm.thread.release()
        if current.phase != BACKWARD:
            self._deliver(current)

    def _finish(self, current: Pass, error: BaseException | None) -> None:
        self.cache.edits.collect_all()
        late_error = None
        if error is None:
            try:
                self._finish_own_work(current)
            except Exception as failure:
                if self.comm.watchdog.broken:  # No agreement can tell the others.
                    raise
                late_error = error = failure
        try:
            verdict = self._finish_together(current, error)
        except BaseException as failure:
            self.comm.watchdog.broken = self.comm.watchdog.broken or str(failure)
            raise
        if verdict is None:
            return
        if (
            current.has_joined_ranks
        ):  # A rank that only serves cannot skip the batch as the others might.
            self.agreements.abandon_join()
        if late_error is not None:
            raise late_error
        if error is None:
            errors.raise_failure(verdict, current.phase)
            raise RuntimeError(
                "Some ranks called autograd.grad for a sharded parameter and others did not. "
                "Its result is the mean over ranks, so all must call it, outside join()."
            )

    def _finish_own_work(self, current: Pass) -> None:
        """All that may fail on this rank alone, before the agreement that would tell the others."""
        self.cache.edits.check()
        if current.accumulates:
            self.collectives.reduce_deferred()
        self.collectives.run(self.collectives.schedule.drain())
        if current.phase == BACKWARD:
            self.comm.pool.release()
        self.gradients.finish_those_without_all_reduce()

    def _finish_together(self, current: Pass, error: BaseException | None) -> Vote | None:
        """Keep the pass's gradients and edits. If the ranks must give it up, returns their vote."""
        collectives, edits, units = self.collectives, self.cache.edits, self.collectives.units

        def report() -> Vote:
            union = self.gradients.report() | edits.report()
            union["captures"] = current.captures
            union["accumulates"] = current.accumulates or current.phase != BACKWARD
            return Vote(errors.failure(error or collectives.serving_error), union)

        if error is not None:
            collectives.stop_writing_grads()
        verdict = collectives.end(report)
        for offloader in {unit.mesh.offloader for unit in units.values()}:
            if offloader is not None:
                offloader.finish_uploads()
        is_mixed = verdict.union["captures"] and verdict.union["accumulates"]
        if is_mixed or "failure" in verdict.lowest:
            self.gradients.abandon()
            # Which gradients have arrived differs between ranks, and so what `zero_grad` clears.
            for weight in (each for unit in units.values() for each in unit.weights):
                weight.cleared_at = self.backward_count
            return verdict
        current.captures = bool(verdict.union["captures"])
        hooked = self.gradients.hooked
        current.results = self.gradients.close(verdict.union, units)
        if hooked and self.agreements.lone.is_active:
            for_hooks = {w: each for w, each in current.results.items() if w in hooked}
            self.agreements.lone.holdings.note_hooked(for_hooks)
        for unit in edits.write_back(verdict.union, units):
            self.cache.drop(unit)
            collectives.slices.kept.pop(unit, None)
        return None


class _EndOfBackward:
    """Autograd calls this when a backward succeeds, and only frees it when one fails."""

    def __init__(self, passes: Passes, current: Pass) -> None:
        self._passes, self._current = passes, current

    @_private.opaque
    def __call__(self) -> None:
        self._passes.end_backward(self._current, failed=False)

    @_private.opaque
    def __del__(self) -> None:
        self._passes.end_backward(self._current, failed=True)
