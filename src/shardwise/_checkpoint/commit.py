"""Writing a snapshot atomically: the old checkpoint is valid until one rename replaces it."""

import contextlib
import functools
import hashlib
import json
import os
import secrets
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from shardwise import _private
from shardwise._checkpoint.group import CheckpointGroup
from shardwise._checkpoint.parts import off_xla, on_host
from shardwise._checkpoint.snapshot import Item, Snapshot, serialized
from shardwise._files import boxes, checks, dcp, durable, manifest
from shardwise._files.boxes import Box
from shardwise._files.chunked import Chunked, Files, Place
from shardwise._files.folder import Folder
from shardwise._files.manifest import OWN_FILE, Stamp, file_name
from shardwise._files.storage import Location
from shardwise._files.stored import bytes_of


class Commit:
    """One save. On rank 0 it owns the folder's lock, and removes the save's files on failure.

    All ranks call `begin`, and then `finish`, which may run in another thread.
    """

    def __init__(self, group: CheckpointGroup, folder: Location) -> None:
        self._group = group
        self._folder: Any = folder.absolute()
        self._undo = contextlib.ExitStack()
        self._id = ""

    def _path(self, suffix: str, rank: int | None = None) -> Any:
        return self._folder / file_name(self._id, suffix, rank)

    def begin(self) -> None:
        group, folder = self._group, self._folder
        with contextlib.ExitStack() as undo:
            with group.together():
                if group.is_first:
                    self._claim(undo)
            self._id, theirs = group.share((self._id, str(folder)))
            with group.together():
                if not group.is_first:
                    self._check_shared(theirs)
            self._undo = undo.pop_all()

    def _claim(self, undo: contextlib.ExitStack) -> None:
        durable.make_folder(self._folder)
        undo.enter_context(durable.locked(self._folder))
        self._remove_stale()
        self._id = secrets.token_hex(8)
        undo.callback(self._remove_stale)
        durable.write(self._path("tmp"), [])

    def _check_shared(self, theirs: str) -> None:
        if not self._path("tmp").exists():
            # NFS remembers that a folder was absent, until this host tries to make it.
            with contextlib.suppress(OSError):
                self._folder.mkdir(parents=True)
                self._folder.rmdir()
        if not self._path("tmp").exists():
            raise OSError(
                f"{self._folder} is not the folder that the first rank saves to, {theirs}. "
                "Pass the same path on all ranks, on a file system that all hosts share."
            )

    def _remove_stale(self) -> None:
        """Remove the files of every save but the current one: earlier, failed or killed."""
        folder, keep = Folder(self._folder), None
        with contextlib.suppress(OSError), contextlib.closing(folder):
            own = [found for found in map(OWN_FILE.fullmatch, folder.listing()) if found]
            unfinished = {each[1] for each in own if each[2] == "tmp"}
            with contextlib.suppress(OSError):
                keep = manifest.read_stamp(folder)
            durable.flush(self._folder)  # The rename must be on disk before the removals are.
            # If `.metadata` is not ours, a finished save here may be all that somebody has left.
            stale = [e for e in own if (e[1] != keep.id if keep else e[1] in unfinished)]
            for each in sorted(stale, key=lambda each: ("json", "distcp", "tmp").index(each[2])):
                (self._folder / each[0]).unlink(missing_ok=True)

    def finish(self, snapshot: Snapshot, transformers: Any) -> None:
        group = self._group
        with self._undo, _private.hidden():
            with group.together():
                own = _digests(snapshot) if group.ranks > 1 else {}
            theirs = dict(zip(group.leaders, group.from_leaders(own), strict=True))
            with group.together():
                leaders = {("tensor", k): item.leader for k, item in snapshot.tensors.items()}
                pairs = ((key, leaders.get(key, 0)) for key in own)
                same = {k for k, at in pairs if at != group.rank and own[k] == theirs[at].get(k)}
                self._write_own(snapshot, same)
            with group.together():
                if group.is_first:
                    self._publish(snapshot, transformers)
                    self._undo.close()

    def _write_own(self, snapshot: Snapshot, same: set[tuple[str, str]]) -> None:
        """Write this rank's data file and its report, except what is the `same` as its leader's."""
        rank = self._group.rank
        size = sum(item.part.local.nbytes for item in snapshot.tensors.values())
        produce = functools.partial(self._put_own, snapshot, same)
        report = durable.stream(self._path("distcp", rank), produce, size=size)
        durable.write(self._path("tmp", rank), [json.dumps(report).encode()])

    def _put_own(
        self, snapshot: Snapshot, same: set[tuple[str, str]], put: durable.Put
    ) -> dict[str, Any]:
        rank, end = self._group.rank, 0
        report: dict[str, Any] = {"tensors": {}, "states": {}, "values": {}}
        differing = {key for key in snapshot.trees if ("tree", key) not in same}

        def add(data: bytes | memoryview) -> Place:
            nonlocal end
            put(data)
            end += len(data)
            return Place(rank, end - len(data), len(data), zlib.crc32(data))

        for name, item in snapshot.tensors.items():
            if item.part.is_copy or ("tensor", name) in same:
                off_xla(item.part.local)  # The host that writes it needs all for that copy.
                continue
            if item.shard_dims is None and rank != item.leader:
                name = manifest.of_rank(rank, name)
                differing.add(item.state)
            rows = [
                (*add(serialized(piece)), *(start for start, _ in box), *boxes.shape_of(box))
                for box, piece in _pieces(item)
            ]
            report["tensors"][name] = {
                "dtype": checks.dtype_name(item.part.local.dtype),
                "shape": item.shape,
                "cut": item.shard_dims,
                "chunks": ",".join(" ".join(map(str, row)) for row in rows),
            }
        report["states"] = {k: add(v) for k, v in snapshot.trees.items() if k in differing}
        for name, (_, entry) in snapshot.entries.items():
            if isinstance(entry, bytes):
                report["values"][name] = add(entry)
        return {**report, "size": end}

    def _reports(self) -> Iterable[bytes]:
        return (self._path("tmp", rank).read_bytes() for rank in range(self._group.ranks))

    def _merged_reports(self) -> dict[str, Any]:
        merged: dict[str, Any] = {"files": {}, "states": {}, "values": {}, "tensors": {}}
        chunks: dict[str, list[str]] = {}
        for rank, report in enumerate(map(json.loads, self._reports())):
            merged["files"][file_name(self._id, "distcp", rank)] = report["size"]
            merged["values"] |= report["values"]
            for key, place in report["states"].items():
                merged["states"].setdefault(key, {})[rank] = place
            for name, entry in report["tensors"].items():
                chunks.setdefault(name, []).append(entry.pop("chunks"))
                if merged["tensors"].setdefault(name, entry) != entry:
                    raise ValueError(f"{name} has another shape or dtype on rank {rank}")
        for name, entry in merged["tensors"].items():
            entry["chunks"] = ",".join(filter(None, chunks[name]))
        return merged

    def _publish(self, snapshot: Snapshot, transformers: Any) -> None:
        try:
            found = self._merged_reports()
            files = Files(Folder(self._folder), list(found["files"]))
            tensors = {k: manifest.tensor_from(files, k, v) for k, v in found["tensors"].items()}
        except ValueError as error:
            raise RuntimeError(
                f"The ranks do not hold parts of the same tensors: {error}. "
                "Pass the same model, optimizer and `extra` on all of them."
            ) from None
        head = {"format": "shardwise", "version": manifest.VERSION, "ranks": self._group.ranks}
        head |= {"mesh": snapshot.mesh, "buffers": snapshot.buffers, "transformers": transformers}
        text = json.dumps(head | found).encode()
        if len(tensors) > checks.MAX_TENSORS or len(text) > checks.MAX_MANIFEST_BYTES:
            raise ValueError(
                f"The state has {len(tensors):,} tensors in a manifest of {len(text):,} bytes, "
                "more than load() accepts. Stack small tensors, or save them apart."
            )
        entries: dict[str, tuple[Any, Chunked | Place]] = {}
        for name, (path, entry) in snapshot.entries.items():
            where = tensors[entry] if isinstance(entry, str) else Place(*found["values"][name])
            entries[name] = path, where
        body = bytearray()
        for part in dcp.write(entries, files.names):
            body += part
        stamp = Stamp(self._id, zlib.crc32(text), zlib.crc32(body))
        self._switch(text, stamp.encode(), body)

    def _switch(self, text: bytes, stamp: bytes, body: bytearray) -> None:
        """Write the manifest's `text`, and then replace `.metadata`."""
        durable.write(self._path("tmp"), [stamp, memoryview(body)])
        durable.write(self._path("json"), [text])
        with durable.naming(self._folder / dcp.METADATA):
            for rank in range(self._group.ranks):
                self._path("tmp", rank).unlink()
            durable.flush(self._folder)
            os.replace(self._path("tmp"), self._folder / dcp.METADATA)
        durable.flush(self._folder)


def _pieces(item: Item) -> Iterator[tuple[Box, Tensor]]:
    """Copy each piece to its own host memory, since `torch.save` writes a view's entire storage."""
    local, box = off_xla(item.part.local), item.part.box
    for piece in boxes.pieces(box, local.dtype.itemsize):
        yield piece, on_host(boxes.view(local, box, piece))


def _digests(snapshot: Snapshot) -> dict[tuple[str, str], bytes]:
    """Hash the states and unsharded tensors, so that copies equal to rank 0's are not written."""
    digests = {("tree", key): hashlib.sha256(tree) for key, tree in snapshot.trees.items()}
    for name, item in snapshot.tensors.items():
        if item.shard_dims is None:
            digest = hashlib.sha256(repr((item.shape, item.part.local.dtype)).encode())
            for _, piece in _pieces(item):
                digest.update(bytes_of(piece))
            digests["tensor", name] = digest
    return {key: digest.digest()[:16] for key, digest in digests.items()}
