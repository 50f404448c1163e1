"""Finding the weights that a model modifies in place during a pass, and keeping those edits.

A forward edits an unsharded copy. The edit must reach later reads in the same pass, and then the
shards of all ranks.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._spec.codecs import Int8Codec
from shardwise._weights.unit import ShardedWeight, Unit, UnitState
from shardwise._weights.unsharded import Edits, UnshardedWeight
from shardwise._weights.write_back import low_precision_edit, write_back


class EditTracker:
    """Owns the running pass's `Edits`, and knows each unsharded weight that the model got."""

    def __init__(self) -> None:
        self.found = Edits()
        self._handed_out: dict[UnitState, list[weakref.ref[Tensor]]] = {}
        self._outlived: list[weakref.ref[Tensor]] = []
        """Weights of earlier passes, to which the model or its caller still refers."""
        self._trusted: weakref.WeakSet[UnitState] = weakref.WeakSet()
        """Units whose first forward made no edit that only a checksum shows."""
        self._watched: set[UnitState] = set()

    def hand_out(
        self,
        unit: Unit,
        outputs: Sequence[Tensor],
        read: Callable[[ShardedWeight], Tensor],
        *,
        in_forward: bool,
    ) -> None:
        """Turn the outputs of an `UnshardFunction` into `UnshardedWeight`s."""
        self._handed_out.setdefault(unit, []).extend(map(weakref.ref, outputs))
        UnshardedWeight.adopt(outputs, unit.weights, self.found, read)
        if in_forward and unit not in self._trusted:
            for output in (each for each in outputs if type(each) is UnshardedWeight):
                self._watched.add(unit)
                output.watch_values()

    def collect(self, unit: UnitState) -> None:
        """Bring `found` up to date for one unit."""
        if references := self._handed_out.get(unit):
            references[:] = [each for each in references if each() is not None]
            UnshardedWeight.report_edits(map(weakref.ref.__call__, references))

    def collect_all(self) -> None:
        for unit in list(self._handed_out):
            self.collect(unit)

    def prefer_edited(self, unit: UnitState, tensors: list[Tensor]) -> list[Tensor]:
        """A new all-gather has the shards' values, which lack this pass's edits."""
        if not self.found:
            return tensors
        return [self.found.get(*pair) for pair in zip(unit.weights, tensors, strict=True)]

    def check(self) -> None:
        """Raise for an edit that cannot be kept."""
        if self.found.with_grad is not None:
            raise RuntimeError(
                f"{self.found.with_grad.name}: a leaf Variable that requires grad is being used in "
                "an in-place operation. Edit it under torch.no_grad()."
            )
        for weight in self.found:
            if isinstance(weight.spec.codec, Int8Codec):
                raise RuntimeError(
                    f"{weight.name} was modified in place during forward, which "
                    "gather_dtype=torch.int8 does not support. Edit it between steps, or leave "
                    "out gather_dtype."
                )
            if weight.is_cast_down:
                raise low_precision_edit(weight)

    def report(self) -> dict[Any, int]:
        """This rank's part of the closing vote: for each unit, the mask of its edited weights."""
        masks: dict[Any, int] = {}
        for weight in self.found:
            key = ("edited", weight.unit_id)
            masks[key] = masks.get(key, 0) | 1 << weight.index
        return masks

    def write_back(self, union: Mapping[Any, int], units: Mapping[int, Unit]) -> list[Unit]:
        """Keep the edits that any rank reported. All ranks call this. Returns the edited units."""
        edited = [units[key[1]] for key in sorted(key for key in union if key[0] == "edited")]
        for unit in edited:
            for weight in unit.selected(union["edited", unit.id]):
                write_back(weight, self.found.get(weight), weight.dtype)
        torch.autograd.graph.increment_version([weight.shard for weight in self.found.tracked])
        return edited

    def end_pass(self) -> None:
        self._trusted |= self._watched - {weight.unit for weight in self.found.untracked_writes}
        for references in self._handed_out.values():
            for reference in references:
                if type(tensor := reference()) is UnshardedWeight:
                    tensor.end_of_pass()
                    self._outlived.append(reference)
        self.found, self._handed_out, self._watched = Edits(), {}, set()

    def expire_outlived(self) -> RuntimeError | None:
        """Before a forward, in which they would be stale. Returns the error if an edit is lost."""
        outlived, self._outlived, error = self._outlived, [], None
        for tensor in (reference() for reference in outlived):
            if type(tensor) is not UnshardedWeight:
                continue
            name = tensor.weight.name
            if tensor.expire():
                error = RuntimeError(
                    f"{name} was modified through a reference that an earlier forward had kept, "
                    "and which was only an unsharded copy. Read the weight from its module when "
                    "you edit it."
                )
        return error
