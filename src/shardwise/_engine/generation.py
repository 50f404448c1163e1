"""Keeping units unsharded between the tokens of one `generate`.

The ranks vote on their spare memory when the pass opens, and all keep the same units. Each token's
forward is a *lap*, which normally starts with an agreement. A rank that keeps every unit needs no
other rank, and skips most of those. The few that remain let a rank that is short of memory tell
the others, and keep a long generation from looking like a timeout.
"""

from collections.abc import Callable, Sequence

from shardwise import _private
from shardwise._engine.passes import Passes
from shardwise._weights.unit import Unit

LAPS_PER_CHECK = 32
_SHORT = -(1 << 64)
"""The kind of lap that a rank asks for when memory is short. It is below any hash, so it wins."""


class Generation:
    """Owns the choice of units that the cache keeps, from `keep` until `release`.

    Args:
        room: Returns how many bytes of unsharded weights this rank has room for.
        is_short: Returns whether memory is about to run out.
        on_lap: Is told before each lap whether all its units are kept, on no model-parallel axis.
    """

    def __init__(
        self,
        passes: Passes,
        units: Sequence[Unit],
        room: Callable[[], int],
        is_short: Callable[[], bool],
        on_lap: Callable[[bool], None],
    ) -> None:
        self._passes, self._units = passes, units
        self.room, self._is_short, self._on_lap = room, is_short, on_lap
        self.has_axes = any(
            unit.parallelism.is_active or unit.parallelism.context_size > 1 for unit in units
        )
        """Whether ranks compute together, so that none may change what it keeps on its own."""
        self.has_kept = self.keeps_all = self._must_tell = False
        self._laps = 0

    def keep(self, room: int) -> None:
        """Choose the first units that fit. Each is all-gathered when it is first used."""
        kept = set()
        for unit in self._units:
            if unit.parallelism.exchanges:
                continue
            room -= sum(weight.split.numel * weight.dtype.itemsize for weight in unit.weights)
            if room < 0:
                break
            kept.add(unit)
        self._passes.cache.kept = set(kept)
        self.has_kept, self.keeps_all = bool(kept), len(kept) == len(self._units)

    def start_lap(self, kind: int, units: Sequence[Unit]) -> None:
        cache, collectives = self._passes.cache, self._passes.collectives
        is_due, self._laps = self._laps % LAPS_PER_CHECK == 0, self._laps + 1
        is_local = self.keeps_all and not self.has_axes and cache.kept.issuperset(units)
        if is_due or not is_local:
            is_short = self._must_tell or (is_due and bool(cache.kept) and self._is_short())
            self._must_tell = False
            kind = _SHORT if is_short else hash((kind, len(cache.kept)))
            with _private.hidden():
                if collectives.run(collectives.schedule.restart(kind)) == _SHORT:
                    return self.release()
        self._on_lap(is_local)

    def give_up(self) -> None:
        """This rank has run out of memory. The others hear of it at their next agreement."""
        self.release()
        self._must_tell = True

    def release(self) -> None:
        self._on_lap(False)
        self.keeps_all = False
        if self.has_kept:
            with _private.hidden():
                self._passes.cache.stop_keeping()
            # After a timeout, collectives may still be writing to the buffers.
            if not self._passes.comm.watchdog.broken:
                self._passes.comm.pool.release()
