"""Turning SIGTERM and Ctrl-C into a request to stop, which the loop reads between steps."""

import inspect
import logging
import os
import signal
import sys
import threading
import traceback
from typing import Any

from shardwise._comm import signals

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_AT_ONCE = "Exiting at once, on a second signal after Ctrl-C. Earlier checkpoints are intact."


class StopRequest:
    """Owns the handlers of both signals, from its construction until `close`.

    Any signal after Ctrl-C exits at once, because torchrun passes a second Ctrl-C on as SIGTERM.
    A repeated SIGTERM does not, because a scheduler and a launcher may each send one.
    """

    current: "StopRequest | None" = None

    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError(
                "Checkpointer.steps() must be called on the main thread, the only one on which "
                "Python handles signals."
            )
        if StopRequest.current is not None:
            raise RuntimeError(
                "The loop of an earlier Checkpointer.steps() has not ended. Finish it, or call "
                "close() on its iterator. To save several models, name the others in `extra`."
            )
        self.handled: list[int] = []
        """The signals whose handler has run on the main thread."""
        self._heard: list[int] = []
        """The same signals, which the listening thread hears even while the main one is blocked."""
        signals.listen()
        signals.subscribers.append(self._hear)
        self._previous = {each: signal.signal(each, self._handle) for each in _SIGNALS}
        StopRequest.current = self

    def _handle(self, number: int, _: Any) -> None:
        if signal.SIGINT in self.handled:
            signals.exit_now(signal.SIGINT, _AT_ONCE)
        self.handled.append(number)

    def _hear(self, number: int) -> None:
        if number not in _SIGNALS:
            return
        if signal.SIGINT in self._heard:
            signals.exit_now(signal.SIGINT, _AT_ONCE)
        self._heard.append(number)
        again = " Press Ctrl-C again to exit at once." if number == signal.SIGINT else ""
        logging.getLogger("shardwise").warning(
            f"Got {signal.Signals(number).name}: the job saves and stops after this step.{again}"
        )

    def close(self) -> None:
        StopRequest.current = None
        if self._hear in signals.subscribers:
            signals.subscribers.remove(self._hear)
        # The garbage collector may end an abandoned loop on another thread, which cannot do this.
        if threading.current_thread() is threading.main_thread():
            for number, previous in self._previous.items():
                signal.signal(number, signal.SIG_DFL if previous is None else previous)


def _after_fork() -> None:
    """A child gets the usual handlers back, but a loader's worker must outlast the step.

    torchrun signals a rank's whole process group, and a worker's death raises in its rank.
    """
    if StopRequest.current is None:
        return
    StopRequest.current.close()
    callers = (
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    if any(name.endswith("dataloader") for name in callers) and sys.platform == "linux":
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_end_with_rank, args=(os.getppid(),), daemon=True).start()


def _end_with_rank(rank_process: int) -> None:
    """In a loader's worker: obey only the SIGTERM with which its own rank ends it."""
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != rank_process:
        pass
    os._exit(0)


os.register_at_fork(after_in_child=_after_fork)
