"""A save from a signal's handler, or from `except KeyboardInterrupt`.

A signal finds each rank at another point of its step. Such a save goes ahead if all ranks were
between operations. Otherwise it raises soon, since the ranks that are missing may never come.
"""

import contextlib
import inspect
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from types import FrameType

from shardwise._api.lookup import runtimes_of
from shardwise._comm import signals, watchdog
from shardwise._hooks.optimizers import half_stepped
from shardwise._weights.unit import Unit

SECONDS = 10.0
"""How long such a save waits for the other ranks."""

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CURE = (
    "Nothing was written. Use shardwise.Checkpointer, which finishes the step on all ranks and "
    "then saves."
)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _interrupted_frame() -> FrameType | None:
    """Inside a signal's handler, the frame that was running. It is one of the handler's arguments.

    A handler cannot be found by `signal.getsignal`, since many begin by removing themselves.
    """
    if threading.current_thread() is not threading.main_thread() or not signals.may_have_come():
        return None
    for frame in _frames(inspect.currentframe()):
        if frame.f_back is not None and not frame.f_code.co_filename.startswith(_PACKAGE):
            names, rest, _, values = inspect.getargvalues(frame)
            others = values.get(rest or "")
            given = [*map(values.get, names), *(others if isinstance(others, tuple) else ())]
            if any(each is frame.f_back for each in given):
                return frame.f_back
    return None


def _is_handling_interrupt() -> bool:
    error = sys.exc_info()[1]
    while error is not None and not isinstance(error, (KeyboardInterrupt, SystemExit)):
        error = error.__context__
    return error is not None


@contextlib.contextmanager
def guarding(units: Sequence[Unit], phase: str) -> Iterator[None]:
    """Around the ranks' first agreements in a function that writes the model."""
    frame, runtimes = _interrupted_frame(), runtimes_of(units)
    if any(each.f_code.co_filename.startswith(_PACKAGE) for each in _frames(frame)):
        raise RuntimeError(
            f"{phase} was called by a signal's handler in the middle of a forward, a backward, "
            f"an optimizer's step or another call of shardwise. {_CURE}"
        )
    if any(unit in half_stepped for unit in units):
        raise RuntimeError(
            f"{phase} was called after an interrupt inside optimizer.step(), which may have "
            f"updated only some weights. {_CURE}"
        )
    if frame is None and not _is_handling_interrupt():
        yield
        return
    try:
        for runtime in runtimes:
            runtime.comm.watchdog.check()
            if not runtime.comm.thread.comes_free(SECONDS):
                raise RuntimeError("This rank was running the model.")
        with watchdog.at_most(SECONDS):
            yield
    except Exception as error:
        # Otherwise this rank would wait for the others again when it exits.
        for comm in (each.comm for each in runtimes if each.comm.ranks > 1):
            comm.watchdog.broken = comm.watchdog.broken or f"{phase} failed after an interrupt."
        raise RuntimeError(
            f"{phase} was called after an interrupt, and needs all ranks to be between steps and "
            f"to call it within {SECONDS:g} s. {_CURE} The cause: {error}"
        ) from error
