"""Searching for the fastest settings that fit."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardwise._planner.choice import Choice
from shardwise._planner.planner import Outcome, Planner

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

    def attempt(recompute: float) -> bool:
        for offload in [True] if given.offload else [False, True][: 1 + (planner.device != "cpu")]:
            start = dataclasses.replace(given, recompute=recompute, offload=offload)
            found = list(_outcomes(planner, start, budget, is_mesh_given=is_mesh_given))
            seen.extend(found)
            if any(each.needed <= budget for each in found):
                return not offload or given.offload
        return False

    can_recompute = not given.recompute and planner.trace(0.0).problem is None
    if not attempt(given.recompute) and can_recompute and attempt(1.0):
        attempt(0.25 if attempt(0.5) else 0.75)
    outcome = best() or min(seen, key=lambda each: each.needed)
    fewest = None
    if outcome.needed > budget or outcome.choice.offload > given.offload:
        frugal = dataclasses.replace(given, recompute=1.0 if can_recompute else given.recompute)
        fewest = _fewest(planner, frugal, budget)
        if fewest is None and outcome.needed > budget and planner.device != "cpu":
            fewest = _fewest(planner, dataclasses.replace(frugal, offload=True), budget)
    return Fit(size, *room, outcome, fewest)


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
        reshards = [start.reshard_after_forward]
        if start.reshard_after_forward is True and shard > 1:
            reshards += [near] * (1 < near < shard and shard % near == 0) + [False]
        elif shard % (start.reshard_after_forward or 1):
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
    def on(shard: int) -> Choice:
        reshard = frugal.reshard_after_forward is not False  # A number need not divide these.
        return dataclasses.replace(frugal, replicate=1, shard=shard, reshard_after_forward=reshard)

    def fits(shard: int) -> bool:
        return planner.outcome(on(shard)).needed <= budget

    low, high, most = 0, min(frugal.shard, MOST_RANKS), MOST_RANKS // frugal.tensor
    while not fits(high):
        if high >= most:
            return None
        low, high = high, min(4 * high, most)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(middle) else (middle, high)
    return on(high)
