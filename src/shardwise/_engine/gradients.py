"""Where reduced gradients go: into `.grad`, to autograd, or nowhere if no rank used the weight."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._engine.reduce_scatter import ReduceScatter
from shardwise._weights import unreduced
from shardwise._weights.shard_tensor import Lineage, marked
from shardwise._weights.unit import ShardedWeight, Unit, mask_of


class Contribution(NamedTuple):
    """This rank's full gradients for one reduce."""

    grads: Mapping[ShardedWeight, Tensor]
    direct: bool
    """Whether the result may go straight into `.grad`, without autograd seeing it."""


def has_hooks(weight: ShardedWeight) -> bool:
    return bool(_private.hooks_of(weight.shard) or _private.accumulate_hooks_of(weight.shard))


def accumulate(weight: ShardedWeight, part: Tensor) -> None:
    shard, grad = weight.shard, weight.shard.grad
    if grad is None:
        shard.grad = _private.like(shard, part)
    elif (full := unreduced.part_of(weight)) is not None:
        unreduced.add_reduced(weight, full, part)
    elif isinstance(grad, DTensor) and grad.placements == shard.placements:
        _private.local(grad).add_(part)
    else:
        shard.grad = grad + _private.like(shard, part)


def for_autograd(weight: ShardedWeight, part: Tensor) -> DTensor:
    """A mean gradient in the form of `.grad`, so that adding the two needs no communication."""
    full = unreduced.part_of(weight)
    if full is None:
        return _private.like(weight.shard, part)
    full = torch.zeros_like(full)
    unreduced.add_reduced(weight, full, part)
    return unreduced.wrap(weight, full)


def deliver(results: dict[ShardedWeight, Tensor]) -> None:
    """Accumulate mean gradients that no backward of this rank will, and run their hooks."""
    while results:
        weight, part = results.popitem()
        if has_hooks(weight) and weight.shard.requires_grad:
            adapt_hooks(weight)
            _private.backward_into(weight.shard, for_autograd(weight, part))
        else:
            with _private.hidden():
                accumulate(weight, part)


class _Hook:
    """A user's gradient hook. It never gets `None`, and may mix in plain full-size tensors."""

    def __init__(self, hook: Callable[[Tensor], Tensor | None], weight_id: int) -> None:
        self._hook, self._weight_id = hook, weight_id

    def __call__(self, grad: DTensor | None) -> Tensor | None:
        if grad is None:
            return None
        with _private.plain_as_replicated():
            result = self._hook(marked(grad, Lineage(self._weight_id)))
        if result is None or not isinstance(grad, DTensor):
            return result
        if not isinstance(result, DTensor):
            result = DTensor.from_local(result, grad.device_mesh, run_check=False)
        return result.redistribute(placements=grad.placements)


def adapt_hooks(weight: ShardedWeight) -> None:
    hooks = _private.hooks_of(weight.shard)
    for key, hook in hooks.items():
        if not isinstance(hook, _Hook):
            hooks[key] = _Hook(hook, weight.id)


