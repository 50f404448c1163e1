"""A forward without gradients that only this rank runs, on weights that the others send it."""

from typing import NamedTuple, NoReturn

from torch import Tensor

from shardwise import _private
from shardwise._engine.lone_ranks import LoneRanks
from shardwise._weights import aliases
from shardwise._weights.holdings import Part
from shardwise._weights.unit import Hold, Unit

_CURE = (
    "Call it on every rank, or on one inside `with shardwise.gathered(model):`, which all enter."
)


def is_possible(unit: Unit) -> bool:
    """A split layer computes on several ranks, and an encoded weight is made by all of them."""
    is_plain = all(each.spec.codec.is_transparent for each in unit.weights)
    return is_plain and not unit.parallelism.is_active


class _Copies(NamedTuple):
    tensors: tuple[Tensor, ...]
    checksums: list[int]


class LoneCall:
    """Owns the full copies of the units that are running."""

    def __init__(self, lone: LoneRanks) -> None:
        self._lone = lone
        self._copies: dict[Unit, _Copies] = {}

    def unshard(self, unit: Unit) -> tuple[Tensor, ...]:
        if unit not in self._copies:
            if not is_possible(unit):
                refuse(f"uses {unit.name}, which needs all ranks")
            with _private.hidden():
                found = self._lone.read(lambda: [Part.of(w.shard, "weight") for w in unit.weights])
                pairs = zip(unit.weights, found, strict=True)
                tensors = tuple(each.to(w.mesh.comm.device, w.dtype) for w, each in pairs)
                for weight, each in zip(unit.weights, tensors, strict=True):
                    if weight.shard.requires_grad:
                        each.requires_grad_().register_hook(lambda _: refuse("trains weights"))
            self._copies[unit] = _Copies(tensors, list(map(aliases.checksum, tensors)))
        return self._copies[unit].tensors

    def free(self, *, everything: bool) -> None:
        """Free the copies of units that have returned. An edit to one would be lost, and raises."""
        for unit in [each for each in self._copies if everything or not each.holds[Hold.CALL]]:
            tensors, checksums = self._copies.pop(unit)
            if list(map(aliases.checksum, tensors)) != checksums:
                refuse(f"edits a weight of {unit.name}")


def refuse(what: str) -> NoReturn:
    raise RuntimeError(f"This rank calls the model alone, and that call {what}. {_CURE}")
