"""`reshard_after_forward=N`: between forward and backward, N neighbours share a gathered unit.

Each keeps a slice of its bytes, so that backward's gather involves only them.
"""

import functools
import weakref

from shardwise import _private
from shardwise._engine.all_gather import AllGather
from shardwise._engine.all_gather_buffers import Slice
from shardwise._weights.unit import Unit


class Slices:
    def __init__(self) -> None:
        self._held: weakref.WeakKeyDictionary[Unit, Slice] = weakref.WeakKeyDictionary()
        self._in_use: dict[Unit, Slice] = {}
        self._keeps = False

    def held(self) -> int:
        """A bit for each unit of which this rank has a slice that is up to date."""
        return sum(1 << unit.id for unit, own in self._held.items() if _is_fresh(unit, own))

    def begin(self, *, keeps: bool, usable: int) -> None:
        """The ranks have agreed on both. What is `usable` stays so until the pass ends."""
        self._keeps = keeps
        self._in_use = {unit: own for unit, own in self._held.items() if usable >> unit.id & 1}
        for unit in self._in_use:
            del self._held[unit]

    def gather(self, units: list[Unit]) -> AllGather:
        """A unit that has neighbours travels alone."""
        unit, weights = units[0], [weight for each in units for weight in each.weights]
        keeps = self._keeps and unit.settings.neighbours is not None
        keep = functools.partial(self._held.__setitem__, unit) if keeps else None
        # A slice serves once, so that backward gives its memory back unit by unit.
        return AllGather(weights, source=self._in_use.pop(unit, None), keep=keep)

    def drop(self, unit: Unit) -> None:
        self._held.pop(unit, None)

    def end(self) -> None:
        self._in_use = {}


def _is_fresh(unit: Unit, own: Slice) -> bool:
    weights = [weight for weight in unit.weights if not weight.extension]
    return (
        unit.settings.neighbours is not None
        and own.versions == [_private.version(weight.shard) for weight in weights]
        and own.dtypes == tuple(weight.dtype for weight in weights)
    )
