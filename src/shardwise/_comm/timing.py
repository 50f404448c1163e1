"""How long a rank waits in each step, measured without waiting for the device."""

import collections
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

ALL_GATHERS, REDUCTIONS, RANKS = "all_gathers", "reductions", "other_ranks"
_REMEMBERED = 20
_MOST_EVENTS = 4096
"""Of one step. A run that never steps must not collect them for ever."""


@dataclass
class Step:
    start: float
    seconds: float = 0.0
    waits: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))
    events: list[tuple[str, torch.Event, torch.Event]] = field(default_factory=list)
    """Around the waits that the host has only queued on the device."""
    batches: list[tuple[int, int | None, int]] = field(default_factory=list)
    """For each forward with gradients: its model's first unit, its tokens, and a row's length."""
    stepped: set[int] = field(default_factory=set)
    """The units that the optimizers have updated at its end."""

    def settle(self) -> bool:
        """Add up the device's waits, if it has finished them."""
        if self.events and not self.events[-1][2].query():
            return False
        for kind, before, after in self.events:
            self.waits[kind] += before.elapsed_time(after) / 1000
        self.events.clear()
        return True


class Timing:
    """Owns the running step's record, and those of the last steps."""

    def __init__(self) -> None:
        self.current: Step | None = None
        self.steps: collections.deque[Step] = collections.deque(maxlen=_REMEMBERED)
        self.slowest: int | None = None
        """The rank that waited least for the others in the last step."""

    def note_batch(self, model: int, tokens: int | None, length: int) -> None:
        self.current = self.current or Step(time.perf_counter())
        if len(self.current.batches) < _MOST_EVENTS:
            self.current.batches.append((model, tokens, length))

    def end_step(self) -> None:
        """A second optimizer's step belongs to the same one."""
        step, now = self.current, time.perf_counter()
        if step is not None and step.batches:
            step.seconds, self.current = now - step.start, Step(now)
            self.steps.append(step)

    def note_stepped(self, units: Iterable[int]) -> None:
        if self.steps:
            self.steps[-1].stepped.update(units)

    def steps_of(self, units: set[int]) -> list[list[Step]]:
        """The records of each step of one model, with those of other models' steps in between."""
        found: list[list[Step]] = [[]]
        records = list(self.steps)
        for step in records:
            is_own = not units.isdisjoint(step.stepped)
            if is_own or found != [[]] or any(each[0] in units for each in step.batches):
                found[-1].append(step)
            if is_own:
                found.append([])
        found.pop()
        # Where models take turns, the first step lacks the turns that came before the records.
        return found[1:] if any(len(each) > 1 for each in found[1:]) else found

    def add(self, kind: str, since: float) -> None:
        if self.current is not None:
            self.current.waits[kind] += time.perf_counter() - since

    def event(self) -> torch.Event | None:
        """A point on the current stream, if a step is being recorded."""
        if self.current is None or len(self.current.events) >= _MOST_EVENTS:
            return None
        event = torch.Event(enable_timing=True)
        event.record(torch.accelerator.current_stream())
        return event

    def add_on_device(self, kind: str, since: torch.Event | None) -> None:
        if since is not None and self.current is not None and (now := self.event()) is not None:
            self.current.events.append((kind, since, now))

    @property
    def last_wait(self) -> float:
        return sum(self.steps[-1].waits.values()) if self.steps else 0.0
