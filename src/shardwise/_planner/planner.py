"""Plans for one model under many choices, which share their traces."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from shardwise import _hf_conventions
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
        self.outline_for = functools.cache(self.outline.with_experts)
        self.trace = functools.cache(self._trace)
        self._stepping = functools.cache(self._step)

    def _trace(self, computation: Computation) -> Trace:
        outline = self.outline_for(computation.expert_parallel)
        return trace(outline, self.inputs, self.loss, computation, self.device)

    def _step(self, ranks: int, experts: int, on_gpu: bool) -> Stepping:
        return stepping(self.outline_for(experts), self.optimizer, ranks, on_gpu=on_gpu)

    def can_trace(self, choice: Choice) -> bool:
        """Whether the model takes these options, and its activations are known."""
        try:
            return self.trace(choice.computation).problem is None
        except ValueError:
            return False

    def dividing_experts(self, choice: Choice) -> Iterator[Choice]:
        """Among the ranks of one host, of four hosts, and among as many as have an expert each.

        There are none if the choice divides them already, or if its activations are not known.
        """
        layers = (_hf_conventions.adapted_experts(each)[-1] for each in self.outline.experts)
        most = min(min((each.num_experts for each in layers), default=1), choice.sharding)
        sizes = [n for n in range(2, most + 1) if choice.sharding % n == 0]
        if choice.expert_parallel > 1 or not sizes or not self.can_trace(choice):
            return
        near = self.cluster.ranks_per_host // choice.tensor
        largest = {
            max(n for n in (1, *sizes) if n <= max(top, 1)) for top in (near, 4 * near, most)
        }
        divided = (dataclasses.replace(choice, expert_parallel=n) for n in sorted(largest - {1}))
        yield from filter(self.can_trace, divided)

    def outcome(self, choice: Choice) -> Outcome:
        experts, on_gpu = choice.expert_parallel, self.device == "cuda" and not choice.offload
        steps = self._stepping(choice.sharding, experts, on_gpu)
        traced = self.trace(choice.computation)
        replay = Replay(self.outline_for(experts), choice, steps, self.device, self.cluster)
        nccl = communicators(choice, replay.units) if self.device == "cuda" else Communicators()
        return Outcome(choice, traced, replay.units, replay.play(traced, self.microbatches), nccl)
