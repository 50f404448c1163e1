"""Turning full gradients into shards of their mean."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise import _private
from shardwise._comm import packing
from shardwise._comm.pool import Lease
from shardwise._files.stored import row_major
from shardwise._spec.layout import ReduceScatterLayout, has_peers, reduce_scatter_layout
from shardwise._weights.unit import Settings, ShardedWeight, name_of

_BLOCK = 1 << 20


def _staged_views(data: Tensor, layout: ReduceScatterLayout, dtype: torch.dtype) -> list[Tensor]:
    elements = data[: layout.staged * dtype.itemsize].view(dtype)
    return [
        elements[start : start + split.numel].view(split.shape)
        for split, start in zip(layout.splits, layout.staged_starts, strict=True)
    ]


@functools.cache
def _widest(*dtypes: torch.dtype) -> torch.dtype:
    return functools.reduce(torch.promote_types, dtypes)


def _gradient_dtype(weight: ShardedWeight, wide: bool) -> torch.dtype:
    """A `wide` reduce carries sums of earlier gradients, which are kept in the stored dtype."""
    return _widest(weight.grad_dtype, weight.dtype) if wide else weight.dtype


def _add_on_cpu(total: Tensor, addends: list[Tensor]) -> None:
    """Adding across dtypes makes a wide copy there, which blocks keep small."""
    blocks, *parts = (e.split(_BLOCK) if len(e) > _BLOCK else (e,) for e in (total, *addends))
    _private.add_all(blocks * len(parts), [block for part in parts for block in part])


class _Lane:
    """The gradients of a reduce that share their dtypes, in one message.

    One fused copy fills the whole outbox, so it needs all gradients at once. Those of a single
    unit come together, and go straight there. Units that share the message finish at different
    times, so their gradients first wait in a staging buffer, which takes one launch for each unit.
    """

    def __init__(
        self,
        weights: list[ShardedWeight],
        wire: torch.dtype,
        narrow: bool,
        *,
        wide: bool,
        shared: bool,
    ) -> None:
        self.weights, self._wire, self._narrow = weights, wire, narrow
        self.settings: Settings = weights[0].unit.settings
        self.layout = layout = reduce_scatter_layout(tuple(weight.split for weight in weights))
        self._indices = {weight: index for index, weight in enumerate(weights)}
        self._grads: list[Tensor | None] = [None] * len(weights)
        self._is_packed = False
        self._staging: Lease | None = None
        if shared:
            dtype = packing.chunk_cat_dtype({_gradient_dtype(e, wide) for e in weights}, wire)
            self._staging = self.settings.reducer.pool.take(layout.staged * dtype.itemsize)
            self._staged = self._staging.views(
                (_staged_views, layout, dtype), lambda data: _staged_views(data, layout, dtype)
            )

    def put(self, grads: Mapping[ShardedWeight, Tensor]) -> None:
        own = {self._indices[each]: grad for each, grad in grads.items() if each in self._indices}
        if not own:
            return
        if self._staging is None:
            self._pack([own.get(index) for index in range(len(self.weights))])
            return
        self._staging.follow()
        packing.copy_to_contiguous([self._staged[index] for index in own], list(own.values()))
        for index in own:
            self._grads[index] = self._staged[index]

    def _pack(self, grads: list[Tensor | None]) -> None:
        assert not self._is_packed
        transport, layout, wire = self.settings.reducer, self.layout, self._wire
        self.outbox = transport.pool.take(transport.ranks * layout.row * wire.itemsize)
        buffer = self.outbox.views(
            (layout, wire), lambda d: packing.ReduceScatterInput(d, layout, wire)
        )
        # Only the hook after a reduce reads the padding.
        buffer.fill(grads, zero_padding=self.settings.after_reduce is not None)
        self.block, self._is_packed = buffer.block, True

    def close(self) -> None:
        """All that may run out of memory, before any lane starts."""
        if self._staging is not None:
            self._staging.follow()
        if not self._is_packed:
            self._pack(self._grads)
        self._staging = None
        self.outbox.follow()
        transport, row, wire = self.settings.reducer, self.layout.row, self.block.dtype
        sends = has_peers(transport.ranks)
        rows = transport.inbox_rows(narrow=self._narrow) if sends else 0
        nbytes = rows * row * wire.itemsize
        self.lease = transport.pool.take(nbytes)
        self.inbox = self.lease.views(
            (rows, row, wire), lambda data: data[:nbytes].view(wire).view(rows, row)
        )

    def start(self) -> list[Any]:
        if not self.inbox.numel():
            self.addends = [self.block[0]]
            return []
        works, self.addends = self.settings.reducer.reduce(self.block, self.inbox)
        return works

    def _total(self, dtype: torch.dtype, divisor: float) -> Tensor:
        """The mean, in new memory: it becomes the gradient."""
        first, *others = self.addends
        wide = _widest(first.dtype, dtype, torch.float32)
        if first.dtype == wide and not others:
            total = torch.div(first, divisor)
        elif first.is_cpu:
            total = first.to(wide, copy=True)
            if others:
                _add_on_cpu(total, others)
            total.div_(divisor)
        else:
            rows = self.inbox if len(self.inbox) > len(others) else torch.stack(self.addends)
            total = rows.sum(0, dtype=wide).div_(divisor)
        return total if wide == dtype else total.to(dtype)

    def total(self) -> Tensor:
        """This rank's shards of the mean, or of its replica's share in that."""
        self.outbox.follow()
        self.lease.follow()
        first = self.weights[0]
        dtype = first.grad_dtype
        if self.settings.replicas is not None:
            dtype = _widest(*{weight.reduce_dtype for weight in self.weights})
        return self._total(dtype, self.settings.divisor or first.mesh.data_ranks)


@functools.lru_cache(maxsize=4096)
def _places(layout: ReduceScatterLayout, rank: int) -> list[tuple[Any, ...]]:
    shapes = (split.local_shape(rank) for split in layout.splits)
    return [(shape, row_major(shape), at) for shape, at in zip(shapes, layout.starts, strict=True)]


def shards_in(
    total: Tensor, weights: list[ShardedWeight]
) -> Iterator[tuple[ShardedWeight, Tensor]]:
    layout = reduce_scatter_layout(tuple(weight.split for weight in weights))
    for weight, place in zip(weights, _places(layout, weights[0].mesh.shard.rank), strict=True):
        yield weight, total.as_strided(*place)


class ReduceScatter:
    """One reduce. A weight whose gradient is not `put` before the `start` contributes zeros.

    It has up to three stages, each of which overlaps compute: among the ranks that shard, among
    the replicas, and to the host.
    """

    def __init__(self, weights: list[ShardedWeight], *, wide: bool) -> None:
        unit, name = weights[0].unit, name_of(weights)
        self.weights, self._settings, self._comm = weights, unit.settings, unit.mesh.comm
        self._what, self._label = f"the gradients of {name}", f"shardwise: reduce {name}"
        self.given: dict[ShardedWeight, bool] = {}
        """The weights that have been put, and whether each may go straight into `.grad`."""
        groups: dict[tuple[torch.dtype, bool, torch.dtype], list[ShardedWeight]] = {}
        for weight in weights:
            stored, total = weight.grad_dtype, weight.reduce_dtype
            wire = unit.settings.reducer.wire_dtype(_gradient_dtype(weight, wide), total)
            groups.setdefault((wire, wire != total, stored), []).append(weight)
        self._groups = list(groups.values())
        self._totals: list[Tensor] = []
        self._works: list[Any] = []
        self._downloads: list[tuple[Tensor, Any]] = []
        self._next: Callable[[], None] | None = self._sum
        shared = weights[-1].unit is not unit
        self._lanes = [
            _Lane(group, *key[:2], wide=wide, shared=shared) for key, group in groups.items()
        ]

    def put(self, grads: Mapping[ShardedWeight, Tensor], *, direct: bool) -> None:
        """They are copied at once: autograd may give the same tensor to a node that edits it."""
        with _private.profiled(f"{self._label}, packing"):
            for lane in self._lanes:
                lane.put(grads)
        self.given.update(dict.fromkeys(grads, direct))

    def start(self, local: dict[ShardedWeight, Tensor], *, across: bool) -> None:
        """`local` has what earlier reduces have left out of the sum among replicas."""
        self._local = local
        self.is_partial = not across and self.has_replicas
        """Whether the result is only this replica's share."""
        with _private.profiled(self._label):
            for lane in self._lanes:
                lane.close()
            with self._comm.watchdog.waiting(self._what):
                self._works = [work for lane in self._lanes for work in lane.start()]

    @property
    def has_buffers(self) -> bool:
        return bool(self._lanes)

    @property
    def has_replicas(self) -> bool:
        return self._settings.replicas is not None

    def abandon(self) -> None:
        """All ranks call this at the same stage."""
        self._wait()
        self._finish_on_host()

    def _wait(self) -> None:
        works, self._works = self._works, []
        self._comm.wait(works, self._what)

    def advance(self) -> list[tuple[ShardedWeight, Tensor]] | None:
        """Finish a stage. After the last, returns this rank's shard of each mean gradient."""
        with _private.profiled(f"{self._label}, finishing"):
            self._wait()
            stage, self._next = self._next, None
            assert stage is not None
            stage()
        if self._next is not None:
            return None
        return [
            p for pair in zip(self._totals, self._groups, strict=True) for p in shards_in(*pair)
        ]

    def _sum(self) -> None:
        self._totals, self._lanes = [lane.total() for lane in self._lanes], []
        replicas = self._settings.replicas
        if replicas is None:
            return self._finish_on_device()
        if self.is_partial:
            return None
        for total, group in zip(self._totals, self._groups, strict=True):
            for weight, shard in shards_in(total, group) if self._local else ():
                if weight in self._local:
                    shard.add_(self._local.pop(weight))
            if total.numel():
                with self._comm.watchdog.waiting(self._what):
                    self._works += replicas.sum(total)
        self._next = self._finish_on_device
        return None

    def _finish_on_device(self) -> None:
        settings = self._settings
        for index, group in enumerate(self._groups):
            total = self._totals[index]
            if total.dtype != group[0].grad_dtype:
                total = self._totals[index] = total.to(group[0].grad_dtype)
            if settings.after_reduce is not None:
                settings.after_reduce(total)
            if settings.host is not None:
                self._downloads.append(settings.host.download(total))
                self._next = self._finish_on_host

    def _finish_on_host(self) -> None:
        for _, event in self._downloads:
            event.synchronize()
        self._totals = [copy for copy, _ in self._downloads]
