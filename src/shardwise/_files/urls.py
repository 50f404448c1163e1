"""A place in an object store, with the part of `pathlib.Path` that checkpoints need.

Every request to a store goes through `Url`, which retries it, ignores fsspec's cached listings,
and keeps credentials out of its errors. A `Url` is not `os.PathLike`, so code that knows only
local files raises, and does not make a folder named `s3:`.
"""

import contextlib
import copy
import errno
import fnmatch
import logging
import os
import random
import re
import time
import urllib.parse
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import Any, TypeVar

T = TypeVar("T")

PAUSES = (1.0, 2.0, 4.0, 8.0)
"""The seconds before each retry. The store's own client retries too, within each attempt."""

PART_BYTES = 64 << 20
"""The usual size of an upload's parts. S3 takes from 5 MiB to 5 GiB, and 10,000 parts."""

# A password may have "/" or "@" in it, so a login ends at the last "@".
_LOGIN = re.compile(r"(?<=://)(?:[^/:\s]*:(?:(?!://)\S)*|[^/\s]*)@")
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")
_SECRET_NAME = re.compile(r"secret|token|password|credential|(^|_)key($|_)", re.IGNORECASE)
_LASTING = (FileNotFoundError, FileExistsError, PermissionError, NotADirectoryError)
_jitter = random.SystemRandom()  # The program's own generator is part of its checkpoint.


def without_credentials(text: str) -> str:
    """Remove the logins and the queries, which may hold signatures, from the URLs in `text`."""
    return _QUERY.sub("", _LOGIN.sub("", text))


def _check_s3(address: str) -> None:
    """Refuse what s3fs would take for a part of the bucket's name, or of a key."""
    if (found := re.match(r"s3a?://(.*)", address)) is None:
        return
    if _LOGIN.search(address):
        cure = "Take the credentials out, and set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
    elif "?" in found[1]:
        cure = 'Leave out the "?" and what follows. Settings go in AWS_ENDPOINT_URL and its like.'
    elif not re.match(r"[^/]+(/[^/]|/*$)", found[1]):
        cure = "Write it as s3://bucket/folder, with one slash after the bucket."
    else:
        return
    raise ValueError(f"Cannot open {without_credentials(address).partition('?')[0]}. {cure}")


class _CallerError(Exception):
    """Carries an error of the code that produces an upload's bytes past the retries."""


