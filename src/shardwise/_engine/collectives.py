"""Starting the all-gathers and reduce-scatters that the schedule asks for."""

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from shardwise._comm.communicator import Communicator
from shardwise._comm.votes import Vote
from shardwise._engine.all_gather import AllGather, Slice, UnitAllGather
from shardwise._engine.executor import Executor
from shardwise._engine.gradients import Gradients
from shardwise._engine.reduce_scatter import ReduceScatter
from shardwise._spec.buckets import ALL_GATHER, REDUCE_SCATTER, Op
from shardwise._weights import unreduced
from shardwise._weights.unit import ShardedWeight, Unit, mask_of


class _Contribution(NamedTuple):
    grads: Mapping[ShardedWeight, Tensor]
    direct: bool


class Slices:
    """`reshard_after_forward=N`: between forward and backward, N ranks share each unsharded unit.

    Each keeps a slice of its bytes, so that backward's all-gather involves only those ranks.
    """

    def __init__(self) -> None:
        self.kept: weakref.WeakKeyDictionary[Unit, Slice] = weakref.WeakKeyDictionary()
        self._usable: dict[Unit, Slice] = {}
        self._keeps_new = False

    def current(self) -> int:
        """A bit for each unit of which this rank has a slice that is up to date."""
        return sum(
            1 << unit.id
            for unit, own in self.kept.items()
            if unit.transports.reshard is not None and own.versions == unit.versions()
            if own.dtypes == [weight.dtype for weight in unit.weights]
        )

    def begin(self, *, keeps_new: bool, usable: int) -> None:
        """The ranks have agreed on both. A slice that is `usable` stays so until the next call."""
        self._keeps_new = keeps_new
        self._usable = {e: self.kept.pop(e) for e in list(self.kept) if usable >> e.id & 1}

    def all_gather(self, unit: Unit) -> AllGather:
        keep = functools.partial(self.kept.__setitem__, unit) if self._keeps_new else None
        # A slice serves once, so that backward gives its memory back unit by unit.
        return AllGather(unit.weights, source=self._usable.pop(unit, None), keep_slice=keep)


class Collectives(Executor[ReduceScatter]):
    """The engine's executor. During a pass it owns every collective that is in flight."""

    def __init__(self, comm: Communicator) -> None:
        super().__init__()
        self._comm = comm
        self.gradients, self.slices = Gradients(), Slices()
        self.units: Mapping[int, Unit] = {}
        """During a pass, the units that all ranks have."""
        self.phase = ""
        self.serving_error: Exception | None = None
        """The first that this rank has had in the running pass while it served an exchange."""
        self.has_failed = False
        """Whether this rank has raised in the running pass."""
        self.observers: list[Callable[[str], None]] = []
        """Called wherever memory may have peaked, with a description of the moment."""

    def observe(self, when: str = "") -> None:
        for observer in self.observers:
            observer(when or f"{self.phase}, at {self.place}")

    def _unit(self, id: int) -> Unit:
        if id not in self.units:
            raise RuntimeError(
                "This sharded model or block does not exist on all ranks. Every rank must make "
                "each copy.deepcopy of a sharded model, and keep each model and block for as long "
                "as any rank calls it."
            )
        return self.units[id]

    # The schedule's commands

    def start_all_gather(self, ops: list[Op]) -> list[UnitAllGather]:
        units = [self._unit(op.unit) for op in ops]
        self.observe()
        if ops[0].is_exchange:
            weights = units[0].parallelism.exchanged_weights()
            return [UnitAllGather(AllGather(weights), range(len(weights)))]
        if units[0].transports.reshard is None:
            bucket = AllGather([weight for unit in units for weight in unit.weights])
        else:
            bucket = self.slices.all_gather(*units)  # Such a unit is alone in its bucket.
        ends = itertools.accumulate((len(unit.weights) for unit in units), initial=0)
        return [UnitAllGather(bucket, range(*pair)) for pair in itertools.pairwise(ends)]

    def add_gradients(
        self, ops: list[Op], bucket: ReduceScatter | None, gradients: _Contribution | None
    ) -> ReduceScatter:
        if bucket is None:
            weights = [weight for op in ops for weight in self._unit(op.unit).selected(op.mask)]
            bucket = ReduceScatter(weights, includes_accumulated=ops[0].includes_accumulated)
        if gradients is not None:
            bucket.add(gradients.grads, direct=gradients.direct)
        return bucket

    def start_reduce_scatter(
        self, ops: list[Op], bucket: ReduceScatter | None, gradients: _Contribution | None
    ) -> None:
        self.observe()
        if not self.schedule.has_large_all_gathers_left:
            self._comm.pool.release()
        self.gradients.make_way(self._unit(ops[0].unit))
        self.gradients.start(self.add_gradients(ops, bucket, gradients))

    def serve(self, op: Op) -> None:
        self._unit(op.unit).parallelism.serve(op)

    def agree(self, vote: Vote, waiting_for: Op | None) -> Vote:
        what = f"the others to finish a {self.phase}, after {self.place}"
        if waiting_for is not None:
            noun = "all-gather" if waiting_for.kind == ALL_GATHER else "gradients"
            what = f"the {noun} of {self._unit(waiting_for.unit).name}"
        return self._comm.agree(vote, what)

    # Gradients

    def reduce_scatter(
        self, unit: Unit, mask: int, grads: Mapping[ShardedWeight, Tensor], *, direct: bool
    ) -> None:
        """Reduce the weights in `mask`, of which this rank has `grads`.

        If the result may go `direct` into `.grad`, the unit's unreduced gradients go with them.
        """
        earlier = self.gradients.unreduced_of(unit) if direct else {}
        grads = dict(grads)
        for weight, local in earlier.items():
            local = local.to(self._comm.device)
            grads[weight] = local.add_(grads[weight]) if weight in grads else local
            unreduced.hand_over(weight)
        op = Op(
            REDUCE_SCATTER, unit.id, mask | mask_of(earlier), includes_accumulated=bool(earlier)
        )
        self.run(self.schedule.need(op), _Contribution(grads, direct))

    def reduce_deferred(self) -> None:
        """Reduce what was put off: all of it in a flush, and otherwise as the policies say."""
        gradients, takes_all = self.gradients, self.gradients.is_flushing
        # A unit that is not in `units` is one that other ranks have dropped already.
        for unit in gradients.units_with_unreduced():
            if unit.id in self.units and (takes_all or unit.grad_policy.reduce_scatter):
                self.reduce_scatter(unit, 0, {}, direct=True)
        for id in dict.fromkeys(weight.unit_id for weight in gradients.with_replica_gradient()):
            # A reduction that another rank has asked for meanwhile may have taken them.
            mask = mask_of(each for each in gradients.with_replica_gradient() if each.unit_id == id)
            if mask and id in self.units:
                policy = self.units[id].grad_policy
                if takes_all or (policy.reduce_scatter and policy.all_reduce):
                    self.reduce_scatter(self.units[id], mask, {}, direct=True)

    def stop_writing_grads(self) -> None:
        """This rank has failed, and contributes only zeros to the rest of the pass."""
        self._filling.clear()
        self.has_failed = True
        self.gradients.stop_writing_grads()
