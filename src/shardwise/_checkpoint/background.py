"""The save that is still being written, and seeing to it that its failure is not lost."""

import atexit
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future

from shardwise import _private


class _Pending(Future[None]):
    def __init__(self, work: Callable[[], None], *, reports: bool) -> None:
        super().__init__()
        self.unseen: BaseException | None = None
        self.reports = reports
        self.process = os.getpid()
        self.set_running_or_notify_cancel()
        self._work = [work]  # Taken out, so that the copy of the state is freed once written.
        # Not a daemon: Python then waits for it before it exits.
        self.thread = threading.Thread(target=self._run, name="shardwise-save", daemon=False)

    def _run(self) -> None:
        try:
            self._work.pop()()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            if self.reports:
                logging.getLogger("shardwise").error("A save in the background failed: %s", error)
            self.unseen = error
            self.set_exception(error)
        else:
            self.set_result(None)

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.unseen = None
        return error


_pending: list[_Pending] = []
_is_awaited: list[bool] = []


def start(work: Callable[[], None], *, reports: bool) -> Future[None]:
    """The rank that `reports` logs a failure, and fails its process if nobody has asked."""
    _pending.append(future := _Pending(work, reports=reports))
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    if not _is_awaited:
        _is_awaited.append(True)
        _private.before_thread_pools_close(_wait)
    future.thread.start()
    return future


def finish() -> BaseException | None:
    """Wait for the save, if there is one. Returns its failure, unless the program has seen it."""
    if not _pending:
        return None
    _pending[0].thread.join()
    return _pending.pop().unseen


def _wait() -> None:
    for each in _pending:
        each.thread.join()


def _at_exit() -> None:
    is_ours = _pending and _pending[0].reports and _pending[0].process == os.getpid()
    if is_ours and (error := finish()) is not None:
        traceback.print_exception(error)
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # Python ignores any other way of failing this late.
