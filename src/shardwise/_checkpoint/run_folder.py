"""The folder of a `Checkpointer`'s run, with a checkpoint for each saved step."""

import contextlib
import logging
from pathlib import Path

from shardwise._files import dcp, durable, storage
from shardwise._files.manifest import OWN_FILE
from shardwise._files.sources import STEP
from shardwise._files.storage import Location

MARK = "checkpointer.txt"
"""Tells a `Checkpointer`'s folder from one with the same name that somebody else has saved."""

_MARK_TEXT = b"shardwise.Checkpointer wrote this checkpoint. Remove this file to hide it from it.\n"
_log = logging.getLogger("shardwise")


class RunFolder:
    """Knows which checkpoints are the run's own. Only the first rank lists or changes them."""

    def __init__(self, path: Location, keep: int | None) -> None:
        self._path, self._keep = path.absolute(), keep
        self.damaged: set[int] = set()
        """The steps that did not load, which do not count among those to keep."""
        self._known: set[int] = set()
        """The steps that were there at the start, and those that this run has claimed since."""

    def path_of(self, step: int) -> Location:
        return self._path / f"step-{step:08d}"

    def _steps(self) -> list[int]:
        """Newest first."""
        found = map(STEP.fullmatch, storage.subfolders(self._path))
        return sorted((int(each[1]) for each in found if each), reverse=True)

    def resumable(self) -> list[int]:
        """The steps whose saves were committed, newest first."""
        if isinstance(self._path, Path):
            durable.make_folder(self._path)  # A bad path fails now, and not at the first save.
        steps: list[int] = []
        self._known = set(found := self._steps())
        for step in found:
            names = storage.names_in(folder := self.path_of(step))
            if MARK in names and dcp.METADATA in names:
                steps.append(step)
            elif names and not steps:
                reason = "its save did not finish" if MARK in names else f"it has no {MARK}"
                _log.warning(f"Passing over {folder}: {reason}.")
        return steps

    def claim(self, step: int) -> None:
        """Mark a step's folder, before a save to it."""
        for other in (self.path_of(each) for each in self._steps() if each not in self._known):
            if MARK in storage.names_in(other):
                raise FileExistsError(
                    f"Another Checkpointer has written {other} since this run began, and the two "
                    "would replace and delete each other's checkpoints. Give each run a folder "
                    "of its own."
                )
        names = storage.names_in(folder := self.path_of(step))
        if MARK not in names and dcp.METADATA in names:
            raise FileExistsError(
                f"{folder} has a checkpoint that no Checkpointer wrote, and this run would replace "
                "it. Move it, or give the run a folder of its own."
            )
        if isinstance(folder, Path):
            durable.make_folder(folder)
        (folder / MARK).write_bytes(_MARK_TEXT)
        self._known.add(step)
        self.damaged.discard(step)

    def remove_before(self, committed: int) -> None:
        """Remove the older checkpoints beyond `keep`, and what unfinished saves have left."""
        if self._keep is None:
            return
        kept = 1
        try:
            for step in (
                each for each in self._steps() if each < committed and each in self._known
            ):
                names = storage.names_in(folder := self.path_of(step))
                if MARK not in names:
                    continue
                if kept < self._keep and dcp.METADATA in names and step not in self.damaged:
                    kept += 1
                else:
                    _remove(folder, names)
        except OSError as error:
            _log.warning(f"Could not remove an old checkpoint. The next save tries again. {error}")


def _remove(folder: Location, names: list[str]) -> None:
    """Other files, such as an export, stay. So does a checkpoint that was moved and linked to."""
    if isinstance(folder, Path) and folder.is_symlink():
        return
    # If this is cut short, what is left does not look whole, and is still known to be ours.
    data = [name for name in names if OWN_FILE.fullmatch(name) or name == durable.LOCK]
    for batch in ([dcp.METADATA], data, [MARK]):
        if isinstance(folder, Path):
            for name in batch:
                (folder / name).unlink(missing_ok=True)
        else:
            folder.remove(batch)
    with contextlib.suppress(OSError):
        folder.rmdir()
