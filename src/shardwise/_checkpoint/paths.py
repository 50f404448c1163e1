"""Checking a path that a user gave, before anything is read or created there."""

import os
import re
from pathlib import Path
from typing import Any

# `Path("s3://bucket")` drops one slash, and making it absolute puts other folders in front. A
# scheme has at least two letters, unlike a drive on Windows.
_SCHEME = re.compile(r"://|(?:^|/|::)[a-z][a-z0-9+]+:(?:/|$)", re.IGNORECASE)


def refuse_url(path: Any, caller: str) -> None:
    """Raise if `path` is a URL. Use this alone for a path that another library validates."""
    if isinstance(path, (str, os.PathLike)) and any(
        _SCHEME.search(os.fsdecode(text)) for text in (str(path), path)
    ):
        raise ValueError(
            f"{caller} takes a path, not a URL such as {path}. Mount the store, or use a local "
            "folder and copy that."
        )


def read_path(path: Any, caller: str) -> Path:
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise ValueError(f"{caller} takes a path first, and got {path!r:.60}.")
    refuse_url(path, caller)
    return Path(path).expanduser()
