"""Letting one rank read sharded tensors alone, as it could under DDP.

Every wait for the other ranks outside a pass is an agreement, in which each says what it is doing.
If all are at the same read, they run it as a collective. If not, they send their parts to one
reader, and then try again. So a reader is served by ranks that have gone on to their next forward,
step or exit. `Standby` answers for those that wait somewhere else.

A tensor must not change while a rank has yet to read it. So the ranks also agree before an
optimizer's step, and before each run of other edits, such as one loop over the parameters.
"""

import contextlib
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise import _private
from shardwise._comm import errors, threads
from shardwise._comm.communicator import Communicator
from shardwise._comm.standby import BLOCKED, ELSEWHERE, IN_BARRIER, Standby
from shardwise._comm.votes import Vote
from shardwise._engine import transfer
from shardwise._files import checks
from shardwise._weights.holdings import Holdings, Part
from shardwise._weights.unit import ShardedWeight, UnitRegistry

TOGETHER, READ, AT_EXIT = "together", "reading", "at the end of the script"
EDIT_OTHER, EDIT_GRADIENTS, EDIT_WEIGHTS = _EDITS = ("other tensors", "gradients", "weights")
"""About to edit. If ranks are at different ones of these, the earliest in this list goes first."""
_CERTAIN = (TOGETHER, AT_EXIT, IN_BARRIER)
"""A rank that is here will neither read nor edit before the others have come too."""
_DOINGS = (READ, *_EDITS, *_CERTAIN, BLOCKED, ELSEWHERE)

_NEVER, _AFTER_ITS_READ, _LATER = range(3)
_HOPES = {READ: _AFTER_ITS_READ, BLOCKED: _LATER, ELSEWHERE: _LATER}
"""When a rank that lacks its part of a tensor may yet make it, by what it is doing."""

_SURE = 1.0
"""Seconds after which a rank that is still in a collective is not just leaving it late."""
_BRIEF, _LAG, _DROP_WAIT = 0.05, 5.0, 0.5

_ALONE = (
    "Do this on every rank, or on one rank inside `with shardwise.gathered(model{}):`, which all "
    "ranks enter."
)


class GoesAloneError(Exception):
    """Ends the agreement for a forward that no other rank has come to, and that needs none."""


class _Meeting(NamedTuple):
    verdict: Vote
    present: dict[str, int]
    """For each thing that ranks are doing, the first that does it."""
    values: list[Tensor] | None = None
    """What this rank has read alone."""


