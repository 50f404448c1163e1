"""Searching for the fastest settings that fit."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardwise._planner.choice import Choice
from shardwise._planner.planner import Outcome, Planner
from shardwise._transforms.fused_loss.forward import language_models

_ALLOCATOR = 0.1
"""The share of the memory that is left for gaps between allocations."""
_RUNTIME = {"cuda": 1 << 30, "cpu": 1 << 29}
"""For CUDA's context and libraries, or for Python and torch. NCCL's share depends on the mesh."""
MOST_RANKS = 1 << 14
_NOISE = 0.02
"""Of two settings whose estimates are closer than this, the plainer one wins."""


@dataclass(frozen=True)
class Fit:
    size: int
    allocator: int
    runtime: int
    outcome: Outcome
    """The best, or else the smallest."""
    fewest: Choice | None = None
    """The fewest ranks that fit, if these do not, or only with offload."""

    @property
    def budget(self) -> int:
        return self.size - self.allocator - self.runtime

    @property
    def fits(self) -> bool:
        return self.outcome.needed <= self.budget


def search(planner: Planner, given: Choice, size: int, *, is_mesh_given: bool) -> Fit:
    """Options that are not at their defaults stay as they are given."""
    room = round(size * _ALLOCATOR), min(_RUNTIME[planner.device], size // 4)
    budget = size - sum(room)
    seen: list[Outcome] = []

    def best() -> Outcome | None:
        fitting = [each for each in seen if each.needed <= budget]
        least = min((each.step.seconds for each in fitting), default=0)
        return next((e for e in fitting if e.step.seconds <= least * (1 + _NOISE)), None)

    def attempt(base: Choice) -> bool:
        for offload in [True] if given.offload else [False, True][: 1 + (planner.device != "cpu")]:
            start = dataclasses.replace(base, offload=offload)
            found = [
                outcome
                for each in (start, *planner.dividing_experts(start))
                for outcome in _outcomes(planner, each, budget, is_mesh_given=is_mesh_given)
            ]
            seen.extend(found)
            if any(each.needed <= budget for each in found):
                return not offload or given.offload
        return False

    def climb(start: Choice) -> Choice:
        """Save more until it fits. Returns the last choice, with all of its blocks recomputed."""
        for choice in _savings(planner, start):
            if attempt(choice):
                if choice.recompute > start.recompute and not choice.offloads_inputs:
                    fits = attempt(dataclasses.replace(choice, recompute=0.5))
                    attempt(dataclasses.replace(choice, recompute=0.25 if fits else 0.75))
                break
        return choice

    frugal = climb(given)
    # Ranks along context share a batch, so their steps cannot be compared with others by time.
    for split in () if best() or is_mesh_given else _splits(planner, frugal):
        if attempt(split) or best():
            climb(dataclasses.replace(given, shard=split.shard, context=split.context))
            break
    outcome = best() or min(seen, key=lambda each: each.needed)
    fewest = None
    if outcome.needed > budget or outcome.choice.offload > given.offload:
        frugal = dataclasses.replace(frugal, expert_parallel=outcome.choice.expert_parallel)
        fewest = _fewest(planner, frugal, budget)
        if fewest is None and outcome.needed > budget and planner.device != "cpu":
            fewest = _fewest(planner, dataclasses.replace(frugal, offload=True), budget)
    return Fit(size, *room, outcome, fewest)


def most_frugal(planner: Planner, given: Choice, *, is_mesh_given: bool) -> Choice:
    """The choice with the smallest activations."""
    choice = given
    for changes in _changes(planner, given):
        choice = dataclasses.replace(choice, **changes)
    splits = [] if is_mesh_given else _contexts(planner, choice)
    if planner.can_trace(choice := splits[-1] if splits else choice):
        return choice
    *_, choice = _savings(planner, given)
    return [choice, *(() if is_mesh_given else _splits(planner, choice))][-1]


def _changes(planner: Planner, given: Choice) -> Iterator[dict[str, Any]]:
    """What makes activations smaller, the cheapest first."""
    if not given.fused_loss and language_models(planner.outline.model):
        yield {"fused_loss": True}
    if not given.recompute:
        yield {"recompute": 1.0}
    if given.recompute in (0, 1) and not given.offloads_inputs and planner.device != "cpu":
        yield {"recompute": 1.0, "offloads_inputs": True}


def _savings(planner: Planner, choice: Choice) -> Iterator[Choice]:
    """Each adds to the last. What the model refuses is left out."""
    yield choice
    for changes in _changes(planner, choice):
        if planner.can_trace(changed := dataclasses.replace(choice, **changes)):
            yield (choice := changed)


def _contexts(planner: Planner, choice: Choice) -> list[Choice]:
    """With ever more ranks of one host along context, unless that axis is given."""
    most = int(planner.cluster.ranks_per_host) // choice.tensor if choice.context == 1 else 1
    sizes = (n for n in range(2, min(most, choice.shard) + 1) if choice.shard % n == 0)
    return [dataclasses.replace(choice, shard=choice.shard // n, context=n) for n in sizes]


def _splits(planner: Planner, choice: Choice) -> Iterator[Choice]:
    return itertools.takewhile(planner.can_trace, _contexts(planner, choice))


def _outcomes(
    planner: Planner, start: Choice, budget: int, *, is_mesh_given: bool
) -> Iterator[Outcome]:
    """The plainest first. It stops where fewer ranks that shard take more memory, and too much.

    Only tensors count for that, since a later choice may need fewer communicators.
    """
    ranks, near = start.replicate * start.shard, int(planner.cluster.ranks_per_host) // start.tensor
    sizes = [start.shard] if is_mesh_given else [n for n in range(ranks, 0, -1) if ranks % n == 0]
    before = math.inf
    for shard in sizes:
        reshards, sharding = [start.reshard_after_forward], shard * start.context
        if sharding % start.expert_parallel:
            continue
        if start.reshard_after_forward is True and sharding > 1:
            reshards += [near] * (1 < near < sharding and sharding % near == 0) + [False]
        elif sharding % (start.reshard_after_forward or 1):
            continue
        for index, reshard in enumerate(reshards):
            changes: dict[str, Any] = {"replicate": ranks // shard, "shard": shard}
            choice = dataclasses.replace(start, reshard_after_forward=reshard, **changes)
            yield (outcome := planner.outcome(choice))
            if not index and outcome.peak > max(budget, before):
                return
            before = before if index else outcome.peak
            if outcome.peak > budget:
                break


def _fewest(planner: Planner, frugal: Choice, budget: int) -> Choice | None:
    grain = frugal.expert_parallel // math.gcd(frugal.expert_parallel, frugal.context)
    # The search is in multiples of that, since the expert axis must divide the ranks that shard.

    def on(multiple: int) -> Choice:
        shard = multiple * grain
        reshard = frugal.reshard_after_forward is not False  # A number need not divide these.
        return dataclasses.replace(frugal, replicate=1, shard=shard, reshard_after_forward=reshard)

    def fits(multiple: int) -> bool:
        return planner.outcome(on(multiple)).needed <= budget

    low, high, most = (
        0,
        max(min(frugal.shard, MOST_RANKS) // grain, 1),
        MOST_RANKS // (frugal.tensor * frugal.context * grain),
    )
    while not fits(high):
        if high >= most:
            return None
        low, high = high, min(4 * high, most)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(middle) else (middle, high)
    return on(high)
