"""Local paths and URLs alike.

    run = storage.read_path("s3://bucket/run", "Checkpointer()")
    steps = [run / name for name in storage.subfolders(run)]
    complete = [each for each in steps if (each / ".metadata").is_file()]
    storage.remove_checkpoint(complete[0])

Both kinds of `Location` have `/`, `name`, `parent`, `exists`, `is_file`, `is_dir`, `iterdir`,
`glob`, `read_bytes`, `write_bytes` and `unlink`. `str()` is for messages, and has no credentials.
"""

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import Any

from shardwise._files.urls import Url, without_credentials

Location = Path | Url

_URL = re.compile(r"(?:[a-z][a-z0-9+.-]*::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
# `Path("s3://bucket")` drops one slash, and making it absolute puts other folders in front. A
# scheme has at least two letters, unlike a drive on Windows.
_MANGLED = re.compile(r"://|(?:^|/|::)[a-z][a-z0-9+]+:(?:/|$)", re.IGNORECASE)
_COMMITS = (".metadata", "trainer_state.json")
"""The files that mark a checkpoint as complete."""


def is_url(path: Any) -> bool:
    """Whether `path` is a URL. Its text counts too, for the path classes of other libraries."""
    return isinstance(path, (str, os.PathLike, Url)) and bool(_URL.match(str(path)))


def read_path(path: Any, caller: str) -> Location:
    """Check a path or a URL that a user gave, before anything is read or created there."""
    if isinstance(path, Url):
        return path
    if is_url(path):
        scheme, _, rest = str(path).partition("://")
        if scheme.lower() not in ("file", "local"):
            return Url(f"{scheme.lower()}://{rest}")
        if not rest:
            raise ValueError(f"{caller} got {path}, which names no folder.")
        return Path(re.sub("^localhost/", "/", rest)).expanduser()
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise ValueError(f"{caller} takes a path first, and got {path!r:.60}.")
    if any(_MANGLED.search(os.fsdecode(text)) for text in (str(path), path)):
        shown = without_credentials(re.sub(r":/+", "://", str(path)))
        raise ValueError(
            f"{caller} got a URL that was made into a local path: {shown}. Pass the URL as a "
            "string, without Path() or os.path.abspath()."
        )
    return Path(path).expanduser()


def address(path: Location) -> str:
    """The text that `read_path` turns into `path` again. It may hold credentials."""
    return path.address if isinstance(path, Url) else str(path)


def names_in(folder: Location) -> list[str]:
    """The sorted names of a folder's files and subfolders. An absent folder has none."""
    if isinstance(folder, Url):
        return list(folder.entries())
    return sorted(os.listdir(folder)) if folder.is_dir() else []


def subfolders(folder: Location) -> list[str]:
    """The sorted names of a folder's subfolders. An absent folder has none."""
    if isinstance(folder, Url):
        return [name for name, size in folder.entries().items() if size is None]
    return [name for name in names_in(folder) if (folder / name).is_dir()]


def remove_checkpoint(folder: Location) -> None:
    """Remove a folder and all in it. If that is cut short, what is left does not look complete."""
    if isinstance(folder, Path) and folder.is_symlink():
        return folder.unlink()
    for name in _COMMITS:
        (folder / name).unlink(missing_ok=True)
    if isinstance(folder, Path):
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)
        return
    entries = folder.entries()
    folder.remove([name for name, size in entries.items() if size is not None])
    for name in (name for name, size in entries.items() if size is None):
        remove_checkpoint(folder / name)
    folder.rmdir()
