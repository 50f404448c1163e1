"""Reading a checkpoint that `save` wrote. docs/checkpoint-format.md describes the files."""

import json
import pickle
import re
import zlib
from typing import Any, NamedTuple

import numpy

from shardwise._files import boxes, checks, dcp, trees
from shardwise._files.checks import BadFileError, RefusedError
from shardwise._files.chunked import Chunked, Files, Place
from shardwise._files.folder import Folder
from shardwise._files.stored import Stored

VERSION = 1

OWN_FILE = re.compile(r"shardwise-([0-9a-f]{16})(?:-\d+)?\.(json|distcp|tmp)")
"""The files of a save. Each save has a new id, so that it overwrites nothing."""

_STAMP = re.compile(rb"shardwise ([0-9a-f]{16}) ([0-9a-f]{8}) ([0-9a-f]{8})")


class Stamp(NamedTuple):
    """The start of `.metadata`: a string that names the manifest, and that unpickling discards."""

    id: str
    manifest_checksum: int
    metadata_checksum: int
    """The checksum of everything after the stamp."""

    def encode(self) -> bytes:
        text = f"shardwise {self.id} {self.manifest_checksum:08x} {self.metadata_checksum:08x}"
        return pickle.PROTO + b"\x02" + dcp.text(text) + pickle.POP


STAMP_BYTES = len(Stamp("0" * 16, 0, 0).encode())


def read_stamp(folder: Folder) -> Stamp | None:
    start = folder.read(dcp.METADATA, 0, min(folder.size(dcp.METADATA), STAMP_BYTES))
    found = _STAMP.search(start)
    if found is None:
        if b"shardwise " in start:
            raise _altered(folder, dcp.METADATA)
        return None
    stamp = Stamp(found[1].decode(), int(found[2], 16), int(found[3], 16))
    if stamp.encode() != start:
        raise _altered(folder, dcp.METADATA)
    return stamp


def _altered(folder: Folder, name: str) -> BadFileError:
    return BadFileError(
        f"{folder.label(name)} has been altered or cut short: it does not match its checksum. "
        "Copy the file again, or resume from another checkpoint."
    )


def file_name(id: str, suffix: str, rank: int | None = None) -> str:
    return f"shardwise-{id}{'' if rank is None else f'-{rank}'}.{suffix}"


def of_rank(rank: int, name: str) -> str:
    """The name of a rank's own version of a tensor."""
    return f"ranks.{rank}.{name}"


def tensor_from(files: Files, name: str, entry: dict[str, Any]) -> Chunked:
    table = numpy.array(entry["chunks"].replace(",", " ").split(), dtype=numpy.int64)
    shape = checks.shape(entry["shape"], name)
    tensor = Chunked(files, name, shape, checks.DTYPES[entry["dtype"]], table)
    if entry["cut"] is not None:
        tensor.shard_dims = tuple(
            dim if dim is None else range(len(shape))[dim] for dim in entry["cut"]
        )
    return tensor


class Manifest:
    """The validated index of a shardwise checkpoint: where each tensor and state is stored."""

    def __init__(self, folder: Folder, stamp: Stamp) -> None:
        self.folder, self.stamp = folder, stamp
        name = file_name(stamp.id, "json")
        folder.size(name, f"the manifest that {dcp.METADATA} names")
        data = folder.read_all(name, checks.MAX_MANIFEST_BYTES)
        with checks.parsing(folder.label(name)):
            found = json.loads(data)
            self.version = checks.natural(found["version"])
            if self.version > VERSION:
                raise RefusedError(
                    f"has format version {self.version}, which is newer than this shardwise "
                    f"reads ({VERSION}). Upgrade shardwise."
                )
            if zlib.crc32(data) != stamp.manifest_checksum:
                raise _altered(folder, name)
            checks.count_tensors(len(found["tensors"]))
            self.ranks = max(checks.natural(found["ranks"]), 1)
            self.mesh: dict[str, int] = dict(found["mesh"])
            self.transformers: dict[str, Any] | None = found["transformers"]
            self.buffers = set(map(str, found["buffers"])) if "buffers" in found else None
            """`None` for a checkpoint from a release that did not list them."""
            self.files = Files(folder, [checks.inside(each) for each in found["files"]])
            self.tensors = {
                key: tensor_from(self.files, key, entry) for key, entry in found["tensors"].items()
            }
            self.values = {key: Place(*place) for key, place in found["values"].items()}
            self.states = {
                key: {int(rank): Place(*place) for rank, place in places.items()}
                for key, places in found["states"].items()
            }
            self._check_sizes(list(map(checks.natural, found["files"].values())))

    def _check_sizes(self, sizes: list[int]) -> None:
        ends = numpy.array(sizes, dtype=numpy.int64)
        for name, tensor in self.tensors.items():
            files, offsets, lengths = tensor.table[:, :3].T
            if (tensor.table < 0).any() or (lengths > ends[files] - offsets).any():
                raise ValueError(f"a chunk of {name} lies outside its file")
        others = [*self.values.items()]
        others += [(key, each) for key, places in self.states.items() for each in places.values()]
        for name, place in others:
            if min(place) < 0 or place.offset + place.length > sizes[place.file]:
                raise ValueError(f"{name} lies outside its file")
        for number, (file, size) in enumerate(zip(self.files.names, sizes, strict=True)):
            if self.folder.has(file) and self.folder.size(file) == size:
                continue
            chunks = [(n, p) for n, each in self.tensors.items() for p, _ in each.chunks()]
            for name, place in sorted([*chunks, *others], key=lambda each: each[1]):
                if place.file == number:
                    self.files.require(place, name)
            if size or self.folder.has(file):
                raise _altered(self.folder, file)

    def differs(self, key: str) -> bool:
        """Whether the ranks that saved had different values of a state."""
        return len(self.states[key]) > 1 or 0 not in self.states[key]

    def state(self, key: str, rank: int) -> Any:
        """Return a state as `rank` saved it, with a `Stored` in place of each tensor."""
        places = self.states[key]
        place = places.get(rank) or places[min(places)]
        data = self.files.checked(place, key)

        def tensor(name: str) -> Stored:
            return self.tensors.get(of_rank(rank, name)) or self.tensors[name]

        with checks.parsing(self.folder.label(self.files.names[place.file])):
            return trees.decode(json.loads(data), tensor)

    def verify_for_torch(self) -> None:
        """Verify the parts that only DCP reads: the rest of `.metadata`, and non-tensor values."""
        checksum, size = 0, self.folder.size(dcp.METADATA)
        for start in range(STAMP_BYTES, size, boxes.PIECE_BYTES):
            data = self.folder.read(dcp.METADATA, start, min(boxes.PIECE_BYTES, size - start))
            checksum = zlib.crc32(data, checksum)
        if checksum != self.stamp.metadata_checksum:
            raise _altered(self.folder, dcp.METADATA)
        for name, place in self.values.items():
            self.files.checked(place, name)
