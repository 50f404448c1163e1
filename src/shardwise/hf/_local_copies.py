"""Hugging Face's own code knows only local files. For a URL, it gets a temporary folder.

Only what that code writes or reads passes through there. Shards go straight to the store.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from shardwise._checkpoint.group import group_of, unwrapped
from shardwise._checkpoint.paths import refuse_mangled
from shardwise._files import boxes, checks, storage, store_exports
from shardwise._files.urls import Url


def url_in(path: Any, caller: str) -> Url | None:
    """The place in a store that a user's `path` names. `None` leaves the path to the library."""
    if not storage.is_url(path):
        refuse_mangled(path, caller)
        return None
    found = storage.read_path(path, caller)
    if not isinstance(found, Url):
        raise ValueError(f"{caller} takes a local folder as a plain path: pass {found}.")
    return found


def upload(folder: Path, url: Url, *, replaces: bool = True) -> None:
    """Without `replaces`, weights that are there already are an error, as for `export`."""
    names = store_exports.files_under(folder)
    weights = [name for name in names if name.endswith(".safetensors")]
    for name in (*weights, *(name for name in names if name not in weights)):
        is_new = name in weights and not replaces
        if is_new and (url / name).exists():
            raise store_exports.exists_error(url / name)
        store_exports.upload_file(folder / name, url / name, new=is_new)


@contextlib.contextmanager
def for_writing(path: Any, caller: str, *, replaces: bool = False) -> Iterator[Any]:
    """Yield `path` if it is local, and otherwise a folder whose files are then uploaded."""
    if (url := url_in(path, caller)) is None:
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="shardwise-") as folder:
        yield folder
        upload(Path(folder), url, replaces=replaces)


def together(model: nn.Module, path: Any, caller: str) -> contextlib.AbstractContextManager[Any]:
    """All ranks enter this. If `path` is a URL, one rank's failed upload is raised on all."""
    if url_in(path, caller) is None:
        return contextlib.nullcontext()
    return group_of(unwrapped(model, caller), caller, writes=True, allows_gathered=True).together()


def download(url: Url, folder: Path, is_wanted: Callable[[str], object]) -> None:
    """Copy the files and subfolders of `url` whose names are wanted."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, size in url.entries().items():
        if not is_wanted(name):
            continue
        with checks.parsing(str(url)):
            local = folder / checks.inside(name)
        if size is None:
            download(url / name, local, lambda _: True)
            continue
        with local.open("wb") as file:
            for start in range(0, size, boxes.PIECE_BYTES):
                file.write((url / name).read_range(start, min(start + boxes.PIECE_BYTES, size)))


@contextlib.contextmanager
def for_reading(path: storage.Location, is_wanted: Callable[[str], object]) -> Iterator[str]:
    """Yield `path` if it is local, and otherwise a folder with the wanted files."""
    if not isinstance(path, Url):
        yield str(path)
        return
    with tempfile.TemporaryDirectory(prefix="shardwise-") as folder:
        download(path, Path(folder), is_wanted)
        yield folder
