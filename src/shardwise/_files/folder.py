"""Reading bytes from the files of one folder. Every reader goes through this."""

import json
import os
import stat
import threading
from pathlib import Path
from typing import Any

from shardwise._files import checks
from shardwise._files.checks import BadFileError, RefusedError
from shardwise._files.storage import Location
from shardwise._files.urls import Url

_MAX_OPEN_FILES = 128
_READ_AHEAD = 16 << 10


class Folder:
    """Owns the open descriptors of one folder's files, and caches its listing and their sizes."""

    threads = 4
    """The number of concurrent reads. A network file system needs several to be fast."""

    def __init__(self, path: str | Location) -> None:
        self.path: Any = path if isinstance(path, Url) else Path(path)
        self.sizes: dict[str, int | None] = {}
        """Every file that was asked for, with `None` for those that are absent."""
        self.opened: dict[str, int | None] = {}
        self._listing: list[str] | None = None
        self._lock = threading.Lock()

    def label(self, name: str) -> str:
        return str(self.path / name)

    def listing(self) -> list[str]:
        if self._listing is None:
            self._listing = sorted(os.listdir(self.path))
        return self._listing

    def has(self, name: str) -> bool:
        if name not in self.sizes:
            try:
                found = os.stat(self.path / name)
            except (FileNotFoundError, NotADirectoryError):
                self.sizes[name] = None
            else:
                if not stat.S_ISREG(found.st_mode):
                    raise BadFileError(f"{self.label(name)} is not an ordinary file.")
                self.sizes[name] = found.st_size
        return self.sizes[name] is not None

    def size(self, name: str, what: str = "") -> int:
        # No FileNotFoundError: callers take that to mean that nothing was ever saved.
        if not self.has(name):
            holds = f", and it holds {what}" if what else ""
            raise BadFileError(
                f"{self.label(name)} is missing{holds}. Copy or download the whole folder again."
            )
        return self.sizes[name] or 0

    def require(self, name: str, end: int, what: str) -> None:
        size = self.size(name, what)
        if size < end:
            raise BadFileError(
                f"{self.label(name)} is truncated: it has {size:,} bytes, and {what} ends at byte "
                f"{end:,}. Copy or download it again."
            )

    def _keep_open(self, name: str) -> int | None:
        with self._lock:
            kept = self.opened.get(name)
            if kept is None and len(self.opened) < _MAX_OPEN_FILES:
                kept = self.opened[name] = self._open(name)
            self.opened.setdefault(name, None)
        return kept

    def identity(self, name: str) -> tuple[int, ...]:
        """Identify the file that reads get, even if its name goes to another meanwhile.

        Hosts that share one file get the same result.
        """
        kept = self._keep_open(name)
        found = os.stat(self.path / name if kept is None else kept)
        return found.st_size, found.st_mtime_ns, found.st_ino

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        kept = self._keep_open(name)
        descriptor = self._open(name) if kept is None else kept
        try:
            while out.nbytes:
                try:
                    count = os.preadv(descriptor, [out], offset)
                except OSError as error:
                    raise OSError(error.errno, error.strerror, self.label(name)) from None
                if not count:
                    raise BadFileError(
                        f"{self.label(name)} is truncated: it ends before byte {offset + 1:,}. "
                        "Copy or download it again."
                    )
                out, offset = out[count:], offset + count
        finally:
            if kept is None:
                os.close(descriptor)

    def _open(self, name: str) -> int:
        try:
            return os.open(self.path / name, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            raise BadFileError(
                f"{self.label(name)} is missing. If another job was saving there, try again."
            ) from None

    def read(self, name: str, offset: int, length: int) -> bytearray:
        data = bytearray(length)
        self.read_into(name, offset, memoryview(data))
        return data

    def read_all(self, name: str, limit: int = checks.MAX_HEADER_BYTES) -> bytearray:
        size = self.size(name)
        if size > limit:
            raise BadFileError(
                f"{self.label(name)} has {size:,} bytes, and the limit is {limit:,}."
            )
        return self.read(name, 0, size)

    def read_json(self, name: str) -> dict[str, Any]:
        data = self.read_all(name)
        try:
            value = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise BadFileError(f"{self.label(name)} is not valid JSON: {error}.") from None
        if not isinstance(value, dict):
            raise BadFileError(f"{self.label(name)} is not a JSON object.")
        return value

    def close(self) -> None:
        for name, descriptor in self.opened.items():
            if descriptor is not None:
                self.opened[name] = None
                os.close(descriptor)


class InMemory(Folder):
    """Bytes that have been read and verified, so that a parser need not read them again."""

    def __init__(self, path: Location, data: bytearray) -> None:
        super().__init__(path)
        self._data = memoryview(data)

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        out[:] = self._data[offset : offset + out.nbytes]


class Window:
    """A byte range of a file, as a file object for `zipfile` and `pickletools`."""

    def __init__(self, folder: Folder, name: str, start: int, length: int) -> None:
        self.folder, self.name, self.start, self.length = folder, name, start, length
        self.limit = checks.MAX_HEADER_BYTES
        """The most bytes that may be read through this object."""
        self._position = self._cache_start = self._used = 0
        self._cache = b""

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        base = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.length}[whence]
        self._position = max(base + offset, 0)
        return self._position

    def read(self, count: int = -1) -> bytes:
        left = max(self.length - self._position, 0)
        count = left if count < 0 else min(count, left)
        self._used += count
        if self._used > self.limit:
            raise RefusedError(f"has a header of more than {self.limit:,} bytes, the limit.")
        at = self._position - self._cache_start
        if count and not 0 <= at <= len(self._cache) - count:
            length = min(max(count, _READ_AHEAD), left)
            self._cache = bytes(self.folder.read(self.name, self.start + self._position, length))
            self._cache_start, at = self._position, 0
        self._position += count
        return self._cache[at : at + count]

    def readline(self) -> bytes:
        """Lines are short: a pickle uses them only for the names of classes."""
        data = self.read(256)
        line = data[: data.find(b"\n") + 1]
        self._position -= len(data) - len(line)
        self._used -= len(data) - len(line)
        return line
