"""Reading beside a job that keeps saving, which removes the files of the checkpoint before."""

import contextlib
import os
from collections.abc import Callable
from typing import TypeVar

from shardwise._files import dcp, manifest, storage
from shardwise._files.checks import MismatchError
from shardwise._files.storage import Location
from shardwise._files.urls import Url

T = TypeVar("T")

ATTEMPTS = 20

Decide = Callable[[bool, bool], bool]
"""Takes whether a new attempt might cure the error, and whether the files have changed."""


def _version(path: Location) -> object:
    """A value that changes when a save or an export is committed at `path`."""
    folder = path.parent if path.name == dcp.METADATA else path
    if isinstance(folder, Url):  # An export there is never replaced.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return (folder / dcp.METADATA).read_range(0, manifest.STAMP_BYTES)
        return None
    found = []
    with contextlib.suppress(OSError):
        names = [e for e in storage.names_in(folder) if e == dcp.METADATA or ".safetensors" in e]
        for file in [folder] if folder.is_file() else [folder / name for name in names]:
            status = os.stat(file)
            found.append((status.st_ino, status.st_mtime_ns, status.st_size))
    return found


def until_whole(
    path: Location,
    read: Callable[[], T],
    *,
    watches: bool = True,
    decide: Decide = lambda curable, changed: curable and changed,
) -> T:
    """Call `read`, and again if it fails because `path` got a new checkpoint meanwhile.

    With several ranks, one `watches` the path, and `decide` gives all of them the same answer.
    """

    def version() -> object:
        with contextlib.suppress(OSError):  # `read` raises it, on all ranks.
            return _version(path) if watches else None
        return None

    for attempt in range(ATTEMPTS):
        before = version()
        try:
            return read()
        except Exception as error:
            curable = isinstance(error, OSError) and not isinstance(error, MismatchError)
            if decide(curable, curable and version() != before):
                continue
            if attempt and isinstance(error, FileNotFoundError):
                # That would say that nothing was ever saved, and that nothing has been restored.
                raise OSError(f"{path} was removed while it was read. Load another.") from None
            raise
    raise OSError(
        f"Another job replaced {path} during each of {ATTEMPTS} attempts to read it. Have that "
        "job save less often, or to a new folder each time."
    )
