"""Which thread is running a sharded model.

A pass belongs to the thread that opened it. To all others the model is at rest, so that they can
read its shapes and devices. They may run it too, while the thread that trains is between steps.
"""

import contextlib
import os
import threading
from collections.abc import Iterator

from shardwise import _private

in_use: set["ThreadOwner"] = set()
"""Those that some thread holds. While this is empty, no sharded model is running."""

BUSY = (
    "This thread cannot use the sharded model while another is training or running it, since all "
    "ranks must communicate in one order. Use it from the training thread, or between steps while "
    "that thread waits, and do the same on every rank."
)


class ThreadOwner:
    """A re-entrant lock on the collectives of one set of ranks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._depth = 0
        self._process = os.getpid()
        self.trainer = threading.current_thread()
        """The thread that ran the last backward, or that sharded the model."""
        self.is_in_step = False
        """From a backward until the optimizer has stepped, which ranks do at different times."""

    @property
    def is_other(self) -> bool:
        """Whether another thread is using the model. Autograd's own threads never count."""
        holder = self._holder
        if holder is None or holder == threading.get_ident():
            return False
        return _private.current_task() == _private.NO_TASK

    @property
    def is_guest(self) -> bool:
        if threading.current_thread() is self.trainer or not self.trainer.is_alive():
            return False
        return self._holder != threading.get_ident() and _private.current_task() == _private.NO_TASK

    @property
    def is_held_by_guest(self) -> bool:
        return self._holder != self.trainer.ident and self.trainer.is_alive()

    @property
    def is_held(self) -> bool:
        return self._holder is not None

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    @contextlib.contextmanager
    def if_free(self) -> Iterator[bool]:
        """Keep all threads out, if none is in, without counting as one that uses the model."""
        is_free = self._lock.acquire(blocking=False)
        try:
            yield is_free
        finally:
            if is_free:
                self._lock.release()

    def comes_free(self, seconds: float) -> bool:
        """An interrupt inside `acquire` or `release` can leave the lock taken for good."""
        if self.is_held or not self._lock.acquire(timeout=seconds):
            return False
        self._lock.release()
        return True

    def start_step(self) -> None:
        """The holder is running a backward, so it is the one that trains."""
        self.is_in_step = True
        if self._holder == threading.get_ident():
            self.trainer = threading.current_thread()

    def acquire(self) -> None:
        """The training thread waits for its turn. Any other is refused at once."""
        if self.is_forked:
            raise RuntimeError(
                "A sharded model cannot be used in a forked process, such as a DataLoader's "
                "worker, which has no connection to the other ranks. Call it in the main process."
            )
        if self._holder is None or self.is_other:
            is_guest = self.is_guest
            if (is_guest and self.is_in_step) or not self._lock.acquire(blocking=not is_guest):
                raise RuntimeError(BUSY)
            self._holder = threading.get_ident()
            in_use.add(self)
        self._depth += 1

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            in_use.discard(self)
            self._holder = None
            self._lock.release()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self.acquire()
        try:
            yield
        finally:
            self.release()
