"""One bucket's reduction: from unsharded gradients to shards of their mean over the ranks."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise import _private
from shardwise._comm.reduce_scatter_buffers import ReduceScatterBuffers
from shardwise._comm.timing import REDUCTIONS
from shardwise._files.stored import row_major
from shardwise._spec.bucket_layouts import Gradient, ReduceScatterLayout, reduce_scatter_layouts
from shardwise._weights.unit import ShardedWeight, bucket_name


def _gradients_of(
    weights: list[ShardedWeight], *, includes_accumulated: bool
) -> tuple[Gradient, ...]:
    """Each weight keeps the last, which holds until its spec or its dtypes change."""
    found = []
    for weight in weights:
        dtypes = (
            weight.local.dtype,
            getattr(weight.shard, "grad_dtype", None),
            includes_accumulated,
        )
        spec, known, gradient = weight.last_gradient
        if spec is not weight.spec or known != dtypes:
            computed, stored = weight.dtype, weight.grad_dtype
            given = torch.promote_types(stored, computed) if includes_accumulated else computed
            gradient = Gradient(
                weight.split, given, weight.spec.summed_dtype(dtypes[0], stored), stored
            )
            weight.last_gradient = weight.spec, dtypes, gradient
        found.append(gradient)
    return tuple(found)


@functools.lru_cache(maxsize=4096)
def _shard_geometry(layout: ReduceScatterLayout, rank: int) -> list[tuple[Any, ...]]:
    """The `as_strided` arguments for each gradient's shard in a row."""
    shapes = (split.local_shape(rank) for split in layout.splits)
    return [(shape, row_major(shape), at) for shape, at in zip(shapes, layout.starts, strict=True)]


class ReduceScatter:
    """A bucket of gradients on its way to the shards. It owns its buffers until they are summed.

    After `add` and `start`, each `advance` finishes one of up to three stages, and all of them
    overlap compute: the reduce-scatter, the all-reduce among replicas, and the copy to the host.
    A weight whose gradient was not added contributes zeros.
    """

    def __init__(self, weights: list[ShardedWeight], *, includes_accumulated: bool) -> None:
        self.weights, self.unit, self._name = weights, weights[0].unit, bucket_name(weights)
        self._comm, self._what = self.unit.mesh.comm, f"the gradients of {self._name}"
        self._replicas, transport = (
            self.unit.transports.all_reduce,
            self.unit.transports.reduce_scatter,
        )
        self._rank = transport.rank
        self.given: dict[ShardedWeight, bool] = {}
        """The weights that have been added, and whether each may go straight into `.grad`."""
        self._gradients = _gradients_of(weights, includes_accumulated=includes_accumulated)
        owner_sums = transport.owner_sums(transport.ranks)
        self._layouts = reduce_scatter_layouts(self._gradients, owner_sums=owner_sums)
        is_shared = weights[-1].unit_id != self.unit.id
        zero_padding = self.unit.grad_policy.hook is not None  # Only the hook reads the padding.
        self._buffers = [
            ReduceScatterBuffers(each, transport, is_staged=is_shared, zero_padding=zero_padding)
            for each in self._layouts
        ]
        self._totals: list[Tensor] = []
        self._works: list[Any] = []
        self._downloads: list[tuple[Tensor, Any]] = []
        self._next_stage: Callable[[], None] | None = self._sum

    def add(self, grads: Mapping[ShardedWeight, Tensor], *, direct: bool) -> None:
        """The gradients are copied at once: autograd may give them to a node that edits them."""
        with _private.profiled("reduce_scatter_copy_in", self._name):
            for layout, buffers in zip(self._layouts, self._buffers, strict=True):
                buffers.add([grads.get(self.weights[index]) for index in layout.indices])
        self.given.update(dict.fromkeys(grads, direct))

    def start(self, earlier: dict[ShardedWeight, Tensor], *, all_reduce: bool) -> None:
        """`earlier` has replica gradients of earlier backwards, to include in the all-reduce."""
        self._earlier = earlier
        self.skips_replicas = self.has_replicas and not all_reduce
        with _private.profiled("reduce_scatter", self._name):
            for buffers in self._buffers:  # All that may run out of memory comes first.
                buffers.close()
            with self._comm.watchdog.waiting(self._what):
                self._works = [work for buffers in self._buffers for work in buffers.start()]

    @property
    def has_buffers(self) -> bool:
        return bool(self._buffers)

    @property
    def has_replicas(self) -> bool:
        return self._replicas is not None

    def advance(self) -> list[tuple[ShardedWeight, Tensor]] | None:
        """Finish a stage. After the last, returns this rank's shard of each gradient."""
        with _private.profiled("reduce_scatter_wait", self._name):
            self._wait()
            stage, self._next_stage = self._next_stage, None
            assert stage is not None
            stage()
        if self._next_stage is not None:
            return None
        pairs = zip(self._layouts, self._totals, strict=True)
        return [each for layout, total in pairs for each in self._shards_in(layout, total)]

    def abandon(self) -> None:
        """Wait, and skip the remaining stages. All ranks call this at the same stage."""
        self._wait()
        self._finish_on_host()

    def _wait(self) -> None:
        works, self._works = self._works, []
        self._comm.wait(works, self._what, REDUCTIONS)

    def _shards_in(
        self, layout: ReduceScatterLayout, total: Tensor
    ) -> list[tuple[ShardedWeight, Tensor]]:
        pairs = zip(layout.indices, _shard_geometry(layout, self._rank), strict=True)
        return [(self.weights[index], total.as_strided(*geometry)) for index, geometry in pairs]

    def _sum(self) -> None:
        for layout, buffers in zip(self._layouts, self._buffers, strict=True):
            dtype = layout.stored
            if self.has_replicas:  # The all-reduce continues the sum, so it must be as exact.
                summed = {self._gradients[index].summed for index in layout.indices}
                dtype = functools.reduce(torch.promote_types, summed)
            self._totals.append(buffers.total(dtype, self.unit.grad_divisor))
        self._buffers = []
        if self._replicas is None:
            self._finish_on_device()
        elif not self.skips_replicas:
            for layout, total in zip(self._layouts, self._totals, strict=True):
                for weight, shard in self._shards_in(layout, total) if self._earlier else ():
                    if weight in self._earlier:
                        shard.add_(self._earlier.pop(weight))
                if total.numel():
                    with self._comm.watchdog.waiting(self._what):
                        self._works += self._replicas.all_reduce(total)
            self._next_stage = self._finish_on_device

    def _finish_on_device(self) -> None:
        hook, offloader = self.unit.grad_policy.hook, self.unit.mesh.offloader
        for index, layout in enumerate(self._layouts):
            total = self._totals[index]
            if total.dtype != layout.stored:
                total = self._totals[index] = total.to(layout.stored)
            if hook is not None:
                hook(total)
            if offloader is not None:
                self._downloads.append(offloader.download(total))
                self._next_stage = self._finish_on_host

    def _finish_on_host(self) -> None:
        for _, event in self._downloads:
            event.synchronize()
        self._totals = [copy for copy, _ in self._downloads]
