"""Fetching a model from the Hugging Face hub, once on each host.

A file counts as absent only if the hub says so, or if only the cache may be used. Any other failure
is an error: going on would silently choose other weights, or drop the generation config.
"""

import contextlib
import dataclasses
import os
import re
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from shardwise._checkpoint.group import CheckpointGroup
from shardwise._checkpoint.hf_saving import CONFIG
from shardwise._files import checks, sources
from shardwise._files.folder import Folder

NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
OPTIONS = ("revision", "subfolder", "token", "cache_dir", "local_files_only", "force_download")

_DOWNLOADS = 8
"""How many files download at a time, as in the hub's own client."""

Choose = Callable[[dict[str, Any]], tuple[Sequence[str], Sequence[str]]]
"""From a config: the possible names of the weights, best first, and other files to look for."""


@dataclasses.dataclass(frozen=True)
class Repository:
    """A model on the hub, with the `OPTIONS` that the user gave."""

    name: str
    options: dict[str, Any]

    def but(self, **options: Any) -> "Repository":
        return Repository(self.name, self.options | options)

    def _path(self, file: str) -> str:
        return Path(self.options.get("subfolder") or "", file).as_posix()

    def cached(self, file: str) -> Any:
        """The file's path, or `None` if the cache knows nothing, or a marker of its absence."""
        from huggingface_hub import constants, try_to_load_from_cache

        cache = os.path.expanduser(self.options.get("cache_dir") or constants.HF_HUB_CACHE)
        revision = self.options.get("revision")
        return try_to_load_from_cache(self.name, self._path(file), cache, revision)

    def fetch(self, file: str) -> Path | None:
        from huggingface_hub import constants, errors, hf_hub_download

        is_pinned = re.fullmatch(r"[0-9a-f]{40}", self.options.get("revision") or "")
        if is_pinned and not self.options.get("force_download") and (known := self.cached(file)):
            return Path(known) if isinstance(known, str) else None
        try:
            return Path(
                hf_hub_download(self.name, self._path(file), **self.but(subfolder=None).options)
            )
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise FileNotFoundError(
                f"There is no folder {self.name}, and the hub refuses that name "
                f"({type(error).__name__}). Check the name and the revision. A private or gated "
                "model needs `hf auth login`."
            ) from error
        except Exception as error:
            is_offline = self.options.get("local_files_only") or constants.HF_HUB_OFFLINE
            if is_offline and isinstance(error, errors.LocalEntryNotFoundError):
                return None
            cause = error.__cause__ or error
            if getattr(getattr(cause, "response", None), "status_code", None) == 404:
                return None  # A mirror may leave out the hub's X-Error-Code.
            raise OSError(
                f"Downloading {self._path(file)} of {self.name} failed ({type(cause).__name__}: "
                f"{' '.join(str(cause).split())[:300]}). Try again, or pass local_files_only=True "
                "to use only the cache."
            ) from error

    def first_of(self, files: Sequence[str], cure: str) -> tuple[str, Path]:
        """Fetch the first of the files that exists, and return it with the folder that it is in."""
        for file in files:
            if (path := self.fetch(file)) is not None:
                return file, path.parents[len(Path(file).parts) - 1]
        raise FileNotFoundError(
            f"{self.name} has no {' or '.join(map(self._path, files))} on the hub, or, if you are "
            f"offline, in the cache. {cure}"
        )

    def download(self, choose: Choose) -> None:
        """Fetch the configs and one copy of the weights, of which there may be several."""
        config = {}
        if (path := self.fetch(CONFIG)) is not None:
            with contextlib.closing(Folder(path.parent)) as folder:
                config = folder.read_json(CONFIG)
        with checks.parsing(str(path)):
            candidates, further = choose(config)
        with ThreadPoolExecutor(_DOWNLOADS, "shardwise-download") as pool:
            list(pool.map(self.fetch, further))
            file, place = self.first_of(candidates, "Check variant and use_safetensors.")
            if sources.is_index(file):
                with contextlib.closing(Folder(place)) as folder:
                    files = sources.files_in(folder, file)
                list(pool.map(lambda each: self.first_of([each], f"{file} names it."), files))


def download(
    group: CheckpointGroup, given: Repository, choose: Choose, *, needs_config: bool
) -> tuple[Repository, Path | None]:
    """Return the repository at the commit that all hosts read, and this host's copy, if any.

    What a host fails to download, rank 0 sends.
    """

    def pin() -> tuple[str, str] | None:
        if not group.is_first:
            return None
        files = [CONFIG, *(() if needs_config else choose({})[0])]
        file, place = given.first_of(
            files, 'For a pipeline, pass a subfolder, such as "transformer".'
        )
        depth = len(Path(given.options.get("subfolder") or "").parts)
        return file, (place, *place.parents)[depth].name

    found = group.share(group.patiently(pin))
    assert found is not None
    file, pinned = found[0], given.but(revision=found[1])

    def fetch() -> None:
        if group.is_first or os.environ.get("LOCAL_RANK", "0") == "0":
            try:
                pinned.download(choose)
            except OSError as error:
                if group.is_first:
                    raise
                warnings.warn(f"The first rank sends what this host lacks. {error}", stacklevel=1)

    group.patiently(fetch)
    path = pinned.cached(file)
    place = Path(path).parents[len(Path(file).parts) - 1] if isinstance(path, str) else None
    return pinned.but(force_download=False), place
