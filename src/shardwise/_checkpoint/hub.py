"""Fetching a model from the Hugging Face hub, once on each host."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from shardwise._checkpoint import hf_private
from shardwise._checkpoint.group import CheckpointGroup
from shardwise._checkpoint.hf_saving import CONFIG, GENERATION_CONFIG
from shardwise._files import checks, sources
from shardwise._files.folder import Folder

NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
OPTIONS = ("revision", "subfolder", "token", "cache_dir", "local_files_only")


def _fetch(name: str, file: str, options: dict[str, Any], *, needed: bool = False) -> Path | None:
    from transformers.utils import cached_file

    found = cached_file(name, file, _raise_exceptions_for_missing_entries=needed, **options)
    return None if found is None else Path(found)


def _download(name: str, options: dict[str, Any]) -> None:
    """Fetch the configs and one copy of the weights, which many repositories have several of."""
    config = _fetch(name, CONFIG, options, needed=True)
    assert config is not None
    _fetch(name, GENERATION_CONFIG, options)
    with contextlib.closing(Folder(config.parent)) as folder, checks.parsing(str(config)):
        named, further = hf_private.files_named_by(folder.read_json(CONFIG))
        candidates = [checks.inside(named)] if named else sources.WEIGHT_FILES
    for file in further:
        _fetch(name, file, options)
    for file in candidates:
        if (path := _fetch(name, file, options)) is None:
            continue
        if file.endswith(sources.INDEX):
            with contextlib.closing(Folder(path.parent)) as folder:
                for part in sources.files_in(folder, file):
                    _fetch(name, part, options, needed=True)
        return


def download(group: CheckpointGroup, name: str, options: dict[str, Any]) -> Path | None:
    """Return this host's copy of the model, or `None`, in which case rank 0 sends the bytes."""

    def pin() -> str | None:
        if not group.is_first:
            return None
        config = _fetch(name, CONFIG, options, needed=True)
        assert config is not None
        folder = config.parents[len(Path(options.get("subfolder") or "").parts)]
        return folder.name  # The commit, so that all hosts get the same one.

    pinned = {**options, "revision": group.share(group.patiently(pin))}

    def fetch() -> None:
        if group.is_first:
            _download(name, pinned)
        elif os.environ.get("LOCAL_RANK", "0") == "0":
            with contextlib.suppress(OSError):
                _download(name, pinned)

    group.patiently(fetch)
    with contextlib.suppress(OSError):
        config = _fetch(name, CONFIG, {**pinned, "local_files_only": True})
        return None if config is None else config.parent
    return None
