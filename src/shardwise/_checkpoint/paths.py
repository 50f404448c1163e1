"""Checking a path that a user gave, where another library's code will read or write it."""

import os
from typing import Any

from shardwise._files import storage
from shardwise._files.urls import without_credentials


def refuse_url(path: Any, caller: str, cure: str = "Use a local folder, and copy that.") -> None:
    """Raise if `path` is a URL. This is for a path that another library's code writes to."""
    if storage.is_url(path):
        shown = without_credentials(str(path))
        raise ValueError(f"{caller} takes a local path, not a URL such as {shown}. {cure}")
    refuse_mangled(path, caller)


def refuse_mangled(path: Any, caller: str) -> None:
    """Raise if `path` was a URL once. Use this alone for a path that another library validates."""
    if isinstance(path, (str, os.PathLike)) and path:
        storage.read_path(path, caller)
