"""Durable writes: a file is fsynced before anything refers to it."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from shardwise._files.storage import Location
from shardwise._files.urls import Url

T = TypeVar("T")

LOCK = ".shardwise-lock"

Put = Callable[[bytes | memoryview], object]


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add `path` to an `OSError`, since a failed write does not name its file."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        cure = "Make room" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check the path"
        message = f"Cannot write {path}: {error.strerror}. {cure}, or choose another folder."
        raise OSError(error.errno, message) from None


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Put]:
    """Create a file, yield a function that appends to it, and fsync it at the end."""
    with naming(path):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)

    def put(data: bytes | memoryview) -> None:
        rest = memoryview(data)
        with naming(path):
            while rest.nbytes:
                rest = rest[os.write(descriptor, rest) :]

    try:
        yield put
        with naming(path):
            os.fsync(descriptor)
    finally:
        with naming(path):
            os.close(descriptor)


def stream(path: Location, produce: Callable[[Put], T], *, size: int = 0, new: bool = False) -> T:
    """Write what `produce` puts. For a store it may be called again: see `Url.upload`."""
    if isinstance(path, Url):
        return path.upload(produce, size=size, new=new)
    with writing(path) as put:
        return produce(put)


def write(path: Location, parts: Iterable[bytes | memoryview]) -> None:
    if isinstance(path, Url):
        return path.write_bytes(b"".join(parts))
    with writing(path) as put:
        for part in parts:
            put(part)


def flush(path: Path) -> None:
    """Fsync a file or a folder. Some file systems cannot fsync folders, which is tolerated."""
    with naming(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
                raise
        finally:
            os.close(descriptor)


def make_folder(path: Path) -> None:
    new = [each for each in (path, *path.parents) if not each.exists()]
    if not new and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file, and a folder is needed. Choose another path.")
    with naming(path):
        path.mkdir(parents=True, exist_ok=True)
    for each in new:
        flush(each.parent)


@contextlib.contextmanager
def locked(folder: Path, name: str = LOCK) -> Iterator[None]:
    """Take a lock in `folder`. Otherwise two jobs would remove each other's files.

    The lock ends with the process. A file system without locks gives no protection.
    """
    path = folder / name
    with naming(folder):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        try:
            os.lockf(descriptor, os.F_TLOCK, 0)
            busy = not os.path.samestat(os.fstat(descriptor), os.stat(path))
        except OSError as error:
            busy = error.errno in (errno.EACCES, errno.EAGAIN, errno.ENOENT)
        if busy:
            raise OSError(f"Another job is writing to {folder}. Give each job a folder of its own.")
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()
    finally:
        os.close(descriptor)
