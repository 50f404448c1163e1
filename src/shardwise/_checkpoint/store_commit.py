"""Committing a checkpoint in an object store, which has neither locks nor renames.

One put of `.metadata` commits. Writers do not exclude each other, so the danger is that one
removes the files of another. A save therefore has a marker, `shardwise-<id>.tmp`, from before its
first file until after its put. A save without a marker can never become the current one again.
"""

import contextlib
import logging
import secrets
from concurrent.futures import ThreadPoolExecutor

from shardwise._checkpoint.commit import Commit
from shardwise._checkpoint.group import CheckpointGroup
from shardwise._files import dcp, manifest
from shardwise._files.manifest import OWN_FILE, file_name
from shardwise._files.storage import Location
from shardwise._files.store_folder import StoreFolder
from shardwise._files.urls import Url

ABANDONED_SECONDS = 24 * 3600
"""A save that began this long ago and has not ended was killed."""


def commit_to(group: CheckpointGroup, folder: Location) -> Commit:
    return StoreCommit(group, folder) if isinstance(folder, Url) else Commit(group, folder)


class StoreCommit(Commit):
    _folder: Url
    _may_be_current = False

    def _claim(self, undo: contextlib.ExitStack) -> None:
        if self._folder.is_file():
            raise NotADirectoryError(
                f"{self._folder} is a file, and a folder is needed. Choose another path."
            )
        self._id = secrets.token_hex(8)
        self._path("tmp").write_bytes(b"")
        undo.callback(self._withdraw)

    def _check_shared(self, theirs: str) -> None:
        if not self._path("tmp").exists():
            raise OSError(
                f"{self._folder} is not the folder that the first rank saves to, {theirs}. "
                "Pass the same URL on all ranks, and give them the same settings for the store. "
                "A store inside one process, as memory:// is, cannot serve several ranks."
            )

    def _reports(self) -> list[bytes]:
        with ThreadPoolExecutor(StoreFolder.threads, "shardwise-read") as pool:
            ranks = range(self._group.ranks)
            return list(pool.map(lambda rank: self._path("tmp", rank).read_bytes(), ranks))

    def _switch(self, text: bytes, stamp: bytes, body: bytearray) -> None:
        self._path("json").write_bytes(text)
        there = self._folder.entries()
        ranks = range(self._group.ranks)
        needed = [self._path("tmp"), *(self._path("distcp", rank) for rank in ranks)]
        if lost := next((each for each in needed if each.name not in there), None):
            raise OSError(f"{lost} was removed during the save, so it is not committed.")
        self._may_be_current = True  # A put that seems to fail may still arrive.
        (self._folder / dcp.METADATA).write_bytes(stamp + body)
        try:
            self._sweep()
        except OSError as error:
            message = "The checkpoint is saved, but older files are left until the next save. %s"
            logging.getLogger("shardwise").warning(message, error)

    def _withdraw(self) -> None:
        """Remove a failed save's files. The marker stays, since a rank may still be uploading."""
        if not self._may_be_current:
            with contextlib.suppress(OSError):
                names = self._saves().get(self._id, ())
                self._folder.remove([e for e in names if e != self._path("tmp").name])

    def _saves(self) -> dict[str, list[str]]:
        """The files by id. A marker sorts last, so a paged listing never has the files alone."""
        saves: dict[str, list[str]] = {}
        for found in filter(None, map(OWN_FILE.fullmatch, self._folder.entries())):
            saves.setdefault(found[1], []).append(found[0])
        return saves

    def _sweep(self) -> None:
        """Remove the saves that are neither current nor under way."""
        folder = self._folder
        now = (folder / dcp.METADATA).modified()
        reports = [file_name(self._id, "tmp", rank) for rank in range(self._group.ranks)]
        folder.remove([*reports, file_name(self._id, "tmp")])
        ended = {}
        for id, names in self._saves().items():
            marker = folder / file_name(id, "tmp")
            if marker.name in names:
                began = marker.modified()
                if now is None or began is None or now - began < ABANDONED_SECONDS:
                    continue
                marker.unlink()
            ended[id] = names
        # Only after the listing: a save that had ended by then cannot be committed later.
        if (current := manifest.read_stamp(StoreFolder(folder))) is not None:
            folder.remove([name for id in ended if id != current.id for name in ended[id]])