class LoneRanks:
    """Owns what this rank can serve, the standby thread, and which edits need an agreement."""

    def __init__(self, comm: Communicator, registry: UnitRegistry) -> None:
        self._comm, self._me = comm, comm.members[comm.rank]
        self.holdings = Holdings(registry, comm.device)
        self.runs: dict[tuple[str, str], set[int]] = {}
        """For each kind of edit and operation: the tensors that its current run has edited."""
        self.is_stepping = False
        self.may_go_alone: bool | None = None
        """While this rank opens a forward without gradients: whether it could run that alone."""
        self._weight_edits = self._edits = self._reads = 0
        """How many of each this rank has begun since all ranks were last together."""
        self._stood_by: set[str] = set()
        """The places from which standby threads have served this rank since then."""
        self._is_dropping_alone = False
        self._standby: Standby | None = None
        if comm.ranks > 1 and not comm.is_fake:
            self._standby = Standby(comm, self._answer, self._free_dropped)
            own = weakref.WeakMethod(self._on_drop)
            registry.on_drop = lambda *unit: (method := own()) and method(*unit)

    @property
    def is_active(self) -> bool:
        """Whether there are other ranks that this thread can reach."""
        comm = self._comm
        return self._standby is not None and not comm.watchdog.broken and not comm.thread.is_forked

    # What a rank can be doing

    def together(self, vote: Vote, what: str, phase: str, *, may_write: bool) -> Vote:
        """An agreement that needs all ranks. `may_write` says if what follows changes tensors."""
        delays, vote.union["may write"] = {IN_BARRIER: _SURE}, may_write
        if self.may_go_alone is not None:
            vote.compare("caller", self._me).lowest["may go alone"] = self.may_go_alone
        if self.may_go_alone:
            timeout = self._comm.watchdog.timeout
            delays |= {BLOCKED: min(_LAG, timeout / 4), ELSEWHERE: timeout / 2}
        meeting = self._meet(TOGETHER, vote, what, delays)
        for doing in (AT_EXIT, IN_BARRIER):
            if doing in meeting.present:
                raise RuntimeError(
                    f"The ranks went different ways: rank {meeting.present[TOGETHER]} is at "
                    f"{phase}, while rank {meeting.present[doing]} is {doing}. {_ALONE.format('')}"
                )
        holdings = self.holdings
        if meeting.verdict.union["may write"]:  # Inside `join`, ranks are at different phases.
            holdings.epoch = (holdings.epoch[0] + 1, 0)
        holdings.writes += 1
        holdings.forget_hooked()
        holdings.dropped.clear()
        holdings.kept.clear()
        self.runs.clear()
        self._weight_edits = self._edits = self._reads = 0
        self._stood_by, self._is_dropping_alone = set(), False
        return meeting.verdict

    def all_read(self, mark: int, *, is_patient: bool) -> bool:
        """Whether all ranks are at the read with this fingerprint.

        A rank that `is_patient` would lose something by being taken for alone, such as a gradient.
        """
        return self._read(mark, list, is_patient=is_patient) is None

    def read(self, request: Callable[[], list[Part]]) -> list[Tensor]:
        """The full values of these tensors, on the host. The other ranks need not ask for them."""
        values = self._read(self._me, request, is_patient=False)
        assert values is not None
        return values

    def _read(
        self, mark: int, request: Callable[[], list[Part]], *, is_patient: bool
    ) -> list[Tensor] | None:
        timeout = self._comm.watchdog.timeout
        delays = {IN_BARRIER: _BRIEF, BLOCKED: _BRIEF, ELSEWHERE: min(_LAG, timeout / 4)}
        if is_patient:
            delays = {IN_BARRIER: _SURE, BLOCKED: _SURE, ELSEWHERE: timeout / 2}
        delays |= dict.fromkeys(self._stood_by - {ELSEWHERE} if is_patient else self._stood_by, 0)
        # The rank that is furthest behind is served first, so that it can catch up with the others.
        # The first entry is set once a rank has had to let another reader go first.
        order = (False, self.holdings.epoch, self._edits, is_patient, self._reads, self._comm.rank)
        vote = Vote({"reader": order}, {}).compare("read", mark)
        meeting = self._meet(READ, vote, "the others to serve a read", delays, request)
        self._reads += 1
        if meeting.values is not None:
            self._stood_by |= meeting.present.keys() & {IN_BARRIER, BLOCKED, ELSEWHERE}
            # A rank that lags may yet make the same read.
            self.runs = {key: each for key, each in self.runs.items() if key[0] != EDIT_OTHER}
        return meeting.values

    def starts_run(self, kind: str, operation: str, target: int | None) -> bool:
        """Whether an edit needs an agreement: its operation is new, or meets a target again."""
        edited = self.runs.get((kind, operation))
        is_new = edited is None or target in edited
        if edited is None or is_new:
            edited = self.runs[kind, operation] = set()
        if target is not None:
            edited.add(target)
        return is_new

    def before_edit(self, kind: str, name: str) -> None:
        """Wait until no rank has a read to make first. Raises if only some ranks edit weights."""
        patience = self._comm.watchdog.timeout / 2
        delays = {
            IN_BARRIER: _SURE if kind == EDIT_WEIGHTS else _BRIEF,
            BLOCKED: _SURE,
            ELSEWHERE: patience,
        }
        vote = Vote(
            {"editor": (-self._weight_edits, self._me, name)} if kind == EDIT_WEIGHTS else {}, {}
        )
        self._meet(kind, vote, f"the others before {name}", delays)
        if kind != EDIT_OTHER:
            self._edits += 1
            self._weight_edits += kind == EDIT_WEIGHTS
            self.holdings.forget_hooked()

    def after_step(self) -> None:
        holdings, self.is_stepping = self.holdings, False
        holdings.epoch = (holdings.epoch[0], holdings.epoch[1] + 1)
        holdings.note_write()
        self.runs.clear()
        self._comm.timing.end_step()

    def at_exit(self) -> None:
        """Serve the other ranks until they have ended too. One that has failed leaves at once."""
        if self.is_active and not hasattr(sys, "last_value") and not self._comm.thread.is_held:
            delays = {IN_BARRIER: _SURE, BLOCKED: 10 * _SURE}
            with contextlib.suppress(RuntimeError), self._comm.thread.if_free() as is_free:
                if is_free or not self._comm.thread.is_held:
                    self._meet(AT_EXIT, Vote({}, {}), "the others to end", delays)
        standby, self._standby = self._standby, None
        if standby is not None:
            standby.stop()

    def _answer(self, place: str) -> None:
        """On the standby thread."""
        if not self.is_stepping:
            self._attempt(place, Vote({}, {}), "the others to serve a rank", {}, list)

    # The agreements

    def _meet(
        self,
        doing: str,
        vote: Vote,
        what: str,
        delays: Mapping[str, float],
        request: Callable[[], list[Part]] = list,
    ) -> _Meeting:
        """Agree until it is this rank's turn to go on."""
        is_guest = self._comm.thread.is_held_by_guest and doing != AT_EXIT
        vote.union["threads"] = 0 if doing == AT_EXIT else 1 << is_guest
        self.is_stepping, deadline = False, time.monotonic() + self._comm.watchdog.timeout
        while True:
            meeting = self._attempt(doing, vote, what, delays, request)
            if meeting.verdict.union["threads"] == 0b11:
                # A second thread on only some ranks is turned away, and the others try again.
                if is_guest:
                    raise RuntimeError(threads.BUSY)
            elif (caller := _lone_caller(meeting)) is not None:
                if caller == self._me:
                    raise GoesAloneError
            elif meeting.values is not None or _is_turn_of(doing, meeting):
                return meeting
            elif doing == TOGETHER and meeting.present.keys() & {BLOCKED, ELSEWHERE}:
                if READ not in meeting.present:  # Asking again would put off the timeout for ever.
                    delays = {IN_BARRIER: _SURE}
            elif "missing" in meeting.verdict.lowest and doing == READ:
                (hope, _), (has_waited, *order) = (
                    meeting.verdict.lowest["missing"],
                    vote.lowest["reader"],
                )
                if (
                    hope <= (_AFTER_ITS_READ if has_waited else _NEVER)
                    or time.monotonic() > deadline
                ):
                    raise _not_there(meeting.verdict)
                vote.lowest["reader"] = (has_waited or hope == _AFTER_ITS_READ, *order)
                delays = {place: max(delay, _SURE) for place, delay in delays.items()}

    def _attempt(
        self,
        doing: str,
        vote: Vote,
        what: str,
        delays: Mapping[str, float],
        request: Callable[[], list[Part]],
    ) -> _Meeting:
        own = Vote({**vote.lowest, ("doing", doing): self._me}, vote.union)
        if doing in _CERTAIN:
            own.lowest["not editing"] = (self._weight_edits, self._me, doing)
        with self._standby.calling(delays) if self._standby else contextlib.nullcontext():
            verdict = self._comm.agree(own, what)
        lowest = verdict.lowest
        present = {each: lowest["doing", each] for each in _DOINGS if ("doing", each) in lowest}
        is_mixed = verdict.union.get("threads") == 0b11
        if READ in present and not is_mixed and (len(present) > 1 or verdict.differs("read")):
            return _Meeting(verdict, present, self._serve(doing, verdict, request))
        return _Meeting(verdict, present)

    def _serve(
        self, doing: str, verdict: Vote, request: Callable[[], list[Part]]
    ) -> list[Tensor] | None:
        """Send one reader what it asks for. Returns that, on the reader."""
        comm, holdings, reader = self._comm, self.holdings, verdict.lowest["reader"][-1]
        what, vote, error = f"the others to serve rank {comm.members[reader]}", Vote({}, {}), None
        outputs: list[Tensor] = []
        with _private.hidden(), transfer.beside_training(comm, holdings):
            if comm.rank == reader:
                try:
                    own = request()
                    outputs = [_output_for(each) for each in own]
                    dtypes = [checks.dtype_name(each.dtype) for each in outputs]
                    vote.lowest["wanted"] = (holdings.epoch, [each.key for each in own], dtypes)
                except Exception as failure:
                    error = failure
            epoch, keys, dtypes = comm.agree(vote, what).lowest.get("wanted", (None, [], []))
            result = Vote({}, {})
            if keys:
                writes, found = holdings.writes, [holdings.find(key) for key in keys]
                parts = [(p, t) for p in found if p is not None and (t := p.local()) is not None]
                missing = Vote({"missing": (_HOPES.get(doing, _NEVER), self._me)}, {})
                is_here = len(parts) == len(keys) and holdings.epoch == epoch
                result = comm.agree(Vote({}, {}) if is_here else missing, what)
                if "missing" not in result.lowest:
                    typed = [(*p, checks.DTYPES[d]) for p, d in zip(parts, dtypes, strict=True)]
                    report = Vote(
                        errors.failure(transfer.run(comm, reader, typed, outputs), self._me), {}
                    )
                    result = comm.agree(report if holdings.writes == writes else missing, what)
        if comm.rank != reader:
            # If the readers all wait for each other, they give up together.
            lack, has_waited = result.lowest.get("missing"), verdict.lowest["reader"][0]
            if has_waited and lack is not None and lack[0] == _AFTER_ITS_READ:
                verdict.lowest["missing"] = lack
            return None
        if error is not None:
            raise error
        errors.raise_failure(result, "a read by one rank")
        if "missing" not in result.lowest:
            return outputs
        verdict.lowest["missing"] = result.lowest["missing"]
        return None

    # Models that other ranks still have

    def _on_drop(self, id: int, weights: list[ShardedWeight]) -> None:
        """A rank that has returned from `main()` keeps its shards for one that is still saving."""
        if not self.is_active or self._standby is None:
            return
        with contextlib.suppress(RuntimeError), _private.no_torch_function():
            if self._standby.store.add(f"dropped-{id}", 1) >= self._comm.ranks:
                return
            self.holdings.keep_dropped(id, weights)
            thread, deadline = self._comm.thread, time.monotonic() + _DROP_WAIT
            while not (self._is_dropping_alone or thread.is_held or thread.is_guest):
                self._free_dropped()
                if not self.holdings.dropped:
                    return
                self._is_dropping_alone = time.monotonic() > deadline
                time.sleep(_BRIEF / 50)

    def _free_dropped(self) -> None:
        standby = self._standby
        for id in list(self.holdings.dropped):
            if standby is None or standby.store.add(f"dropped-{id}", 0) < self._comm.ranks:
                return
            self.holdings.dropped.pop(id, None)


