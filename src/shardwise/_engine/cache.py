"""Which units are gathered at the moment, and when they give their memory back."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import cast

from torch import Tensor

from shardwise import _private
from shardwise._engine.schedule import Schedule
from shardwise._engine.slices import Slices
from shardwise._spec.buckets import ALL_GATHER, Op
from shardwise._weights.unit import Unit
from shardwise._weights.unsharded import Edits, UnshardedWeight


@dataclass(eq=False)
class Claim:
    """The weights of one unit that one stretch of the forward saved for backward."""

    unit: Unit
    count: int = 0


@dataclass(eq=False)
class Resident:
    fulls: list[Tensor]
    versions: list[int]
    """Of the shards, when they were gathered."""
    kept: bool = False
    """Whether the user asked for it to last into the next forward."""
    checked: bool = True
    """Whether it is known to be up to date in this pass."""
    visit: tuple[Tensor, ...] | None = None
    """The same weights as outputs of an autograd node."""
    seen: tuple[Tensor, ...] | None = None
    """Those, as the model gets them."""
    owed: dict[Claim, int] = field(default_factory=dict)


def _versions(unit: Unit) -> list[int]:
    return [_private.version(weight.shard) for weight in unit.weights]


class UnshardedCache:
    """A unit stays until another is fetched, or longer if something is still using it."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._residents: weakref.WeakKeyDictionary[Unit, Resident] = weakref.WeakKeyDictionary()
        """Weak, since some stay after a pass, and must go with their model."""
        self._last: Unit | None = None
        self._handed_out: dict[Unit, list[weakref.ref[Tensor]]] = {}
        self._kept: list[weakref.ref[Tensor]] = []
        """Full weights of earlier passes, to which the model or its caller still refers."""
        self._trusted: weakref.WeakSet[Unit] = weakref.WeakSet()
        """Units whose first forward made no edit that only their values show."""
        self._watched: set[Unit] = set()
        self.edits = Edits()
        self.slices = Slices()
        self.backward = False
        self.place = "no unit"
        """The unit that this rank last had to do with, for error messages."""

    def visit_of(self, unit: Unit) -> tuple[Tensor, ...] | None:
        resident = self._residents.get(unit)
        return None if resident is None else resident.visit

    def seen_of(self, unit: Unit) -> tuple[Tensor, ...] | None:
        resident = self._residents.get(unit)
        return None if resident is None else resident.seen

    def fetch(self, unit: Unit) -> Resident:
        if unit is self._last and not self._residents[unit].kept:
            return self._residents[unit]
        resident = self._residents.get(unit)
        if resident is not None and not resident.checked:
            # Edits through `.data` move no version, so a new forward gathers afresh.
            resident.checked = (self.backward or resident.kept) and resident.versions == _versions(
                unit
            )
        is_here = resident is not None and resident.checked
        self._make_room(unit, is_here=is_here)
        settings = unit.settings
        depth = settings.backward_prefetch if self.backward else settings.forward_prefetch
        if resident is not None and is_here:
            resident.kept = False
            self._schedule.prefetch(depth)
        else:
            self._residents.pop(unit, None)
            del resident
            self.note_edits([unit])
            gather = self._schedule.need(Op(ALL_GATHER, unit.id))
            self._schedule.prefetch(depth)
            fulls = [
                self.edits.get(*pair) for pair in zip(unit.weights, gather.finish(), strict=True)
            ]
            resident = self._residents[unit] = Resident(fulls, _versions(unit))
        self._last, self.place = unit, unit.name
        return resident

    def _make_room(self, unit: Unit, *, is_here: bool) -> None:
        """Forward's last units stay to be backward's first, since no gather wants their buffers."""
        if not self.backward and self._schedule.is_among_last(Op(ALL_GATHER, unit.id)):
            return
        for other, resident in list(self._residents.items()):
            is_awaited = self.backward and is_here and not resident.checked
            if other is not unit and not is_awaited and self._idle(other):
                self._evict(other)

    def keep(self, unit: Unit, fulls: list[Tensor]) -> None:
        """Take weights that were gathered ahead of the forward that will use them."""
        self._residents[unit] = Resident(fulls, _versions(unit), kept=True, checked=False)

    def hand_out(self, resident: Resident, unit: Unit, visit: tuple[Tensor, ...]) -> None:
        resident.visit = visit
        pairs = list(zip(unit.weights, visit, strict=True))
        resident.seen = tuple(weight.for_model(full, is_whole=False) for weight, full in pairs)
        is_watched = not self.backward and unit not in self._trusted
        for weight, full in pairs:
            if type(full) is Tensor:
                UnshardedWeight.dress(full, weight, self.edits)
                if is_watched:
                    self._watched.add(unit)
                    cast(UnshardedWeight, full).watch_values()

    def redeem(self, claim: Claim) -> list[Tensor]:
        """Fetch for one saved weight, and keep the unit until the claim's others have come."""
        resident = self.fetch(claim.unit)
        left = resident.owed.pop(claim, claim.count) - 1
        if left:
            resident.owed[claim] = left
        return resident.fulls

    def release(self, unit: Unit) -> None:
        """The unit's gradients are complete: saved weights that have not come never will."""
        if (resident := self._residents.get(unit)) is not None:
            resident.owed.clear()
            if unit.settings.reshard_after_backward and not (unit.calls or resident.kept):
                self._evict(unit)

    def note_edits(self, units: Iterable[Unit]) -> None:
        for unit in units:
            earlier = self._handed_out.get(unit, [])
            earlier[:] = [each for each in earlier if each() is not None]
            for full in (*(each() for each in earlier), *(self.visit_of(unit) or ())):
                if type(full) is UnshardedWeight:
                    full.report()

    def all_edits(self) -> Edits:
        self.note_edits([*self._handed_out, *self._residents])
        return self.edits

    def drop(self, unit: Unit) -> None:
        """The unit's shards change, so no earlier copy may be used."""
        self._evict(unit)
        self._schedule.discard(unit.id)
        self.slices.drop(unit)

    def expire_kept_weights(self) -> RuntimeError | None:
        """Before a forward, where they would be out of date. Returns the error for a lost edit."""
        kept, self._kept, lost = self._kept, [], None
        for full in (each() for each in kept):
            if type(full) is not UnshardedWeight:
                continue
            name = full.weight.name
            if full.expire():
                lost = RuntimeError(
                    f"{name} was modified through a reference that an earlier forward had kept, "
                    "and which was only a gathered copy. Read the weight from its module when you "
                    "edit it."
                )
        return lost

    def end_pass(self, *, backward_follows: bool) -> None:
        self._trusted |= self._watched - {weight.unit for weight in self.edits.unseen}
        self._watched = set()
        handed_out = [each for refs in self._handed_out.values() for each in refs]
        for unit, resident in list(self._residents.items()):
            handed_out += map(weakref.ref, resident.visit or ())
            if self.backward and not unit.settings.reshard_after_backward:
                resident.kept = True
            stays = resident.kept or (
                not self.backward and (backward_follows or not resident.checked)
            )
            if not stays:
                del self._residents[unit]
            resident.visit, resident.seen, resident.checked = None, None, False
            resident.owed.clear()
        for reference in handed_out:
            if type(full := reference()) is UnshardedWeight:
                full.end_of_pass()
                self._kept.append(reference)
        self.slices.end()
        self._last, self._handed_out, self.edits = None, {}, Edits()

    def _idle(self, unit: Unit) -> bool:
        resident, settings = self._residents[unit], unit.settings
        if unit.calls or resident.owed or resident.kept or not settings.reshard_after_forward:
            return False
        return settings.reshard_after_backward or not self.backward

    def _evict(self, unit: Unit) -> None:
        self.note_edits([unit])
        # The model may still hold one of the weights, and edit it later.
        if visit := self.visit_of(unit):
            self._handed_out.setdefault(unit, []).extend(map(weakref.ref, visit))
        self._residents.pop(unit, None)
        if unit is self._last:
            self._last = None
