"""Code that takes the URL `s3://bucket/run` for a path writes to a local `s3:/bucket/run`."""

import contextlib
import logging
import os
from pathlib import Path

from shardwise import _private
from shardwise._files import store_exports
from shardwise._files.urls import Url

_log = logging.getLogger("shardwise")


class StrayFiles:
    """Copies to the store what is written to that folder from now on.

    The files stay, since their writer may have them open, or read them again.
    """

    def __init__(self, url: Url) -> None:
        self._url, self._folder = url, Path(url.address).absolute()
        self._known, self._process = self._versions(), os.getpid()
        _private.before_thread_pools_close(self._at_exit)

    def _versions(self) -> dict[str, tuple[int, int]]:
        found = {}
        for name in store_exports.files_under(self._folder):
            with contextlib.suppress(FileNotFoundError):
                status = (self._folder / name).stat()
                found[name] = status.st_mtime_ns, status.st_size
        return found

    def upload(self) -> None:
        for name, version in self._versions().items():
            if self._known.get(name) != version:
                store_exports.upload_file(self._folder / name, self._url / name)
                self._known[name] = version

    def _at_exit(self) -> None:
        try:
            if os.getpid() == self._process:
                self.upload()
        except OSError as error:
            _log.error("Files that were written to output_dir are only on this host. %s", error)
