"""The agreement that opens everything which the ranks do together.

An agreement merges one small vote from each rank over a CPU group, and never waits for the device.
This one checks that all ranks are at the same point with the same models, so that ranks which have
gone different ways get an error and not a hang.
"""

from shardwise._comm import errors
from shardwise._comm.communicator import Communicator
from shardwise._comm.votes import Vote
from shardwise._engine.lone_ranks import LoneRanks
from shardwise._weights import drift, master_weights
from shardwise._weights.unit import Unit, UnitRegistry

FORWARD, BACKWARD, END_OF_JOIN = "a forward", "a backward", "the end of join()"
MODEL_PHASES = (FORWARD, BACKWARD, END_OF_JOIN)
"""The only phases in which ranks may differ, inside `join`. Any other is a function's name."""


class Agreements:
    """Owns the state of `join`, and keeps the registry of units equal on all ranks."""

    def __init__(self, comm: Communicator, registry: UnitRegistry) -> None:
        self._comm, self._registry = comm, registry
        self.lone = LoneRanks(comm, registry)
        self.in_join = False
        self.join_is_abandoned = False

    def abandon_join(self) -> None:
        """After an error that all ranks have heard of, a `join` holds no more agreements."""
        self.join_is_abandoned = self.in_join

    def refuse_in_join(self, phase: str) -> None:
        if self.in_join:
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
    ) -> tuple[Vote, dict[int, Unit]]:
        """Check that all ranks are at `phase`. Returns the merged vote, and the units all have.

        A rank that brings an `error` raises it itself, afterwards. The others raise it here.
        """
        if phase not in MODEL_PHASES:
            self.refuse_in_join(phase)
        if self.join_is_abandoned:
            raise RuntimeError(
                "An earlier error has ended this join() on all ranks. Catch it outside."
            )
        refusal = None if error else errors.capture_error(self._comm.device, phase)
        error = error or refusal
        registry, units = self._registry, self._registry.alive()
        own = Vote(errors.failure(error), master_weights.propose(units))
        own.lowest["phase", phase] = self._comm.members[self._comm.rank]
        own.union.update({("dead", id): 1 for id in registry.missing_from(units)})
        own.compare("units", registry.next_id)
        if checks_drift:
            drift.propose(own, units)
        what, may_write = f"the others to reach {phase}{place}", phase != FORWARD and checks_drift
        verdict = self.lone.together(
            own.merge(vote) if vote else own, what, phase, may_write=may_write
        )

        for id in self._remove_dead_units(verdict):
            units.pop(id, None)
        master_weights.follow(verdict.union, units)
        if "failure" in verdict.lowest:
            self.abandon_join()
        if refusal is not None:
            raise refusal
        if error is None:
            errors.raise_failure(
                verdict, "join()" if self.in_join and phase in MODEL_PHASES else phase
            )
            if not self.in_join:
                _check_phases(verdict)
            if checks_drift:
                drift.check(self._comm, verdict, units)
        return verdict, units

    def _remove_dead_units(self, verdict: Vote) -> list[int]:
        registry = self._registry
        dead = [key[1] for key in verdict.union if key[0] == "dead"]
        registry.next_id = -verdict.lowest["most", "units"]
        if verdict.differs("units"):
            # Some ranks copied a model and others did not, so the new ids mean different things.
            dead += range(registry.agreed_id, registry.next_id)
        registry.agreed_id = registry.next_id
        registry.remove(dead)
        return dead


def _check_phases(verdict: Vote) -> None:
    found = sorted((rank, key[1]) for key, rank in verdict.lowest.items() if key[0] == "phase")
    if len(found) > 1:
        story = ", while ".join(f"rank {rank} is at {phase}" for rank, phase in found)
        raise RuntimeError(
            f"The ranks went different ways: {story}. All ranks must call the model, backward "
            "and shardwise's functions equally often. Where they cannot, put that part of the "
            "loop inside `with shardwise.join(model):`."
        )
