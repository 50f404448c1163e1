"""Lazy tensors whose values are in a file or in memory, and running reads from them."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise import _private
from shardwise._files import boxes
from shardwise._files.boxes import Box
from shardwise._files.folder import Folder

_GAP_WORTH_A_SEEK = 32 << 10


class Stored:
    """A tensor's shape and dtype, and a way to read any box of its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    label: str = ""
    """The file or folder, for error messages."""
    shard_dims: tuple[int | None, ...] | None = None
    """If it was saved as a DTensor: for each mesh axis, the dim that it was sharded along."""

    @property
    def box(self) -> Box:
        return boxes.full(self.shape)

    @property
    def nbytes(self) -> int:
        return boxes.numel(self.box) * self.dtype.itemsize

    def read(self, box: Box, out: Tensor) -> None:
        """Copy a non-empty box into `out`, which may have any dtype, device and strides."""
        raise NotImplementedError

    def verify(self, box: Box) -> None:
        """Raise if the box has checksums, and does not match them."""

    def get(self, box: Box | None = None) -> Tensor:
        box = self.box if box is None else box
        out = torch.empty(boxes.shape_of(box), dtype=self.dtype, device="cpu")
        if out.numel():
            self.read(box, out)
        return out


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data if flat.numel() else memoryview(bytearray())


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= max(size, 1)
    return tuple(reversed(strides))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Count the elements from a strided tensor's first to its last, gaps included."""
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else reach + 1


class InMemoryTensor(Stored):
    """A tensor in memory."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.dtype = tensor, tuple(tensor.shape), tensor.dtype

    def read(self, box: Box, out: Tensor) -> None:
        out.copy_(boxes.view(self.tensor, self.box, box))


class InFile(Stored):
    """A tensor whose raw elements start at a byte offset in a file."""

    def __init__(
        self,
        folder: Folder,
        file: str,
        offset: int,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        self.folder, self.file, self.offset = folder, file, offset
        self.shape, self.dtype, self.strides = shape, dtype, strides or row_major(shape)

    @property
    def label(self) -> str:  # type: ignore[override]
        return self.folder.label(self.file)

    def read(self, box: Box, out: Tensor) -> None:
        direct = type(out) is Tensor and out.is_cpu and out.dtype == self.dtype
        for run in self._runs(box):
            shape, target = boxes.shape_of(run), boxes.view(out, box, run)
            first = sum(start * step for (start, _), step in zip(run, self.strides, strict=True))
            offset = self.offset + first * self.dtype.itemsize
            steps = zip(shape, self.strides, target.stride(), strict=True)
            if direct and target.is_contiguous() and all(n == 1 or a == b for n, a, b in steps):
                self.folder.read_into(self.file, offset, bytes_of(target))
            else:
                raw = torch.empty(span(shape, self.strides), dtype=self.dtype, device="cpu")
                self.folder.read_into(self.file, offset, bytes_of(raw))
                target.copy_(raw.as_strided(shape, self.strides))

    def _runs(self, box: Box) -> Iterator[Box]:
        """Split a box into parts for one read each: not too long, and without wide gaps."""
        shape, itemsize = boxes.shape_of(box), self.dtype.itemsize
        long = [dim for dim, size in enumerate(shape) if size > 1]
        if long:
            dim = max(long, key=self.strides.__getitem__)
            start, length = box[dim]
            reach = span(shape, self.strides)
            gap = self.strides[dim] * length - reach
            if reach * itemsize > boxes.PIECE_BYTES or gap * itemsize >= _GAP_WORTH_A_SEEK:
                half = length // 2
                yield from self._runs(boxes.along(box, dim, start, half))
                yield from self._runs(boxes.along(box, dim, start + half, length - half))
                return
        yield box


class Read(NamedTuple):
    stored: Stored
    box: Box
    out: Tensor | None
    """`None` only verifies the checksums."""


def run(
    reads: Sequence[Read], threads: int, progress: Callable[[int], object] = lambda _: None
) -> None:
    def one(read: Read) -> int:
        with _private.hidden():
            if read.out is None:
                read.stored.verify(read.box)
            elif read.out.device.type == "xla":  # Each partial write would compile a program.
                read.out.copy_(read.stored.get(read.box).to(read.out.dtype))
            else:
                read.stored.read(read.box, read.out)
        return boxes.numel(read.box) * read.stored.dtype.itemsize

    # Other threads copy on the default stream, which does not wait for this thread's.
    for device in {each.out.device for each in reads if each.out is not None}:
        if device.type not in ("cpu", "xla"):
            torch.accelerator.synchronize(device)
    with ThreadPoolExecutor(threads, "shardwise-read") as pool:
        for nbytes in pool.map(one, [each for each in reads if boxes.numel(each.box)]):
            progress(nbytes)
