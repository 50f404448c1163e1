"""Which units are unsharded at the moment, and when they give their memory back."""

import weakref
from typing import Any

from shardwise._engine.executor import Executor
from shardwise._spec.buckets import ALL_GATHER, Op
from shardwise._weights.edit_tracker import EditTracker
from shardwise._weights.unit import Hold, UnitState, Unsharded


class UnshardedCache:
    """Sets and clears `unit.unsharded` during a pass.

    A unit stays unsharded until another is fetched, or for longer if it has a `Hold`. Clearing it
    only drops references: a buffer returns to the pool once nothing points into it.
    """

    def __init__(self, executor: Executor[Any]) -> None:
        self._executor, self._schedule = executor, executor.schedule
        self._units: weakref.WeakKeyDictionary[UnitState, None] = weakref.WeakKeyDictionary()
        """Those that may be unsharded. Some stay so after a pass, and must go with their model."""
        self._last: UnitState | None = None
        self.kept: set[UnitState] = set()
        """Those that `generate` keeps between its tokens, at most until the pass ends."""
        self.edits = EditTracker()
        self.is_backward = False

    def fetch(self, unit: UnitState) -> Unsharded:
        """The unit's weights, all-gathered unless they are here. It also prefetches the next."""
        unsharded, holds = unit.unsharded, unit.holds
        if unit is self._last and unsharded is not None and not holds[Hold.NEXT_FORWARD]:
            return unsharded
        if unsharded is not None and not unsharded.is_validated:
            # Edits through `.data` move no version counter, so a new forward all-gathers afresh.
            may_reuse = self.is_backward or bool(holds[Hold.NEXT_FORWARD])
            unsharded.is_validated = may_reuse and unsharded.versions == unit.versions()
        is_here = unsharded is not None and unsharded.is_validated
        self._make_room(unit, is_here=is_here)
        policy = unit.reshard
        depth = policy.backward_prefetch if self.is_backward else policy.forward_prefetch
        if unsharded is not None and is_here:
            holds[Hold.NEXT_FORWARD] = 0
            self._executor.run(self._schedule.prefetch(depth))
        else:
            del unsharded  # So that the all-gather can have its buffer.
            unit.set_unsharded(None)
            self.edits.collect(unit)
            all_gather = self._executor.all_gather(unit.id)
            self._executor.run(self._schedule.prefetch(depth))
            unsharded = self.put(unit, self.edits.prefer_edited(unit, all_gather.finish()))
        self._last, self._executor.place = unit, unit.name
        return unsharded

    def put(self, unit: UnitState, tensors: list[Any]) -> Unsharded:
        unit.set_unsharded(unsharded := Unsharded(tensors, unit.versions()))
        self._units[unit] = None
        return unsharded

    def _make_room(self, unit: UnitState, *, is_here: bool) -> None:
        # If no further all-gather is expected, evict nothing: backward starts with these units.
        if not self.is_backward and self._schedule.is_prefetched_and_none_follow(
            Op(ALL_GATHER, unit.id)
        ):
            return
        for other, unsharded in self._cached():
            if other in self.kept:
                continue
            # Backward has yet to use such a unit. Keep it while no new buffer is needed.
            is_kept_from_forward = self.is_backward and is_here and not unsharded.is_validated
            policy = other.reshard
            reshards = policy.after_forward and (policy.after_backward or not self.is_backward)
            if other is not unit and reshards and not is_kept_from_forward and not any(other.holds):
                self._evict(other)

    def _cached(self) -> list[tuple[UnitState, Unsharded]]:
        return [(unit, unit.unsharded) for unit in self._units if unit.unsharded is not None]

    def fetch_saved(self, unit: UnitState, group: object, count: int) -> Unsharded:
        """Fetch for one of a group of `count` saved weights, and hold the unit for the others."""
        unsharded = self.fetch(unit)
        if left := unsharded.unpacking.pop(group, count) - 1:
            unsharded.unpacking[group] = left
        unit.holds[Hold.SAVED] = len(unsharded.unpacking)
        return unsharded

    def finish_backward_of(self, unit: UnitState) -> None:
        """The unit's gradients are complete, so backward will read no more of its saved weights."""
        if unit.unsharded is not None:
            unit.unsharded.unpacking.clear()
            unit.holds[Hold.SAVED] = 0
            if unit.reshard.after_backward and not any(unit.holds):
                self._evict(unit)

    def drop(self, unit: UnitState) -> None:
        """The unit's shards change, so no earlier or prefetched copy may be used."""
        self._evict(unit)
        self._executor.run(self._schedule.discard(unit.id))

    def stop_keeping(self) -> None:
        kept, self.kept = self.kept, set()
        for unit in kept:
            if not any(unit.holds):
                self._evict(unit)

    def _evict(self, unit: UnitState) -> None:
        self.edits.collect(unit)
        unit.set_unsharded(None)
        self._units.pop(unit, None)
        if unit is self._last:
            self._last = None

    def end_pass(self, *, backward_follows: bool) -> None:
        for unit, unsharded in self._cached():
            if self.is_backward and not unit.reshard.after_backward:
                unit.holds[Hold.NEXT_FORWARD] = 1
            # A unit that an earlier forward left, and this one did not use, may yet get a backward.
            awaits_backward = not self.is_backward and (
                backward_follows or not unsharded.is_validated
            )
            unsharded.outputs, unsharded.for_modules, unsharded.is_validated = None, None, False
            unsharded.unpacking.clear()
            unit.holds[Hold.SAVED] = 0
            if not awaits_backward and not unit.holds[Hold.NEXT_FORWARD]:
                unit.set_unsharded(None)
                del self._units[unit]
        self.edits.end_pass()
        self.kept = set()
        self._last = None