class Url:
    """`str()` gives it without credentials, and `address` with them."""

    def __init__(self, address: str) -> None:
        import fsspec

        _check_s3(address)
        self._given, self._parts = address, tuple[str, ...]()
        self._fs: Any = None
        try:
            self._fs, root = fsspec.core.url_to_fs(address)
        except Exception as error:
            kind = ImportError if isinstance(error, ImportError) else ValueError
            is_s3 = kind is ImportError and address.startswith("s3")
            cure = "Install shardwise[s3]." if is_s3 else "Check the URL."
            problem = f"Cannot open {without_credentials(address)}: {self._cleaned(error)}. {cure}"
        else:
            self._root = root.rstrip("/")
            return
        raise kind(problem)

    # Names. None of these makes a request.

    def _joined(self, base: str) -> str:
        first, chained, rest = base.partition("::")
        first, asks, query = first.partition("?")
        first = first if first.endswith("://") else first.rstrip("/")
        for part in self._parts:
            first = first.rpartition("/")[0] if part == ".." else f"{first}/{part}"
        return first + asks + query + chained + rest

    @property
    def address(self) -> str:
        return self._joined(self._given)

    @property
    def _key(self) -> str:
        return self._joined(self._root)

    def __str__(self) -> str:
        return without_credentials(self.address)

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and self.address == other.address

    def __hash__(self) -> int:
        return hash(self.address)

    def __truediv__(self, name: str) -> "Url":
        new = copy.copy(self)
        new._parts = (*self._parts, *PurePosixPath(name).parts)
        return new

    @property
    def parent(self) -> "Url":
        return self / ".."

    @property
    def name(self) -> str:
        return self._key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def absolute(self) -> "Url":
        return self

    # Requests

    def _cleaned(self, error: BaseException) -> str:
        secrets = [
            *_secrets_in(os.environ),
            *_secrets_in(getattr(self._fs, "storage_options", {})),
            *(e for login in _LOGIN.findall(self._given) for e in re.split("[:/@?#]", login)),
            *(e for login in _LOGIN.findall(self._given) for e in login[:-1].split(":")),
        ]
        text = without_credentials(f"{type(error).__name__}: {error}")
        for secret in sorted(secrets, key=len, reverse=True):
            for form in (secret, urllib.parse.unquote(secret)) if len(secret) > 5 else ():
                text = text.replace(form, "***")
        return " ".join(text.split())[:400].rstrip(".")

    def _request(self, verb: str, work: Callable[[], T]) -> T:
        """The client's own error is not chained to ours, since it may quote credentials."""
        pauses = list(PAUSES)
        while True:
            try:
                return work()
            except _CallerError:
                raise
            except Exception as error:
                problem = f"Cannot {verb} {self} ({self._cleaned(error)})."
                kind = next((each for each in _LASTING if isinstance(error, each)), OSError)
                is_lasting = _is_lasting(error)
            if is_lasting:
                raise kind(f"{problem} Check the URL, and this host's credentials for the store.")
            if not pauses:
                raise OSError(f"{problem} It failed {len(PAUSES) + 1} times. Check the store.")
            logging.getLogger("shardwise").warning("%s Trying again.", problem)
            time.sleep(pauses.pop(0) * _jitter.uniform(0.5, 1.5))

    def _fresh(self, ask: Callable[..., T], **options: Any) -> T | None:
        """Another process may have changed what fsspec remembers. `None` means absent."""

        def work() -> T | None:
            self._fs.invalidate_cache()
            try:
                return ask(self._key, **options)
            except (FileNotFoundError, NotADirectoryError):
                return None

        return self._request("read", work)

    def _info(self) -> dict[str, Any]:
        # Not fsspec's `exists` or `isfile`, which take an outage to mean that nothing is there.
        return self._fresh(self._fs.info) or {}

    def exists(self) -> bool:
        return bool(self._info())

    def is_file(self) -> bool:
        return self.size() is not None

    def is_dir(self) -> bool:
        return self._info().get("type") == "directory"

    def size(self) -> int | None:
        info = self._info()
        return int(info["size"]) if info.get("type") == "file" else None

    def modified(self) -> float | None:
        """When it was written, by the store's clock. `None` if it is absent, or that is unknown."""

        def ask(key: str) -> float | None:
            with contextlib.suppress(NotImplementedError):
                return float(self._fs.modified(key).timestamp())
            return None

        return self._fresh(ask)

    def entries(self) -> dict[str, int | None]:
        """The sizes of the files in this folder, by name, with `None` for each subfolder."""
        found = {}
        for each in self._fresh(self._fs.ls, detail=True) or ():
            key = each["name"].rstrip("/")
            if key.lstrip("/") != self._key.lstrip("/"):
                is_file = each["type"] != "directory"
                found[key.rpartition("/")[2]] = int(each["size"]) if is_file else None
        return dict(sorted(found.items()))

    def iterdir(self) -> Iterator["Url"]:
        return (self / name for name in self.entries())

    def glob(self, pattern: str) -> Iterator["Url"]:
        first, _, rest = pattern.partition("/")
        for name, size in self.entries().items():
            if fnmatch.fnmatchcase(name, first):
                if not rest:
                    yield self / name
                elif size is None:
                    yield from (self / name).glob(rest)

    def read_bytes(self) -> bytes:
        return self._request("read", lambda: bytes(self._fs.cat_file(self._key)))

    def read_range(self, start: int, end: int) -> bytes:
        return self._request("read", lambda: self._fs.cat_file(self._key, start=start, end=end))

    def _make_parent(self) -> None:
        # A bucket has no folders, and there `makedirs` would try to create the bucket.
        if not self._fs.async_impl:
            self._fs.makedirs(self.parent._key, exist_ok=True)

    def write_bytes(self, data: bytes) -> None:
        """One put: readers see the old object, or all of the new one."""

        def work() -> None:
            self._make_parent()
            self._fs.pipe_file(self._key, data)

        self._request("write", work)

    def upload(
        self, produce: Callable[[Callable[[Any], object]], T], *, size: int = 0, new: bool = False
    ) -> T:
        """Stream what `produce` puts. After a passing error, it is called again from the start.

        Args:
            size: The expected bytes, which decide the size of the parts.
            new: Fail if the object exists by then, where the store can tell.
        """

        def work() -> T:
            self._make_parent()
            file = self._open(max(PART_BYTES, size // 9000), new=new)
            failures: list[Exception] = []

            def put(data: Any) -> None:
                try:
                    file.write(data)
                except Exception as error:
                    failures.append(error)
                    raise

            try:
                try:
                    result = produce(put)
                except Exception as error:
                    raise failures[0] if failures else _CallerError(error) from None
                file.close()
            except BaseException:
                self._abandon(file)
                raise
            return result

        try:
            return self._request("write", work)
        except _CallerError as carrier:
            error = carrier.args[0]
        raise error

    def _open(self, part_bytes: int, *, new: bool) -> Any:
        if new:
            with contextlib.suppress(NotImplementedError, ValueError):
                return self._fs.open(self._key, "xb", block_size=part_bytes)
        return self._fs.open(self._key, "wb", block_size=part_bytes)

    def _abandon(self, file: Any) -> None:
        """Closing an upload, as the garbage collector would, publishes the part that it has."""
        from fsspec.spec import AbstractBufferedFile

        with contextlib.suppress(Exception):
            if isinstance(file, AbstractBufferedFile):
                file.closed = True
                file.discard()
            else:
                file.close()
                self._fs.rm_file(self._key)

    def unlink(self, missing_ok: bool = True) -> None:
        """As in S3, it is no error that the object is absent."""
        self.parent.remove([self.name])

    def remove(self, names: list[str]) -> None:
        """Remove files of this folder. Not with fsspec's `rm`, which reads names as patterns."""

        def one(file: Url) -> None:
            with contextlib.suppress(FileNotFoundError):
                file._request("remove", lambda: self._fs.rm_file(file._key))

        with ThreadPoolExecutor(8, "shardwise-remove") as pool:
            list(pool.map(one, [self / name for name in names]))

    def rmdir(self) -> None:
        """Remove this folder, once it is empty, on a file system that has real folders."""
        if not self._fs.async_impl:
            with contextlib.suppress(OSError):
                self._fs.rmdir(self._key)


def _secrets_in(settings: Any) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _secrets_in(value)
        elif isinstance(value, str) and _SECRET_NAME.search(str(name)):
            yield value


def _is_lasting(error: Exception) -> bool:
    """Whether the store has answered, and would answer the same again."""
    if isinstance(error, (*_LASTING, ValueError, TypeError, NotImplementedError, ImportError)):
        return True
    codes = (errno.EINVAL, errno.ENOSPC, errno.EROFS, errno.EISDIR)
    return getattr(error, "errno", None) in codes or "Credential" in type(error).__name__
