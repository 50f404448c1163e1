"""The buffers of one reduce-scatter: copying gradients in before it, and adding up after it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import _private
from shardwise._comm import packing
from shardwise._comm.transport import Transport
from shardwise._spec import layout as layouts
from shardwise._spec.bucket_layouts import ReduceScatterLayout

_CPU_BLOCK = 1 << 20


def _staging_views(data: Tensor, layout: ReduceScatterLayout) -> list[Tensor]:
    elements = data[: layout.staging_bytes].view(layout.staging_dtype)
    return [
        elements[start : start + split.numel].view(split.shape)
        for split, start in zip(layout.splits, layout.staging_starts, strict=True)
    ]


class ReduceScatterBuffers:
    """Owns the collective's input and output, and in a bucket of several units a staging buffer.

    One fused copy fills the input, so it needs all gradients at once. Those of a single unit come
    together, and go straight there. Several units finish at different times, so their gradients
    first wait in the staging buffer, which takes one launch for each unit. The last unit's
    large gradients have nothing to wait for, and skip it.
    """

    def __init__(
        self,
        layout: ReduceScatterLayout,
        transport: Transport,
        *,
        is_staged: bool,
        zero_padding: bool,
    ) -> None:
        self._layout, self._transport, self._zero_padding = layout, transport, zero_padding
        self._staged: dict[int, Tensor] = {}
        self._staging = transport.pool.take(layout.staging_bytes) if is_staged else None
        self._is_filled = False

    def add(self, grads: Sequence[Tensor | None]) -> None:
        """One unit's gradients, at their places in the layout."""
        given = {index: grad for index, grad in enumerate(grads) if grad is not None}
        if not given:
            return
        assert not self._is_filled
        if self._staging is None:
            self._fill(given)
            return
        layout, large = self._layout, {}
        if len(given.keys() | self._staged.keys()) == len(grads):
            large = {i: grad for i, grad in given.items() if grad.nbytes >= packing.LAUNCH_BYTES}
        views = self._staging.views((_staging_views, layout), lambda d: _staging_views(d, layout))
        small = {index: views[index] for index in given if index not in large}
        self._staging.follow()
        packing.copy_to_contiguous(list(small.values()), [given[index] for index in small])
        self._staged |= small
        if large:
            self._fill(large)

    def _fill(self, unstaged: dict[int, Tensor]) -> None:
        layout, transport = self._layout, self._transport
        self._input = transport.pool.take(transport.ranks * layout.row_bytes)
        buffer = self._input.views(layout, lambda data: packing.ReduceScatterInput(data, layout))
        grads = list(map((self._staged | unstaged).get, range(len(layout.splits))))
        staged = self._staged.keys() - unstaged.keys()
        buffer.fill(grads, zero_padding=self._zero_padding, staged=staged)
        self._block, self._is_filled = buffer.block, True

    def close(self) -> None:
        """Fill the input, with zeros for what has not been added, and take the output buffer."""
        if self._staging is not None:
            self._staging.follow()
        if not self._is_filled:
            self._fill({})
        self._staging = None
        self._input.follow()
        layout, transport, rows = self._layout, self._transport, 0
        if layouts.has_peers(transport.ranks):
            rows = transport.inbox_rows(transport.ranks, is_narrow=layout.is_narrow)
        nbytes = rows * layout.row_bytes
        self._output = transport.pool.take(nbytes)
        self._inbox = self._output.views(
            (rows, layout.row, layout.wire_dtype),
            lambda data: data[:nbytes].view(layout.wire_dtype).view(rows, layout.row),
        )

    def start(self) -> list[Any]:
        if not self._inbox.numel():
            self._addends = [self._block[0]]
            return []
        works, self._addends = self._transport.reduce_scatter(self._block, self._inbox)
        return works

    def total(self, dtype: torch.dtype, divisor: float) -> Tensor:
        """After the wait: this rank's row of the mean, in new memory, which becomes `.grad`."""
        self._input.follow()
        self._output.follow()
        first, *others = self._addends
        wide = torch.promote_types(torch.promote_types(first.dtype, dtype), torch.float32)
        if first.dtype == wide and not others:
            total = torch.div(first, divisor)
        elif first.is_cpu:
            total = first.to(wide, copy=True)
            if others:
                _add_on_cpu(total, others)
            total.div_(divisor)
        else:
            rows = self._inbox if len(self._inbox) > len(others) else torch.stack(self._addends)
            total = rows.sum(0, dtype=wide).div_(divisor)
        return total if wide == dtype else total.to(dtype)


def _add_on_cpu(total: Tensor, addends: list[Tensor]) -> None:
    """Adding across dtypes makes a wide copy there, which blocks keep small."""
    blocks, *parts = (
        e.split(_CPU_BLOCK) if len(e) > _CPU_BLOCK else (e,) for e in (total, *addends)
    )
    _private.add_all(blocks * len(parts), [block for part in parts for block in part])
