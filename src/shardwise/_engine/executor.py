"""Running the schedule's commands."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from shardwise._comm.votes import Vote
from shardwise._engine import schedule
from shardwise._engine.schedule import Commands, Schedule
from shardwise._spec.buckets import ALL_GATHER, Op

T = TypeVar("T")
Bucket = TypeVar("Bucket")


class PendingAllGather(Protocol):
    """One unit's part in an all-gather that has started."""

    def finish(self) -> list[Any]:
        """Wait, and return the unit's unsharded weights."""

    def abandon(self) -> None:
        """Wait, so that the buffers can be reused."""


class Executor(ABC, Generic[Bucket]):
    """Owns a schedule, the all-gathers that no unit has claimed, and the buckets that are filling.

    `Collectives` moves real tensors. The planner's subclass only counts bytes and time.
    """

    def __init__(self) -> None:
        self.schedule = Schedule()
        self.place = "no unit"
        """The unit that this rank last used, for error messages and reports of memory."""
        self._unclaimed: dict[int, PendingAllGather] = {}
        self._filling: dict[int, Bucket] = {}

    @abstractmethod
    def start_all_gather(self, ops: list[Op]) -> Sequence[PendingAllGather]: ...

    @abstractmethod
    def add_gradients(self, ops: list[Op], bucket: Bucket | None, gradients: Any) -> Bucket:
        """`bucket` is `None` for the first unit's gradients."""

    @abstractmethod
    def start_reduce_scatter(self, ops: list[Op], bucket: Bucket | None, gradients: Any) -> None:
        """`gradients` are the last unit's, or `None`."""

    @abstractmethod
    def agree(self, vote: Vote, waiting_for: Op | None) -> Vote: ...

    def serve(self, op: Op) -> None:
        raise NotImplementedError

    def run(self, commands: Commands[T], gradients: Any = None) -> T:
        """`gradients` are the caller's, if the commands are for a reduce-scatter."""
        answer: Any = None
        while True:
            try:
                command = commands.send(answer)
            except StopIteration as end:
                return end.value
            answer = None
            match command:
                case schedule.StartAllGather(ops, slots):
                    self._unclaimed.update(zip(slots, self.start_all_gather(ops), strict=True))
                case schedule.Abandon(slot):
                    self._unclaimed.pop(slot).abandon()
                case schedule.AddGradients(ops, at):
                    self._filling[at] = self.add_gradients(ops, self._filling.get(at), gradients)
                case schedule.StartReduceScatter(ops, at, adds_gradients):
                    given = gradients if adds_gradients else None
                    self.start_reduce_scatter(ops, self._filling.pop(at, None), given)
                case schedule.Serve(op):
                    self.serve(op)
                case schedule.Agree(vote, waiting_for):
                    answer = self.agree(vote, waiting_for)

    def all_gather(self, unit: int) -> PendingAllGather:
        return self._unclaimed.pop(self.run(self.schedule.need(Op(ALL_GATHER, unit))))

    def claim(self, op: Op, *, only_serves: bool) -> PendingAllGather:
        """The all-gather of an exchange."""
        return self._unclaimed.pop(self.run(self.schedule.need(op, only_serves=only_serves)))

    def end(self, report: Callable[[], Vote]) -> Vote:
        """Serve the other ranks until all are done. Returns the merge of their reports."""
        while True:
            self.run(self.schedule.drain())
            if (verdict := self.run(self.schedule.try_to_end(report()))) is not None:
                return verdict
