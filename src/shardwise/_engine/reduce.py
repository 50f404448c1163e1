"""Turning one unit's full gradients into shards of their mean."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise import _private
from shardwise._engine.unit import Settings, Weight
from shardwise._layout import ReduceLayout, reduce_layout
from shardwise._wire import pieces
from shardwise._wire.link import Link


class _Views(NamedTuple):
    block: Tensor
    parts: list[list[Tensor]]
    """For each weight, where its gradient goes."""


def _views(data: Tensor, layout: ReduceLayout, dtype: torch.dtype) -> _Views:
    ranks = layout.splits[0].ranks
    block = data[: ranks * layout.row * dtype.itemsize].view(dtype).view(ranks, layout.row)
    # Padding is summed and never read. Old bytes there could be denormals, which are slow.
    block.zero_()
    parts = [
        pieces.row_parts(block[:, start : start + split.piece], split)
        for split, start in zip(layout.splits, layout.starts, strict=True)
    ]
    return _Views(block, parts)


class _Lane:
    """The gradients of a reduce that share their dtypes, in one message."""

    def __init__(
        self, weights: list[Weight], grads: Mapping[Weight, Tensor], wire: torch.dtype
    ) -> None:
        self.weights = weights
        self.settings: Settings = weights[0].unit.settings
        transport = self.settings.reducer
        self.layout = layout = reduce_layout(tuple(weight.split for weight in weights))
        row_bytes = layout.row * wire.itemsize
        self.outbox = transport.pool.take(transport.ranks * row_bytes)
        self.block, parts = self.outbox.views((layout, wire), lambda d: _views(d, layout, wire))
        targets, sources = [], []
        for weight, own in zip(weights, parts, strict=True):
            if weight in grads:
                targets += own
                sources += pieces.full_parts(grads[weight], weight.split)
            else:
                for part in own:
                    part.zero_()
        if targets:
            _private.copy_all(targets, sources)
        rows = transport.inbox_rows() if transport.ranks > 1 else 0
        self.lease = transport.pool.take(rows * row_bytes)
        self.inbox = self.lease.data[: rows * row_bytes].view(wire).view(rows, layout.row)
        self.addends = [self.block[0]]

    def start(self) -> list[Any]:
        works, self.addends = self.settings.reducer.reduce(self.block, self.inbox)
        return works

    def _total(self, dtype: torch.dtype, divisor: float) -> Tensor:
        """The mean, in new memory: it becomes the gradient."""
        first, *others = self.addends
        wide = torch.promote_types(torch.promote_types(first.dtype, dtype), torch.float32)
        if first.dtype == wide:
            if not others:
                return torch.div(first, divisor).to(dtype)
            total = torch.add(first, others.pop(0))
        else:
            total = first.to(wide)
        if others and first.dtype != wide:
            # Adding across dtypes would allocate a temporary on CPU.
            lease = self.settings.reducer.pool.take(total.nbytes)
            scratch = lease.data[: total.nbytes].view(wide)
            for addend in others:
                total.add_(scratch.copy_(addend))
        else:
            for addend in others:
                total.add_(addend)
        return total.div_(divisor).to(dtype)

    def finish(self, rank: int, ranks: int) -> Iterator[tuple[Weight, Tensor]]:
        self.outbox.follow()
        self.lease.follow()
        total = self._total(self.weights[0].grad_dtype, self.settings.divisor or ranks)
        if self.settings.after_reduce is not None:
            self.settings.after_reduce(total)
        for weight, start in zip(self.weights, self.layout.starts, strict=True):
            yield weight, pieces.shard_in(total[start:], weight.split, rank)


class Reduce:
    """One reduce under way. A weight that is not in `grads` contributes zeros."""

    def __init__(
        self, weights: list[Weight], grads: Mapping[Weight, Tensor], link: Link, *, wide: bool
    ) -> None:
        unit = weights[0].unit
        self._link = link
        self._what = f"the gradients of {unit.name}"
        groups: dict[tuple[torch.dtype, torch.dtype], list[Weight]] = {}
        for weight in weights:
            stored = weight.grad_dtype
            dtype = torch.promote_types(stored, weight.dtype) if wide else weight.dtype
            wire = unit.settings.reducer.wire_dtype(dtype, weight.reduce_dtype)
            groups.setdefault((wire, stored), []).append(weight)
        self._lanes = [_Lane(group, grads, wire) for (wire, _), group in groups.items()]
        self._works = []
        if link.ranks > 1:
            with link.watch.waiting(self._what):
                self._works = [w for lane in self._lanes if lane.layout.row for w in lane.start()]

    def wait(self) -> None:
        works, self._works = self._works, []
        self._link.wait(works, self._what)

    def finish(self) -> list[tuple[Weight, Tensor]]:
        """This rank's shard of each mean gradient."""
        self.wait()
        link = self._link
        return [pair for lane in self._lanes for pair in lane.finish(link.rank, link.ranks)]