class Gradients:
    """The reduces of the running pass, and their results.

    A reduce moves on a stage when a later one starts, and when the pass has ended on all ranks.
    So all ranks start the sums among replicas at the same places in the schedule.
    """

    def __init__(self) -> None:
        self._in_flight: list[tuple[ReduceScatter, set[ShardedWeight]]] = []
        self._held: dict[ShardedWeight, Tensor] = {}
        self._used: dict[Unit, int] = {}
        self._deferring: weakref.WeakSet[Unit] = weakref.WeakSet()
        self._partial: dict[ShardedWeight, Tensor] = {}
        self._unshared: weakref.WeakSet[ShardedWeight] = weakref.WeakSet()
        self.is_flushing = False

    def make_way(self, unit: Unit) -> None:
        """Before a reduce is packed, so that it can have the buffers of the last one."""
        sending = [each for each, _ in self._in_flight if each.has_buffers]
        allowed = sending[max(len(sending) - unit.settings.reduces_in_flight + 1, 0) :]
        self._advance(lambda each: each not in allowed)

    def start(self, reduce: ReduceScatter) -> None:
        weights, settings = reduce.weights, reduce.weights[0].unit.settings
        hooked, local = set(filter(has_hooks, weights)), {}
        across = settings.sync_replicas or self.is_flushing or bool(hooked)
        for weight in weights if across and self._unshared else ():
            self._unshared.discard(weight)
            if (shard := unreduced.unshared_of(weight)) is not None:
                local[weight] = shard.to(weight.mesh.comm.device) / weight.mesh.replicate.ranks
                weight.shard.grad = None
        reduce.start(local, across=across)
        direct = {weight for weight, is_direct in reduce.given.items() if is_direct}
        self._in_flight.append((reduce, direct - hooked))
        for weight in weights if settings.zero_unused else (*reduce.given, *local):
            self._used[weight.unit] = self._used.get(weight.unit, 0) | 1 << weight.index

    def land_alone(self) -> None:
        """Finish the reduces for which the other ranks have started all that they have to."""
        while any(not reduce.has_replicas for reduce, _ in self._in_flight):
            self._advance(lambda each: not each.has_replicas)

    def _advance(self, is_due: Callable[[ReduceScatter], bool]) -> None:
        for entry in [each for each in self._in_flight if is_due(each[0])]:
            (reduce, direct), place = entry, self._in_flight.index(entry)
            del self._in_flight[place]
            results = reduce.advance()
            if results is None:
                self._in_flight.insert(place, entry)
            for weight, part in results or ():
                if reduce.is_partial:
                    _add(self._partial, weight, part)
                elif weight in direct:
                    accumulate(weight, part)
                else:
                    _add(self._held, weight, part)

    def defer(self, unit: Unit, grads: Mapping[ShardedWeight, Tensor]) -> None:
        self._deferring.add(unit)
        for weight, grad in grads.items():
            part = unreduced.make(weight)
            part.add_(grad.to(part.device))

    def expect_unreduced(self, unit: Unit) -> None:
        self._deferring.add(unit)

    def deferred(self, unit: Unit) -> dict[ShardedWeight, Tensor]:
        if unit not in self._deferring:
            return {}
        parts = {weight: unreduced.part_of(weight) for weight in unit.weights}
        return {weight: part for weight, part in parts.items() if part is not None}

    def deferring_units(self) -> list[Unit]:
        """The units that have unreduced gradients, in backward's order."""
        units = sorted(self._deferring, key=lambda unit: -unit.id)
        return [unit for unit in units if self.deferred(unit)]

    def unshared(self) -> list[ShardedWeight]:
        """The weights with gradients that the other replicas have yet to hear of."""
        waiting = (each for each in self._unshared if unreduced.unshared_of(each) is not None)
        return sorted(waiting, key=lambda weight: (-weight.unit.id, weight.index))

    def report(self) -> dict[Any, int]:
        report = {("used", unit.id): mask for unit, mask in self._used.items()}
        for unit in self.deferring_units():
            report["deferred", unit.id] = mask_of(self.deferred(unit))
        return report

    def close(
        self, union: Mapping[Any, int], units: Mapping[int, Unit]
    ) -> dict[ShardedWeight, Tensor]:
        """The results that have not gone into `.grad`, for the weights that some rank used."""
        held, partial = self._land()
        # A gradient is unreduced on all ranks or on none, as a DTensor's placement must be.
        for key, mask in union.items():
            if key[0] == "deferred" and key[1] in units:
                self._deferring.add(units[key[1]])
                for weight in units[key[1]].selected(mask):
                    unreduced.make(weight)

        def is_used(weight: ShardedWeight) -> bool:
            return bool(union.get(("used", weight.unit.id), 0) >> weight.index & 1)

        for weight in filter(is_used, partial):
            unreduced.add_unshared(weight, partial[weight])
            self._unshared.add(weight)
        return {weight: held[weight] for weight in filter(is_used, held)}

    def _land(self) -> tuple[dict[ShardedWeight, Tensor], dict[ShardedWeight, Tensor]]:
        while self._in_flight:
            self._advance(lambda _: True)
        results, self._held, self._partial, self._used = (self._held, self._partial), {}, {}, {}
        return results

    def disown(self) -> None:
        """After an error, nothing more reaches `.grad`: the caller may have cleared it."""
        self._in_flight = [(reduce, set()) for reduce, _ in self._in_flight]

    def abandon(self) -> None:
        """The pass has ended on all ranks, and some rank has failed."""
        for reduce, _ in self._in_flight:
            reduce.abandon()
        self._in_flight = []
        self._land()

    def forget(self, unit: Unit) -> None:
        """Drop the unit's gradients that wait for other ranks."""
        for weight in (*self.deferred(unit), *(w for w in self.unshared() if w.unit is unit)):
            weight.shard.grad = None


def _add(sums: dict[ShardedWeight, Tensor], weight: ShardedWeight, part: Tensor) -> None:
    sums[weight] = sums[weight].add_(part) if weight in sums else part
