"""Copying many tensors into a communication buffer with a few kernel launches.

Torch's fused copies launch one kernel on CUDA only if every operand qualifies. Otherwise they fall
back, in silence, to one kernel for each tensor. The functions here hand them only the tensors that
qualify, and copy the others separately, so that one odd tensor does not slow down the rest.
"""

from collections.abc import Container, Sequence

import torch
from torch import Tensor

from shardwise import _private
from shardwise._spec import pieces
from shardwise._spec.bucket_layouts import ReduceScatterLayout, Run, chunk_cat_dtype

CPU_CHUNK_CAT_BYTES: float = 1 << 20
"""The largest buffer that `chunk_cat` fills on a CPU. It has no kernel there, and its fallback
makes a temporary copy of each tensor that it casts or pads. Plain copies need no such memory."""

LAUNCH_BYTES = 2 << 20
"""A copy of about this size takes a GPU as long as a kernel launch does."""

_CHUNK_CAT_LAUNCHES = 2
"""It uploads a table of addresses, and then runs its kernel."""


def copy_to_contiguous(
    targets: Sequence[Tensor], sources: Sequence[Tensor], *, non_blocking: bool = False
) -> None:
    """A foreach copy, whose fast path casts but needs equal strides on both sides."""
    groups: dict[bool, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if source.numel():
            group = groups.setdefault(source.is_contiguous(), ([], []))
            group[0].append(target)
            group[1].append(source)
    for group in groups.values():
        _private.copy_all(*group, non_blocking=non_blocking)


class ReduceScatterInput:
    """The input of a reduce-scatter: a [ranks, row] block, whose row r has rank r's shards."""

    def __init__(self, data: Tensor, layout: ReduceScatterLayout) -> None:
        ranks = layout.splits[0].ranks
        self.block = (
            data[: ranks * layout.row_bytes].view(layout.wire_dtype).view(ranks, layout.row)
        )
        self._layout = layout
        self._views: dict[Run, list[Tensor]] = {}

    def fill(
        self, grads: Sequence[Tensor | None], *, zero_padding: bool, staged: Container[int] = ()
    ) -> None:
        """Write each unsharded gradient, in the layout's order, and zeros for each `None`.

        `staged` has the indices of the gradients that lie at the layout's `staging_starts`.
        """
        layout, runs = self._layout, self._runs(grads, staged)
        needs_zeros = zero_padding or sum(map(len, runs)) < len(grads)
        fused = self._fusable(grads)
        if fused and self._is_worth_fusing(fused, runs, needs_zeros=needs_zeros):
            _private.chunk_cat(self._with_zeros(fused), 0, len(self.block), out=self.block)
            runs = [run for run in runs if run[0] not in fused]
        elif needs_zeros:
            self.block.zero_()
        targets, sources = [], []
        for run in runs:
            first = grads[run[0]]
            assert first is not None
            parts = pieces.tensor_parts(first, layout.splits[run[0]])
            sources += pieces.repeated(parts, [layout.staging_starts[index] for index in run])
            targets += self._targets(run)
        _private.copy_all(targets, sources)

    def _runs(self, grads: Sequence[Tensor | None], staged: Container[int]) -> list[Run]:
        """What each plain copy would move. Only staged gradients lie side by side."""
        runs: list[Run] = []
        for run in self._layout.runs:
            start = 0
            for end, index in enumerate(run, 1):
                if index not in staged or end == len(run) or run[end] not in staged:
                    if grads[index] is not None:
                        runs.append(run[start:end])
                    start = end
        return runs

    def _is_worth_fusing(
        self, fused: dict[int, Tensor], runs: list[Run], *, needs_zeros: bool
    ) -> bool:
        """`chunk_cat` saves launches, but also writes the padding and all other columns."""
        saved = len([run for run in runs if run[0] in fused]) - _CHUNK_CAT_LAUNCHES
        unused = self.block.numel() - sum(map(Tensor.numel, fused.values()))
        return saved * LAUNCH_BYTES > (0 if needs_zeros else unused * self.block.itemsize)

    def _fusable(self, grads: Sequence[Tensor | None]) -> dict[int, Tensor]:
        """The gradients for `chunk_cat`, by index. It takes one dtype, so the commonest wins."""
        block = self.block
        if block.is_cpu and block.nbytes > CPU_CHUNK_CAT_BYTES:
            return {}
        by_dtype: dict[torch.dtype, dict[int, Tensor]] = {}
        dtypes = (block.dtype, chunk_cat_dtype({torch.bfloat16}, block.dtype))
        for index, (grad, split) in enumerate(zip(grads, self._layout.splits, strict=True)):
            if grad is None or split.dim != 0 or grad.dtype not in dtypes:
                continue
            if grad.numel() and grad.is_contiguous() and grad.device == block.device:
                by_dtype.setdefault(grad.dtype, {})[index] = grad
        return max(by_dtype.values(), key=len, default={})

    def _with_zeros(self, fused: dict[int, Tensor]) -> list[Tensor]:
        """The inputs of `chunk_cat`, which has to write every column of the block.

        The columns between the fused gradients are alignment gaps, or belong to gradients that are
        missing or copied afterwards. `chunk_cat` pads dim 0 with zeros to a multiple of the ranks,
        so zeros of shape [1, n] fill n columns of all rows.
        """
        layout, end = self._layout, 0
        inputs: list[Tensor | int] = []
        for index in sorted(fused, key=layout.starts.__getitem__):
            start, grad = layout.starts[index], fused[index]
            inputs += [start - end, grad] if start > end else [grad]
            end = start + layout.pieces[index]
        if layout.row > end:
            inputs.append(layout.row - end)
        widths = [each for each in inputs if isinstance(each, int)]
        if not widths:
            return [each for each in inputs if not isinstance(each, int)]
        zeros = grad.new_zeros(1, max(widths))
        return [zeros[:, :each] if isinstance(each, int) else each for each in inputs]

    def _targets(self, run: Run) -> list[Tensor]:
        """Strided views for a plain copy. They are kept, as they cost more than a small copy."""
        if run not in self._views:
            layout, first = self._layout, run[0]
            rows = self.block.narrow(1, layout.starts[first], layout.pieces[first])
            parts = pieces.row_parts(rows, layout.splits[first])
            self._views[run] = pieces.repeated(parts, [layout.starts[index] for index in run])
        return self._views[run]
