"""Plans for one model under many choices, which share their traces."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from shardwise._planner.bucket_sizes import BucketSizes
from shardwise._planner.choice import Choice, Computation
from shardwise._planner.clusters import Cluster
from shardwise._planner.communicators import Communicators, communicators
from shardwise._planner.optimizer import Stepping, stepping
from shardwise._planner.outline import Outline
from shardwise._planner.replay import Replay, Step
from shardwise._planner.trace import Trace, trace


class Outcome(NamedTuple):
    choice: Choice
    trace: Trace
    units: list[BucketSizes]
    step: Step
    communicators: Communicators

    @property
    def peak(self) -> int:
        return sum(self.step.peak.parts)

    @property
    def needed(self) -> int:
        """The peak of tensor memory, and what NCCL takes beside it."""
        return self.peak + self.communicators.nbytes


@dataclass
class Planner:
    outline: Outline
    inputs: Any
    loss: Callable[[Any], Tensor]
    optimizer: Any
    microbatches: int
    device: str
    cluster: Cluster

    def __post_init__(self) -> None:
        self.trace = functools.cache(self._trace)
        self._stepping = functools.cache(self._step)

    def _trace(self, computation: Computation) -> Trace:
        return trace(self.outline, self.inputs, self.loss, computation, self.device)

    def _step(self, ranks: int, on_gpu: bool) -> Stepping:
        return stepping(self.outline, self.optimizer, ranks, on_gpu=on_gpu)

    def can_trace(self, choice: Choice) -> bool:
        """Whether the model takes these options, and its activations are known."""
        try:
            return self.trace(choice.computation).problem is None
        except ValueError:
            return False

    def outcome(self, choice: Choice) -> Outcome:
        steps = self._stepping(choice.sharding, self.device == "cuda" and not choice.offload)
        traced = self.trace(choice.computation)
        replay = Replay(self.outline, choice, steps, self.device, self.cluster)
        nccl = communicators(choice, replay.units) if self.device == "cuda" else Communicators()
        return Outcome(choice, traced, replay.units, replay.play(traced, self.microbatches), nccl)