def _lone_caller(meeting: _Meeting) -> int | None:
    """The one rank that is at a forward without gradients, once no other has to go first.

    If several are, the ranks have uneven work, which `join` does far faster.
    """
    verdict = meeting.verdict
    if not verdict.lowest.get("may go alone") or verdict.differs("caller"):
        return None
    is_next = meeting.present.keys().isdisjoint((READ, EDIT_OTHER, EDIT_GRADIENTS))
    return verdict.lowest["least", "caller"] if is_next else None


def _is_turn_of(doing: str, meeting: _Meeting) -> bool:
    """For a rank that has not been served. It raises on all ranks if only some edit weights."""
    present, lowest = meeting.present, meeting.verdict.lowest
    if READ in present:
        return doing == READ and len(present) == 1 and not meeting.verdict.differs("read")
    first = next((each for each in _EDITS if each in present), None)
    if first == EDIT_WEIGHTS and "not editing" in lowest and doing in (first, TOGETHER):
        (begun, editor, name), (passed, other, place) = lowest["editor"], lowest["not editing"]
        if passed <= -begun:
            place = "at its next call" if place == TOGETHER else place
            raise RuntimeError(
                f"Only some ranks change the weights: rank {editor} is at {name}, while "
                f"rank {other} is {place}. Each holds only a part, so nothing was changed. "
                f"{_ALONE.format(', writeback=True')} To skip a step, skip it on all ranks."
            )
    if first is not None:
        return doing == first
    if doing == AT_EXIT:
        return len(present) == 1 or IN_BARRIER in present or BLOCKED in present
    return len(present) == 1 or AT_EXIT in present or IN_BARRIER in present


def _output_for(part: Part) -> Tensor:
    local = part.local()
    assert local is not None
    make = torch.empty if transfer.divisor_of(part) is None else torch.zeros
    return make(part.shape, dtype=local.dtype, device="cpu")


def _not_there(verdict: Vote) -> RuntimeError:
    return RuntimeError(
        f"A rank reads a sharded tensor alone, and rank {verdict.lowest['missing'][1]} does not "
        "have its part of it. That rank has changed or freed the tensor already, never made it, or "
        "has put other values into it. Read it before the other ranks edit it, or on every rank. "
        "For a copy or values of one rank's own, start from `.full_tensor()`, or from a plain "
        "tensor such as `torch.zeros(weight.shape)`."
    )
