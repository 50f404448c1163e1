"""Hearing of signals while the main thread cannot.

Python runs a signal's handler on the main thread, and only once that returns from C++, which a rank
that waits in gloo or for its device does not. But it writes the signal's number to the "wakeup"
descriptor at once, and a thread reads it there. No handler is changed.
"""

import collections
import contextlib
import functools
import logging
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_INTERRUPTING = {getattr(signal, name) for name in _NAMES}
"""The signals whose handlers commonly raise or save."""

subscribers: list[Callable[[int], None]] = []
"""Each is called with a signal's number, usually on the listening thread."""


class _Listener:
    """Owns the pipe that Python writes signals to, and the thread that reads it."""

    def __init__(self) -> None:
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self.writer, False)
        self.heard = collections.deque[tuple[float, int]](maxlen=64)
        self.is_connected = False
        self._lock = threading.RLock()
        threading.Thread(target=self._run, name="shardwise-signals", daemon=True).start()

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._reader, select.POLLIN)
        while poller.poll():
            self.catch_up()

    def catch_up(self) -> None:
        with self._lock, contextlib.suppress(BlockingIOError):
            for number in os.read(self._reader, 4096):
                if number in _INTERRUPTING:
                    self.heard.append((time.monotonic(), number))
                    for subscriber in list(subscribers):
                        subscriber(number)


@functools.cache
def _listener() -> _Listener:
    return _Listener()


def _after_fork() -> None:
    """A signal to a loader's worker must not count as one to its rank."""
    if _listener.cache_info().currsize:
        if (previous := signal.set_wakeup_fd(-1)) != _listener().writer:
            signal.set_wakeup_fd(previous)
        subscribers.clear()
        _listener.cache_clear()


os.register_at_fork(after_in_child=_after_fork)


def listen() -> None:
    """Start listening, unless an event loop has the descriptor. Only the main thread can."""
    if threading.current_thread() is threading.main_thread():
        listener = _listener()
        previous = signal.set_wakeup_fd(listener.writer, warn_on_full_buffer=False)
        listener.is_connected = previous in (-1, listener.writer)
        if not listener.is_connected:
            signal.set_wakeup_fd(previous)
        listener.catch_up()


def since(moment: float) -> list[int]:
    """The signals that have come since this `time.monotonic()`."""
    listener = _listener()
    listener.catch_up()
    return [number for at, number in list(listener.heard) if at >= moment]


def may_have_come() -> bool:
    """False only if this process is known to have had no signal."""
    return not _listener().is_connected or bool(since(0))


def exit_now(number: int, reason: str) -> NoReturn:
    """End the process from any thread. Python's own exit would wait for the other ranks."""
    try:
        logging.getLogger("shardwise").error(reason)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(128 + number)
