"""A thread that answers agreements for a rank whose own thread will not come.

That thread may be in a barrier of the user's, waiting for the very rank that waits for it. A rank
that has waited for a while says so in the rendezvous store. The other ranks look there only while
they are outside shardwise, so a training step causes no traffic.
"""

import contextlib
import gc
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FrameType

import torch
import torch.distributed as dist

from shardwise._comm import control
from shardwise._comm.communicator import Communicator

IN_BARRIER, BLOCKED, ELSEWHERE = "in a barrier", "waiting for other ranks", "outside shardwise"
"""Where the training thread is. Only a barrier of all ranks proves that it cannot come."""

_PAUSE = 0.05
_SLOW_POLL = 0.5
"""Seconds between looks at the store, for a rank that does not seem to be waiting."""
_PAUSE_PER_RANK = 2e-4
_TORCH_DISTRIBUTED = dist.distributed_c10d.__file__
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_MAY_WRITE = tuple(
    os.path.join(_PACKAGE, each) for each in ("_api", "_checkpoint", "_eager", "_engine")
)


class Standby:
    """Owns that thread, and the count by which ranks name the agreement that they wait at."""

    def __init__(
        self, comm: Communicator, answer: Callable[[str], None], poll: Callable[[], None]
    ) -> None:
        """`answer` takes part in one agreement. `poll` is called now and then."""
        self._comm, self._answer, self._poll = comm, answer, poll
        self.store = dist.PrefixStore("standby", comm.store)
        self._count, self._seen, self._polled_at = 0, -1, 0.0
        self._waiting: tuple[int, float, dict[str, float]] | None = None
        self._pause, self._stop = _PAUSE, threading.Event()
        arguments = (weakref.ref(self), self._stop)
        self._thread = threading.Thread(target=_run, args=arguments, name="shardwise", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def calling(self, delays: Mapping[str, float]) -> Iterator[None]:
        """Around an agreement. After each delay, the ranks in that place are asked to answer."""
        self._waiting = (self._count, time.monotonic(), dict(delays))
        try:
            if not all(delays.values()):
                self._call()
            yield
        finally:
            self._waiting = None
            self._count += 1

    def stop(self) -> None:
        """A thread that is inside torch when the interpreter ends would abort the process."""
        self._stop.set()
        self._thread.join(1)

    def _call(self) -> None:
        if (waiting := self._waiting) is not None:
            count, since, delays = waiting
            for place, delay in list(delays.items()):
                if time.monotonic() - since >= delay and delays.pop(place, None) is not None:
                    self.store.set(place, str(count))

    def _is_called(self, place: str) -> bool:
        return self.store.check([place]) and int(self.store.get(place)) == self._count

    def _tick(self) -> None:
        is_eager = self._pause < _PAUSE
        self._pause = min(self._pause * 1.2, _PAUSE)
        self._call()
        is_training, self._seen = self._seen != self._count and not is_eager, self._count
        if is_training or self._comm.thread.is_held or (place := self._place()) is None:
            return
        if place == ELSEWHERE and not is_eager:
            if time.monotonic() - self._polled_at < _SLOW_POLL:
                return
            self._polled_at = time.monotonic()
            self._poll()
        answers_as = place if self._is_called(place) else None
        if answers_as is None and place == ELSEWHERE and self._waits_for_device():
            answers_as = BLOCKED
        count = self._count
        if answers_as is not None:
            with self._comm.thread.if_free() as is_free:
                if is_free and count == self._seen == self._count and place == self._place():
                    self._answer(answers_as)
                    self._pause = _PAUSE / 50  # A reader usually wants more.

    def _waits_for_device(self) -> bool:
        """As in `.item()` after an all-reduce, which NCCL does not make the host wait for."""
        device = self._comm.device
        if device.type == "cpu" or not self._is_called(BLOCKED):
            return False
        return not torch.accelerator.current_stream(device).query()

    def _place(self) -> str | None:
        """`None` while the training thread may be in the middle of an edit."""
        # Python 3.11 can collect garbage while it makes an object for the other thread's frame.
        # That thread may run meanwhile and leave the frame, which corrupts the process's memory.
        collects = gc.isenabled()
        gc.disable()
        try:
            return self._read_stack()
        finally:
            if collects:
                gc.enable()

    def _read_stack(self) -> str | None:
        frame = sys._current_frames().get(self._comm.thread.trainer.ident or 0)
        if frame is not None and frame.f_code.co_filename == control.__file__:
            return BLOCKED  # At an agreement of other ranks.
        place = ELSEWHERE
        while frame is not None:
            if frame.f_code.co_filename.startswith(_MAY_WRITE):
                return None
            if frame.f_code.co_filename == _TORCH_DISTRIBUTED and place != IN_BARRIER:
                place = IN_BARRIER if self._is_barrier_of_all(frame) else BLOCKED
            frame = frame.f_back
        return place

    def _is_barrier_of_all(self, frame: FrameType) -> bool:
        if frame.f_code.co_name not in ("barrier", "monitored_barrier"):
            return False
        group = frame.f_locals.get("group")
        return group is None or set(dist.get_process_group_ranks(group)) >= set(self._comm.members)


def _run(reference: "weakref.ref[Standby]", stop: threading.Event) -> None:
    while (standby := reference()) is not None and standby._comm.watchdog.broken is None:
        try:
            standby._tick()
        except (RuntimeError, KeyError, ValueError):
            return  # The store or a rank is gone, which the training thread reports if it matters.
        pause = max(standby._pause, standby._comm.ranks * _PAUSE_PER_RANK)
        del standby
        if stop.wait(pause):
            return
