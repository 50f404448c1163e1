"""Reading a folder as rank 0 sees it. Ranks that lack its files get the bytes from rank 0."""

import contextlib
import marshal
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

from shardwise._checkpoint.group import CheckpointGroup
from shardwise._files import boxes, dcp, deferred, manifest
from shardwise._files.checks import BadFileError
from shardwise._files.folder import Folder
from shardwise._files.storage import Location
from shardwise._files.store_folder import StoreFolder, open_folder
from shardwise._files.urls import Url

T = TypeVar("T")

_HEADER_BYTES = 16 << 10
_SAMPLES, _SAMPLE_BYTES = 4096, 256


def _encode(value: Any) -> bytearray:
    return bytearray(marshal.dumps(value))


def _sample(folder: Folder, name: str) -> int:
    """Checksum samples of a file, to tell versions apart without reading all of it."""
    size, checksum = folder.size(name), 0
    for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
        checksum = zlib.crc32(folder.read(name, start, min(size - start, _SAMPLE_BYTES)), checksum)
    return checksum


def _starts(folder: Folder) -> dict[str, bytes]:
    """The stamp of a checkpoint in a store. A rank that read it later might get a newer one."""
    if not isinstance(folder, StoreFolder) or not folder.has(dcp.METADATA):
        return {}
    length = min(folder.size(dcp.METADATA), manifest.STAMP_BYTES)
    return {dcp.METADATA: folder.keep_start(dcp.METADATA, length)}


def _following_in_store(path: Location, seen: dict[str, Any]) -> Folder:
    if not isinstance(path, Url) or str(path) != seen["path"]:
        raise OSError(
            f"{path} is not the folder that the first rank reads, {seen['path']}. Pass the same "
            "URL on all ranks."
        )
    folder = StoreFolder(path)
    folder.follow(seen["listing"], seen["sizes"], seen["starts"])
    return folder


class _Follower(Folder):
    """Another rank's view of rank 0's folder. It reuses rank 0's listing and file sizes."""

    def __init__(self, path: Path, group: CheckpointGroup, seen: dict[str, Any]) -> None:
        super().__init__(path)
        self._group = group
        self.sizes, self._listing = seen["sizes"], seen["listing"]
        here = set()
        with contextlib.suppress(OSError):
            here = set(os.listdir(path))
        wanted = {name for name, size in self.sizes.items() if size is not None}
        self.absent = {name for name in wanted - here if not (path / name).exists()}
        self.threads = 1 if self.absent else self.threads

    def check(self, samples: dict[str, int]) -> None:
        for name in sorted(samples.keys() - self.absent):
            same_size = self.identity(name)[0] == self.sizes[name]
            if not same_size or _sample(self, name) != samples[name]:
                raise BadFileError(
                    f"{self.label(name)} differs from the first rank's. Copy it again, or remove "
                    "it, and the first rank will send what is needed."
                )

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        if name not in self.absent:
            return super().read_into(name, offset, out)
        control, what = self._group.control, f"the first rank to send {name}"
        for start in range(0, out.nbytes, boxes.PIECE_BYTES):
            piece, header = out[start : start + boxes.PIECE_BYTES], bytearray(_HEADER_BYTES)
            control.send(_encode((name, offset + start, piece.nbytes)), 0, what)
            control.receive(header, 0, what)
            if (problem := marshal.loads(header)) is not None:
                raise BadFileError(problem)
            control.receive(piece, 0, what)


class SharedFolder(Generic[T]):
    """Owns each rank's `Folder`, and in `found` the result of parsing it.

    Rank 0 parses first, so that all ranks raise its errors.
    """

    def __init__(
        self,
        group: CheckpointGroup,
        locate: Callable[[], tuple[Location, Any]],
        own_folder: Callable[[Any], Location],
        parse: Callable[[Folder, Any], T],
    ) -> None:
        """`locate` returns rank 0's folder, and a hint that `own_folder` and `parse` take."""
        self._group = group
        self._clients: list[int] = []
        self.folder = Folder(".")
        try:
            self._open(locate, own_folder, parse)
        except BaseException:
            self.close()
            raise

    def _open(self, locate: Any, own_folder: Any, parse: Any) -> None:
        group, seen = self._group, dict[str, Any]()
        with group.together():
            if group.is_first:
                path, hint = locate()
                self.folder = folder = open_folder(path)
                starts = _starts(folder)
                self.found: T = parse(folder, hint)
                stamps = {name: folder.identity(name) for name in list(folder.opened)}
                seen = {"sizes": folder.sizes, "listing": folder.listing(), "stamps": stamps}
                seen |= {"hint": hint, "starts": starts, "path": str(path)}
                seen["is_in_store"] = isinstance(path, Url)
        seen = group.share(seen)
        with group.together() as vote:
            own = own_folder(seen["hint"])
            if not group.is_first and (seen["is_in_store"] or isinstance(own, Url)):
                self.folder = _following_in_store(own, seen)
            elif not group.is_first:
                self.folder = follower = _Follower(own, group, seen)
                present = [name for name in seen["stamps"] if name not in follower.absent]
                copies = [e for e in present if follower.identity(e) != seen["stamps"][e]]
                vote.union["copies"] = bool(copies)
                vote.union["clients"] = 1 << group.rank if follower.absent else 0
        if vote.union.get("copies"):
            self._compare(list(seen["stamps"]))
        clients = vote.union.get("clients", 0)
        self._clients = [rank for rank in range(group.ranks) if clients >> rank & 1]
        with self.reading():
            if not group.is_first:
                self.found = parse(self.folder, seen["hint"])

    def _compare(self, names: list[str]) -> None:
        group, folder = self._group, self.folder
        samples = group.patiently(lambda: {e: _sample(folder, e) for e in names if group.is_first})
        samples = group.share(samples)
        group.patiently(lambda: folder.check(samples) if isinstance(folder, _Follower) else None)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """All ranks enter this to read. An error on one is raised on all."""
        group = self._group
        with group.together():
            if group.is_first:
                self._serve()
            try:
                yield
            finally:
                if group.rank in self._clients and not group.control.watchdog.broken:
                    group.control.send(_encode(None), 0, "the first rank to listen")

    def _serve(self) -> None:
        """On rank 0, answer the other ranks' read requests in turn, until all are done."""
        waiting, header = list(self._clients), bytearray(_HEADER_BYTES)
        buffer = memoryview(bytearray(boxes.PIECE_BYTES if waiting else 0))
        while waiting:
            for rank in list(waiting):
                control, what = self._group.control, f"rank {self._group.members[rank]} to read"
                control.receive(header, rank, what)
                if (request := marshal.loads(header)) is None:
                    waiting.remove(rank)
                    continue
                name, offset, length = request
                try:
                    self.folder.read_into(name, offset, buffer[:length])
                except OSError as error:
                    control.send(_encode(str(error)[:2000]), rank, what)
                else:
                    control.send(_encode(None), rank, what)
                    control.send(buffer[:length], rank, what)

    def close(self) -> None:
        self.folder.close()
        deferred.forget()
