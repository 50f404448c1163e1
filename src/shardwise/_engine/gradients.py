"""The reductions in flight, and where their results go."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from shardwise import _private
from shardwise._engine.reduce_scatter import ReduceScatter
from shardwise._weights import grads, unreduced
from shardwise._weights.unit import ShardedWeight, Unit, mask_of

Shards = dict[ShardedWeight, Tensor]


class Gradients:
    """Owns the running pass's reductions and their results, and knows which gradients are put off.

    A reduction advances one stage when a later one starts, and to its end once the pass has ended
    on all ranks. So all ranks start each all-reduce at the same place in the schedule.

    A result goes straight into `.grad` if this rank used the weight and nothing else wants it.
    Otherwise it is *pending* until the ranks know whether any of them used the weight.
    """

    def __init__(self) -> None:
        self._in_flight: list[tuple[ReduceScatter, set[ShardedWeight]]] = []
        """Each with the weights whose results go straight into `.grad`."""
        self._pending: Shards = {}
        self._pending_for_replicas: Shards = {}
        self._used: dict[int, int] = {}
        """By unit id, the mask of the weights that this rank has contributed to."""
        self._with_unreduced: weakref.WeakSet[Unit] = weakref.WeakSet()
        self._with_replica_gradient: weakref.WeakSet[ShardedWeight] = weakref.WeakSet()
        self.hooked: set[ShardedWeight] = set()
        """During a backward, the weights that have a gradient hook on any rank."""
        self._all_reduced: int | None = None
        """During a backward, the mask of the ids of the units that any rank wants all-reduced."""
        self.is_flushing = False
        """Whether the pass reduces all that was put off, whatever the units' policies say."""

    # The start of a backward

    def propose(self, units: Mapping[int, Unit]) -> dict[Any, int]:
        """A hook needs the mean, so all ranks must reduce a weight that has one on any of them.

        In the same way they all join an all-reduce that one wants, as for its last microbatch.
        """
        with _private.no_torch_function():
            hooked = grads.with_hooks(
                [weight for each in units.values() for weight in each.weights]
            )
        wanted = [
            1 << id
            for id, each in units.items()
            if each.grad_policy.all_reduce and each.transports.all_reduce is not None
        ]
        masks: dict[Any, int] = {"all-reduce": sum(wanted)}
        for weight in hooked:
            masks["hooked", weight.unit_id] = (
                masks.get(("hooked", weight.unit_id), 0) | 1 << weight.index
            )
        return masks

    def open(self, union: Mapping[Any, int], units: Mapping[int, Unit]) -> None:
        self._all_reduced = union.get("all-reduce")
        masks = {key[1]: mask for key, mask in union.items() if key[0] == "hooked"}
        self.hooked = {
            w for id in masks.keys() & units.keys() for w in units[id].selected(masks[id])
        }

    # Reductions

    def make_way(self, unit: Unit) -> None:
        """Advance earlier reductions, so that a new one can have their buffers."""
        sending = [each for each, _ in self._in_flight if each.has_buffers]
        may_stay_in_flight = sending[max(len(sending) - unit.grad_policy.max_in_flight + 1, 0) :]
        self._advance(lambda each: each not in may_stay_in_flight)

    def start(self, bucket: ReduceScatter) -> None:
        weights, policy = bucket.weights, bucket.unit.grad_policy
        hooked, earlier = set(grads.with_hooks(weights)), {}
        agreed = self._all_reduced
        is_wanted = policy.all_reduce if agreed is None else bool(agreed >> bucket.unit.id & 1)
        all_reduce = is_wanted or self.is_flushing or not self.hooked.isdisjoint(weights)
        for weight in weights if all_reduce and self._with_replica_gradient else ():
            self._with_replica_gradient.discard(weight)
            if (shard := unreduced.replica_shard_of(weight)) is not None:
                earlier[weight] = shard.to(weight.mesh.comm.device) / unreduced.replicas_of(weight)
                unreduced.hand_over(weight)
        bucket.start(earlier, all_reduce=all_reduce)
        direct = {weight for weight, is_direct in bucket.given.items() if is_direct}
        self._in_flight.append((bucket, direct - hooked - self.hooked))
        for weight in weights if policy.zero_unused else (*bucket.given, *earlier):
            self._used[weight.unit_id] = self._used.get(weight.unit_id, 0) | 1 << weight.index

    def finish_those_without_all_reduce(self) -> None:
        """Finish the reductions that need no further collective. This rank can do that alone."""
        while any(not bucket.has_replicas for bucket, _ in self._in_flight):
            self._advance(lambda each: not each.has_replicas)

    def _advance(self, is_due: Callable[[ReduceScatter], bool]) -> None:
        for entry in [each for each in self._in_flight if is_due(each[0])]:
            (bucket, direct), place = entry, self._in_flight.index(entry)
            del self._in_flight[place]  # So that one which raises is not advanced again.
            results = bucket.advance()
            if results is None:
                self._in_flight.insert(place, entry)
            for weight, shard in results or ():
                if bucket.skips_replicas:
                    _add(self._pending_for_replicas, weight, shard)
                elif weight in direct:
                    grads.accumulate(weight, shard)
                else:
                    _add(self._pending, weight, shard)

    # Gradients that are put off

    def defer(self, unit: Unit, unsharded: Shards) -> None:
        """Accumulate gradients without reducing them. Given none, note that the unit has some."""
        self._with_unreduced.add(unit)
        for weight, grad in unsharded.items():
            local = unreduced.make(weight)
            local.add_(grad.to(local.device))

    def note_put_off(self, weight: ShardedWeight) -> None:
        """The user has given it such a gradient, of either kind."""
        self._with_unreduced.add(weight.unit)
        self._with_replica_gradient.add(weight)

    def unreduced_of(self, unit: Unit) -> Shards:
        if unit not in self._with_unreduced:
            return {}
        found = {weight: unreduced.local_of(weight) for weight in unit.weights}
        return {weight: local for weight, local in found.items() if local is not None}

    def units_with_unreduced(self) -> list[Unit]:
        """In backward's order."""
        units = sorted(self._with_unreduced, key=lambda unit: -unit.id)
        return [unit for unit in units if self.unreduced_of(unit)]

    def with_replica_gradient(self) -> list[ShardedWeight]:
        """The weights whose gradients wait for the all-reduce, in backward's order."""
        weights = sorted(self._with_replica_gradient, key=lambda each: (-each.unit_id, each.index))
        return [each for each in weights if unreduced.replica_shard_of(each) is not None]

    def forget(self, unit: Unit) -> None:
        """Drop the unit's gradients that are put off."""
        for weight in (*self.unreduced_of(unit), *self.with_replica_gradient()):
            if weight.unit_id == unit.id:
                weight.shard.grad = None

    # The end of a pass

    def report(self) -> dict[Any, int]:
        """This rank's part of the closing vote."""
        report = {("used", id): mask for id, mask in self._used.items()}
        for unit in self.units_with_unreduced():
            report["unreduced", unit.id] = mask_of(self.unreduced_of(unit))
        return report

    def close(self, union: Mapping[Any, int], units: Mapping[int, Unit]) -> Shards:
        """Given all ranks' reports, return the pending results of weights that some rank used."""
        pending, for_replicas = self._finish_all()
        # A gradient is unreduced on all ranks or on none, as a DTensor's placements must be.
        for key, mask in union.items():
            if key[0] == "unreduced" and key[1] in units:
                self._with_unreduced.add(units[key[1]])
                for weight in units[key[1]].selected(mask):
                    unreduced.make(weight)

        def is_used(weight: ShardedWeight) -> bool:
            return bool(union.get(("used", weight.unit_id), 0) >> weight.index & 1)

        for weight in filter(is_used, for_replicas):
            unreduced.add_replica_shard(weight, for_replicas[weight])
            self._with_replica_gradient.add(weight)
        return {weight: pending[weight] for weight in filter(is_used, pending)}

    def _finish_all(self) -> tuple[Shards, Shards]:
        while self._in_flight:
            self._advance(lambda _: True)
        results = self._pending, self._pending_for_replicas
        self._pending, self._pending_for_replicas, self._used = {}, {}, {}
        self.hooked = set()
        return results

    def stop_writing_grads(self) -> None:
        """This rank has failed. Nothing more may reach `.grad`, which may have been cleared."""
        self._in_flight = [(bucket, set()) for bucket, _ in self._in_flight]

    def abandon(self) -> None:
        """The pass has ended on all ranks, and some rank has failed."""
        for bucket, _ in self._in_flight:
            bucket.abandon()
        self._in_flight = []
        self._finish_all()


def _add(sums: Shards, weight: ShardedWeight, shard: Tensor) -> None:
    sums[weight] = sums[weight].add_(shard) if weight in sums else shard
