"""Reading a folder in an object store, with few requests and no local copy."""

import threading
from collections import OrderedDict
from concurrent.futures import Future

from shardwise._files.checks import BadFileError
from shardwise._files.folder import Folder
from shardwise._files.storage import Location
from shardwise._files.urls import Url

BLOCK_BYTES = 256 << 10
"""Shorter reads fetch whole blocks, so that small tensors next to each other share a request."""
_KEPT_BLOCKS = 256


def open_folder(path: Location) -> Folder:
    return StoreFolder(path) if isinstance(path, Url) else Folder(path)


class StoreFolder(Folder):
    """One listing gives all sizes. It owns the blocks that were read last."""

    threads = 8
    path: Url

    def __init__(self, path: Url) -> None:
        super().__init__(path)
        self._blocks: OrderedDict[tuple[str, int], Future[bytes]] = OrderedDict()
        self._blocks_lock = threading.Lock()
        self._starts: dict[str, bytes] = {}

    def follow(
        self, listing: list[str], sizes: dict[str, int | None], starts: dict[str, bytes]
    ) -> None:
        """See the folder as another rank did, also the `starts` of files that get replaced."""
        self._listing, self.sizes, self._starts = listing, sizes, starts

    def keep_start(self, name: str, length: int) -> bytes:
        """Read the start of a file, and give the same bytes to all later reads."""
        return self._starts.setdefault(name, bytes(self.read(name, 0, length)))

    def listing(self) -> list[str]:
        if self._listing is None:
            self.sizes |= (entries := self.path.entries())
            self._listing = list(entries)
        return self._listing

    def has(self, name: str) -> bool:
        self.listing()
        if name not in self.sizes:
            self.sizes[name] = (self.path / name).size() if "/" in name else None
        return self.sizes[name] is not None

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        end = offset + out.nbytes
        if not out.nbytes:
            return
        self.require(name, end, "a part that is needed")
        if end <= len(start := self._starts.get(name, b"")):
            out[:] = start[offset:end]
        elif out.nbytes >= BLOCK_BYTES:
            out[:] = self._fetch(name, offset, end)
        else:
            for first in range(offset - offset % BLOCK_BYTES, end, BLOCK_BYTES):
                low, high = max(offset, first), min(end, first + BLOCK_BYTES)
                block = memoryview(self._block(name, first))
                out[low - offset : high - offset] = block[low - first : high - first]

    def _block(self, name: str, first: int) -> bytes:
        """Threads that want the same block wait for one request."""
        new: Future[bytes] = Future()
        with self._blocks_lock:
            block = self._blocks.setdefault((name, first), new)
            self._blocks.move_to_end((name, first))
            if len(self._blocks) > _KEPT_BLOCKS:
                self._blocks.popitem(last=False)
        if block is new:
            try:
                new.set_result(self._fetch(name, first, min(first + BLOCK_BYTES, self.size(name))))
            except BaseException as error:
                new.set_exception(error)
        return block.result()

    def _fetch(self, name: str, start: int, end: int) -> bytes:
        try:
            data = (self.path / name).read_range(start, end)
        except FileNotFoundError:
            data = b""
        if len(data) != end - start:
            raise BadFileError(
                f"{self.label(name)} was removed or replaced while it was read. Try again."
            )
        return data

    def close(self) -> None:
        self._blocks.clear()
