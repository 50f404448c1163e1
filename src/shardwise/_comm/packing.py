"""Copying many tensors into a communication buffer with a few kernel launches.

Torch's fused copies launch one kernel on CUDA only if every operand qualifies. Otherwise they fall
back, in silence, to one kernel for each tensor. The functions here hand them only the tensors that
qualify, and copy the others separately, so that one odd tensor does not slow down the rest.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise import _private
from shardwise._spec import pieces
from shardwise._spec.bucket_layouts import ReduceScatterLayout, chunk_cat_dtype

CPU_CHUNK_CAT_BYTES: float = 1 << 20
"""The largest buffer that `chunk_cat` fills on a CPU. It has no kernel there, and its fallback
makes a temporary copy of each tensor that it casts or pads. Plain copies need no such memory."""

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
        self._views: dict[int, list[Tensor]] = {}

    def fill(self, grads: Sequence[Tensor | None], *, zero_padding: bool) -> None:
        """Write each unsharded gradient, in the layout's order, and zeros for each `None`."""
        splits = self._layout.splits
        fused = self._worth_fusing(grads)
        if fused:
            _private.chunk_cat(self._with_zeros(fused), 0, len(self.block), out=self.block)
        elif zero_padding or any(grad is None for grad in grads):
            self.block.zero_()
        targets, sources = [], []
        for index, grad in enumerate(grads):
            if grad is not None and index not in fused:
                targets += self._targets(index)
                sources += pieces.tensor_parts(grad, splits[index])
        _private.copy_all(targets, sources)

    def _worth_fusing(self, grads: Sequence[Tensor | None]) -> dict[int, Tensor]:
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
        most = max(by_dtype.values(), key=len, default={})
        return most if len(most) > _CHUNK_CAT_LAUNCHES else {}

    def _with_zeros(self, fused: dict[int, Tensor]) -> list[Tensor]:
        """The inputs of `chunk_cat`, which has to write every column of the block.

        The columns between the fused gradients are alignment gaps, or belong to gradients that are
        missing or copied afterwards. `chunk_cat` pads dim 0 with zeros to a multiple of the ranks,
        so zeros of shape [1, n] fill n columns of all rows.
        """
        layout, end = self._layout, 0
        inputs: list[Tensor | int] = []
        for index, grad in fused.items():
            start = layout.starts[index]
            inputs += [start - end, grad] if start > end else [grad]
            end = start + layout.pieces[index]
        if layout.row > end:
            inputs.append(layout.row - end)
        widths = [each for each in inputs if isinstance(each, int)]
        if not widths:
            return list(fused.values())
        zeros = grad.new_zeros(1, max(widths))
        return [zeros[:, :each] if isinstance(each, int) else each for each in inputs]

    def _targets(self, index: int) -> list[Tensor]:
        """Strided views for a plain copy. They are kept, as they cost more than a small copy."""
        if index not in self._views:
            layout = self._layout
            rows = self.block.narrow(1, layout.starts[index], layout.pieces[index])
            self._views[index] = pieces.row_parts(rows, layout.splits[index])
        return self._views[index]
