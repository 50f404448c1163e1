"""A tensor that a distributed checkpoint holds in chunks, each of which is a `torch.save`."""

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from shardwise._files import boxes, torch_save
from shardwise._files.boxes import Box
from shardwise._files.checks import BadFileError
from shardwise._files.folder import Folder, InMemory, Window
from shardwise._files.stored import Stored

UNCHECKED = -1
"""The checksum of a chunk that has none, as in torch's own checkpoints."""


class Place(NamedTuple):
    """A range of bytes. `file` is an index into the checkpoint's list of files."""

    file: int
    offset: int
    length: int
    checksum: int


class Files(NamedTuple):
    folder: Folder
    names: Sequence[str]

    def require(self, place: Place, what: str) -> None:
        if min(place[:3]) < 0:
            raise ValueError(f"{what} is at a negative position")
        self.folder.require(self.names[place.file], place.offset + place.length, what)

    def checked(self, place: Place, what: str) -> bytearray:
        name = self.names[place.file]
        data = self.folder.read(name, place.offset, place.length)
        if zlib.crc32(data) != place.checksum:
            raise BadFileError(
                f"{self.folder.label(name)} has been altered: {what} does not match its checksum. "
                "Copy the file again, or resume from another checkpoint."
            )
        return data

    def window(self, place: Place) -> Window:
        return Window(self.folder, self.names[place.file], place.offset, place.length)


class Chunked(Stored):
    """A tensor in chunks. `table` has a row for each: its `Place`, its starts and its lengths.

    With thousands of ranks there are millions of rows, so they stay in NumPy.
    """

    def __init__(
        self,
        files: Files,
        name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        table: numpy.ndarray,
    ) -> None:
        self.files, self.name, self.shape, self.dtype = files, name, shape, dtype
        self.label = str(files.folder.path)
        self.table = table.reshape(-1, 4 + 2 * len(shape))
        self._starts, self._lengths = numpy.hsplit(self.table[:, 4:], [len(shape)])
        if (self.table[:, 4:] < 0).any() or not self._tiles():
            raise ValueError(f"the chunks of {name} do not make up its shape {list(shape)}")

    def _tiles(self) -> bool:
        """Whether the chunks cover each element once.

        Only then do their volumes add up to the tensor's under every remapping of the coordinates.
        So this compares the volumes under one pseudo-random remapping, modulo 2**64.
        """

        def volume(starts: numpy.ndarray, lengths: numpy.ndarray) -> int:
            ends = numpy.stack([starts, starts + lengths]).astype(numpy.uint64)
            ends = (ends * numpy.uint64(64) + numpy.arange(len(self.shape), dtype=numpy.uint64)) + 1
            for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
                ends *= numpy.uint64(factor)
                ends ^= ends >> numpy.uint64(29)
            return int((ends[1] - ends[0]).prod(axis=1).sum())

        full = numpy.array([self.shape], dtype=numpy.int64)
        return volume(self._starts, self._lengths) == volume(full * 0, full)

    def chunks(self, box: Box | None = None) -> Iterator[tuple[Place, Box]]:
        """Yield all chunks, or only those that overlap `box`."""
        rows = self.table
        if box:
            starts, lengths = numpy.array(box).T
            near = (self._starts < starts + lengths) & (self._starts + self._lengths > starts)
            rows = rows[(near & (self._lengths > 0)).all(axis=1)]
        dims = len(self.shape)
        for row in rows.tolist():
            yield Place(*row[:4]), tuple(zip(row[4 : 4 + dims], row[4 + dims :], strict=True))

    def verify(self, box: Box) -> None:
        for place, held in self.chunks(box):
            if place.checksum == UNCHECKED:
                self._open(place, held)
            else:
                self.files.checked(place, self.name)

    def read(self, box: Box, out: Tensor) -> None:
        for place, held in self.chunks(box):
            common = boxes.overlap(box, held)
            assert common is not None
            pairs = zip(common, held, strict=True)
            inner = tuple((start - first, length) for (start, length), (first, _) in pairs)
            self._open(place, held).read(inner, boxes.view(out, box, common))

    def _open(self, place: Place, held: Box) -> Stored:
        window = self.files.window(place)
        if place.checksum != UNCHECKED:
            data = self.files.checked(place, self.name)
            window = Window(InMemory(window.folder.path, data), window.name, 0, len(data))
        chunk = torch_save.read(window)
        expected = (boxes.shape_of(held), self.dtype)
        if not isinstance(chunk, Stored) or (chunk.shape, chunk.dtype) != expected:
            raise BadFileError(
                f"{window.folder.label(window.name)} does not have {self.name} where the "
                "checkpoint's metadata says. The two may be from different saves."
            )
        return chunk
