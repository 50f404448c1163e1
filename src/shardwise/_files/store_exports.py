"""An export to an object store. No put swaps several names at once, so it replaces nothing."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from shardwise._files import boxes
from shardwise._files.durable import Put
from shardwise._files.urls import Url

_CONFIGS = ("config.json", "adapter_config.json")
"""The libraries open no folder that lacks its config, so that goes last."""


def upload_file(file: Path, to: Url, *, new: bool = False) -> None:
    def produce(put: Put) -> None:
        with file.open("rb") as source:
            while data := source.read(boxes.PIECE_BYTES):
                put(data)

    to.upload(produce, size=file.stat().st_size, new=new)


def exists_error(file: Url) -> FileExistsError:
    return FileExistsError(
        f"{file} exists, and an export in an object store is never replaced, since a reader "
        "could get parts of both. Export to another name, or remove it first."
    )


def files_under(folder: Path) -> list[str]:
    return sorted(e.relative_to(folder).as_posix() for e in folder.rglob("*") if e.is_file())


@contextlib.contextmanager
def staged(path: Url, stem: str, weights: re.Pattern[str], *, one_file: bool) -> Iterator[Path]:
    """Yield a local folder for the configs and adapters, which are uploaded after the weights."""
    if not one_file and path.is_file():
        raise NotADirectoryError(f"{path} is a file, and a folder is needed. Choose another path.")
    there = [path] if one_file and path.exists() else []
    there += [] if one_file else [path / e for e in path.entries() if weights.fullmatch(e)]
    if there:
        raise exists_error(there[0])
    with tempfile.TemporaryDirectory(prefix="shardwise-") as scratch:
        yield (stage := Path(scratch))
        if one_file:
            if (file := stage / f"{stem}.safetensors").exists():
                upload_file(file, path, new=True)
            return
        for name in sorted(files_under(stage), key=lambda e: (e in _CONFIGS, ".safet" not in e)):
            upload_file(stage / name, path / name, new=name.endswith(".safetensors"))
