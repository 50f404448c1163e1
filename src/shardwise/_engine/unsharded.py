"""Units that the user has gathered ahead of their forward, with `FSDPModule.unshard`."""

import warnings

from shardwise import _private
from shardwise._engine import lending
from shardwise._engine.gather import Gather
from shardwise._engine.residence import Residence
from shardwise._engine.unit import Unit


class Unsharded:
    def __init__(self, residence: Residence) -> None:
        self._residence = residence
        self._units: dict[Unit, Gather | None] = {}

    def __contains__(self, unit: Unit) -> bool:
        return unit in self._units

    def start(self, unit: Unit) -> None:
        """All ranks call this, outside any pass."""
        if unit.weights[0].stand_in is not None and unit not in self._units:
            return  # Inside `gathered`.
        self.end(unit)
        with _private.hidden():
            self._units[unit] = Gather(unit.weights)

    def finish(self, unit: Unit) -> None:
        gather = self._units.get(unit)
        if gather is not None:
            self._units[unit] = None
            with _private.hidden():
                fulls = gather.finish()
            self._residence.keep(unit, fulls)
            for weight, full in zip(unit.weights, fulls, strict=True):
                if weight.cut is not None and not weight.cut.is_summed:
                    full = weight.grid.spread(full, weight.cut, weight.shape)
                lending.forward_gradients(weight, lending.lend(weight, full))

    def end(self, unit: Unit) -> None:
        """Put the shards back. The gathered weights stay for the next forward."""
        if unit in self._units:
            self.finish(unit)
            del self._units[unit]
            for weight in unit.weights:
                if weight.stand_in is not None and _private.version(weight.stand_in):
                    self._residence.drop(unit)
                    warnings.warn(
                        f"The edit to {weight.name} after unshard() is lost, as under FSDP2. "
                        "Make it inside shardwise.gathered(module, writeback=True).",
                        stacklevel=1,
                    )
                lending.take_back(weight)
