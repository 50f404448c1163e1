"""The round that opens everything the ranks do together, and errors that reach all ranks."""

import functools
import sys
from typing import Any

import torch
import torch.distributed as dist

from shardwise._comm.communicator import Communicator
from shardwise._comm.threads import BUSY, ThreadOwner
from shardwise._comm.votes import Vote
from shardwise._weights import drift, master_weights
from shardwise._weights.unit import Unit, UnitRegistry

FORWARD, BACKWARD, LEAVE = "a forward", "a backward", "the end of join()"


def failure(error: BaseException | None, rank: int | None = None) -> dict[Any, Any]:
    """The part of a vote that tells the others of this rank's error."""
    if error is None:
        return {}
    kind = type(error)
    text = f"{kind.__name__}: {error}"[:2000]
    rank = dist.get_rank() if rank is None else rank
    return {"failure": (rank, kind.__module__, kind.__qualname__, text)}


def raise_failure(verdict: Vote, during: str) -> None:
    """Raise another rank's error here, so that an `except` for it takes all ranks the same way."""
    if "failure" not in verdict.lowest:
        return
    rank, module, name, text = verdict.lowest["failure"]
    kind = functools.reduce(
        lambda at, part: getattr(at, part, None), name.split("."), sys.modules.get(module)
    )
    bases: tuple[type, ...] = (RuntimeError,)
    if isinstance(kind, type) and issubclass(kind, Exception) and kind not in _NOT_ECHOED:
        bases = (kind,) if issubclass(kind, RuntimeError) else (kind, RuntimeError)
    plain = {"__init__": BaseException.__init__, "__str__": BaseException.__str__}
    message = f"Rank {rank} failed during {during}, so all ranks give it up. {text}"
    try:
        error = type("RankError", bases, {"__module__": "shardwise", **plain})(message)
    except TypeError:
        error = RuntimeError(message)
    raise error


_NOT_ECHOED = (Exception, StopIteration)


class BackwardError(torch.OutOfMemoryError):
    """Stands for an error in backward, which autograd shows only to its own caller.

    The one such error that loops catch and survive is running out of memory.
    """


def capture_error(device: torch.device, phase: str) -> RuntimeError | None:
    """A replay would repeat the kernels without the host's work, on memory that has moved."""
    module = torch.get_device_module(device)
    if not getattr(module, "is_current_stream_capturing", bool)():
        return None
    return RuntimeError(
        f"A CUDA graph is being captured around {phase} of a sharded model, whose gathered weights "
        "and gradients lie at other addresses in each step. Run it outside the capture."
    )


class Agreements:
    def __init__(self, comm: Communicator, registry: UnitRegistry) -> None:
        self._comm = comm
        self.registry = registry
        self.owner = ThreadOwner()
        self.joined = False
        self.join_is_abandoned = False

    def abandon_join(self) -> None:
        """After an error that all ranks have heard of, the join has no more rounds."""
        self.join_is_abandoned = self.joined

    def refuse_in_join(self, phase: str) -> None:
        if self.joined:
            raise RuntimeError(
                f"{phase} cannot be called inside shardwise.join(), where ranks may have "
                "different amounts of work. Call it on every rank, after leaving join()."
            )

    def agree(
        self,
        phase: str,
        vote: Vote | None = None,
        error: BaseException | None = None,
        place: str = "",
        *,
        checks_drift: bool = True,
    ) -> tuple[Vote, dict[int, Unit], list[int]]:
        """Check that all ranks are at `phase`. Returns the merged vote, live units and dead ids.

        A rank that brings an `error` raises it itself, afterwards. The others raise here.
        """
        if phase not in (FORWARD, BACKWARD, LEAVE):
            self.refuse_in_join(phase)
        if self.join_is_abandoned:
            raise RuntimeError(
                "An earlier error has ended this join() on all ranks. Catch it outside."
            )
        refusal = None if error else capture_error(self._comm.device, phase)
        error = error or refusal
        registry, alive = self.registry, self.registry.alive()
        lowest, union = vote or ({}, {})
        ids = {"fewest": registry.next_id, "most": -registry.next_id}
        lowest = {**lowest, **ids, **failure(error), ("phase", phase): dist.get_rank()}
        union = {**union, **{("dead", id): 1 for id in registry.missing_from(alive)}}
        union |= master_weights.propose(alive)
        lowest |= drift.propose(alive) if checks_drift else {}
        verdict = self._agree(Vote(lowest, union), f"the others to reach {phase}{place}")

        dead = [key[1] for key in verdict.union if key[0] == "dead"]
        registry.next_id = -verdict.lowest["most"]
        if verdict.lowest["fewest"] != registry.next_id:
            # Some ranks copied a model and others did not: the new ids mean different things.
            dead += range(registry.agreed_id, registry.next_id)
        registry.agreed_id = registry.next_id
        registry.remove(dead)
        for id in dead:
            alive.pop(id, None)
        master_weights.follow(verdict.union, alive)

        if "failure" in verdict.lowest:
            self.abandon_join()
        if refusal is not None:
            raise refusal
        if error is None:
            raise_failure(verdict, "join()" if phase in (FORWARD, BACKWARD, LEAVE) else phase)
            if not self.joined:
                _check_phases(verdict)
            if checks_drift and "failure" not in verdict.lowest:
                drift.check(self._comm, verdict, alive)
        return verdict, alive, dead

    def _agree(self, vote: Vote, what: str) -> Vote:
        """A second thread on only some ranks is turned away, and the training threads try again."""
        is_guest = self.owner.is_held_by_guest
        vote.union["threads"] = 1 << is_guest
        while (verdict := self._comm.agree(vote, what)).union["threads"] == 0b11:
            if is_guest:
                raise RuntimeError(BUSY)
        return verdict


def phases(verdict: Vote) -> dict[str, int]:
    """What the ranks came for, each with the first rank that did."""
    return {key[1]: rank for key, rank in verdict.lowest.items() if key[0] == "phase"}


def _check_phases(verdict: Vote) -> None:
    found = sorted(phases(verdict).items(), key=lambda each: each[1])
    if len(found) > 1:
        story = ", while ".join(f"rank {rank} is at {phase}" for phase, rank in found)
        raise RuntimeError(
            f"The ranks went different ways: {story}. All ranks must call the model, backward "
            "and shardwise's functions equally often. Where they cannot, put that part of the "
            "loop inside `with shardwise.join(model):`."
        )
