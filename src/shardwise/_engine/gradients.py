"""Where reduced gradients go: into `.grad`, to autograd, or nowhere if no rank used the weight."""

import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._engine import unreduced
from shardwise._engine.reduce import Reduce
from shardwise._engine.unit import Unit, Weight, mask_of
from shardwise._wire.link import Link


class Contribution(NamedTuple):
    """This rank's full gradients for one reduce."""

    grads: Mapping[Weight, Tensor]
    direct: bool
    """Whether the result may go straight into `.grad`, without autograd seeing it."""


NOTHING = Contribution({}, direct=False)


def has_hooks(weight: Weight) -> bool:
    return bool(_private.hooks_of(weight.shard) or _private.accumulate_hooks_of(weight.shard))


def accumulate(weight: Weight, part: Tensor) -> None:
    shard, grad = weight.shard, weight.shard.grad
    if grad is None:
        shard.grad = _private.like(shard, part)
    elif (full := unreduced.part_of(weight)) is not None:
        unreduced.add_reduced(weight, full, part)
    elif isinstance(grad, DTensor) and grad.placements == shard.placements:
        _private.local(grad).add_(part)
    else:
        shard.grad = grad + _private.like(shard, part)


def for_autograd(weight: Weight, part: Tensor) -> DTensor:
    """A mean gradient in the form of `.grad`, so that adding the two needs no communication."""
    full = unreduced.part_of(weight)
    if full is None:
        return _private.like(weight.shard, part)
    full = torch.zeros_like(full)
    unreduced.add_reduced(weight, full, part)
    return unreduced.wrap(weight, full)


def deliver(results: dict[Weight, Tensor]) -> None:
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

    def __init__(self, hook: Callable[[Tensor], Tensor | None]) -> None:
        self._hook = hook

    def __call__(self, grad: DTensor | None) -> Tensor | None:
        if grad is None:
            return None
        with _private.plain_as_replicated():
            result = self._hook(grad)
        if result is None or not isinstance(grad, DTensor):
            return result
        if not isinstance(result, DTensor):
            result = DTensor.from_local(result, grad.device_mesh, run_check=False)
        return result.redistribute(placements=grad.placements)


def adapt_hooks(weight: Weight) -> None:
    hooks = _private.hooks_of(weight.shard)
    for key, hook in hooks.items():
        if not isinstance(hook, _Hook):
            hooks[key] = _Hook(hook)


class Gradients:
    """The reduces of the running pass, and their results."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._in_flight: deque[tuple[Reduce, set[Weight]]] = deque()
        self._held: dict[Weight, Tensor] = {}
        self._used: dict[Unit, int] = {}
        self._deferring: weakref.WeakSet[Unit] = weakref.WeakSet()

    def start(self, unit: Unit, mask: int, wide: bool, given: Contribution) -> None:
        while len(self._in_flight) >= unit.settings.reduces_in_flight:
            self._land()
        reduce = Reduce(unit.selected(mask), given.grads, self._link, wide=wide)
        direct = {weight for weight in given.grads if given.direct and not has_hooks(weight)}
        self._in_flight.append((reduce, direct))
        used = mask if unit.settings.zero_unused else mask_of(given.grads)
        self._used[unit] = self._used.get(unit, 0) | used

    def land(self) -> None:
        while self._in_flight:
            self._land()

    def _land(self) -> None:
        reduce, direct = self._in_flight.popleft()
        for weight, part in reduce.finish():
            if weight in direct:
                accumulate(weight, part)
            elif weight in self._held:
                self._held[weight].add_(part)
            else:
                self._held[weight] = part

    def defer(self, unit: Unit, grads: Mapping[Weight, Tensor]) -> None:
        self._deferring.add(unit)
        for weight, grad in grads.items():
            unreduced.make(weight).add_(grad)

    def expect_unreduced(self, unit: Unit) -> None:
        self._deferring.add(unit)

    def deferred(self, unit: Unit) -> dict[Weight, Tensor]:
        if unit not in self._deferring:
            return {}
        parts = {weight: unreduced.part_of(weight) for weight in unit.weights}
        return {weight: part for weight, part in parts.items() if part is not None}

    def deferring_units(self) -> list[Unit]:
        """The units that have unreduced gradients, in backward's order."""
        units = sorted(self._deferring, key=lambda unit: -unit.id)
        return [unit for unit in units if self.deferred(unit)]

    def report(self) -> dict[Any, int]:
        report = {("used", unit.id): mask for unit, mask in self._used.items()}
        for unit in self.deferring_units():
            report["deferred", unit.id] = mask_of(self.deferred(unit))
        return report

    def close(self, union: Mapping[Any, int], units: Mapping[int, Unit]) -> dict[Weight, Tensor]:
        """The results that have not gone into `.grad`, for the weights that some rank used."""
        self.land()
        held, self._held, self._used = self._held, {}, {}
        # A gradient is unreduced on all ranks or on none, as a DTensor's placement must be.
        for key, mask in union.items():
            if key[0] == "deferred" and key[1] in units:
                self._deferring.add(units[key[1]])
                for weight in units[key[1]].selected(mask):
                    unreduced.make(weight)
        return {
            weight: part
            for weight, part in held.items()
            if union.get(("used", weight.unit.id), 0) >> weight.index & 1
        }

    def abandon(self) -> None:
        """After an error, nothing more reaches `.grad`: the caller may have cleared it."""
        while self._in_flight:
            self._in_flight.popleft()[0].wait()
        self._held, self._used = {}, {}
