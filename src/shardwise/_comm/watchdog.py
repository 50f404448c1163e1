"""Waiting for other ranks, and saying who is missing when the wait is long or fails."""

import contextlib
import logging
import re
import signal
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardwise._comm import signals
from shardwise._comm.roll_call import RollCall

_LONGEST_ROLL_CALL = 2.0
LONG_WAIT = 60.0
"""Seconds after which a wait is logged, and after which one Ctrl-C ends the process."""

# Gloo raises a plain RuntimeError for everything, and NCCL a DistBackendError, so only the text
# tells a peer that is late or gone from a fault of this rank.
_LOST_PEER = re.compile(
    r"timed out|(wait|connect|operation|socket|application) timeout|timeout waiting"
    r"|connection (was )?(likely )?(closed|reset|refused|aborted)|(socket|pair) closed|broken pipe"
    r"|socket unexpectedly closed|(read|write) error|no route to host|(network|host) is unreachable"
    r"|connectFullMesh failed|ECONN(RESET|REFUSED)|EPIPE|end of file"
    r"|ncclRemoteError|remote process exit|communicator was aborted",
    re.IGNORECASE,
)
_OWN_FAULT = re.compile(r"out of memory|allocate memory|too many open files|CUDA error: ", re.I)


def _is_lost_peer(error: BaseException) -> bool:
    """Whether `error` is a timeout or a lost connection, which a roll call can explain."""
    if not isinstance(error, RuntimeError) or _OWN_FAULT.search(str(error)):
        return False
    is_from_store = isinstance(error, (dist.DistStoreError, dist.DistNetworkError))
    return is_from_store or _LOST_PEER.search(str(error)) is not None


class _Wait(NamedTuple):
    """There is a new object for each wait, which the watchdog's thread tells apart."""

    what: str
    since: float


class _Deadline(threading.local):
    seconds = float("inf")


_deadline = _Deadline()


@contextlib.contextmanager
def at_most(seconds: float) -> Iterator[None]:
    """Shorten the timeout of this thread's agreements."""
    before, _deadline.seconds = _deadline.seconds, seconds
    try:
        yield
    finally:
        _deadline.seconds = before


class _DeviceWait(NamedTuple):
    """A wait that the host has queued on a stream. `event` completes when the wait is over."""

    event: torch.Event
    wait: _Wait


def _record_event() -> torch.Event | None:
    """An event on the current stream, or None in a process that uses no accelerator."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return None
    # A CPU job on a host with GPUs, over MPI for example, must not create a CUDA context.
    module = torch.get_device_module(accelerator)
    if not getattr(module, "is_initialized", module.is_available)():
        return None
    event = torch.Event()
    event.record(torch.accelerator.current_stream())
    return event


class Watchdog:
    """Owns the timeout of one set of ranks, and the thread that reports their long waits.

    A failed wait leaves the connections unusable, so it sets `broken` for good. A gloo wait cannot
    be interrupted and resumed, so the thread posts long waits in the rendezvous store, where the
    first rank to give up reads who else had arrived.
    """

    def __init__(self, store: dist.Store, members: list[int], me: int, timeout: float) -> None:
        self.timeout = timeout
        self.broken: str | None = None
        self._members = members
        self._me = me
        self._roll = RollCall(store, members, self._me)
        self._early_roll = RollCall(store, members, self._me, "early-")
        self._waiting: _Wait | None = None
        self._on_device: deque[_DeviceWait] = deque()
        self._lock = threading.Lock()
        signals.listen()
        if len(members) > 1:
            arguments = (weakref.ref(self),)
            threading.Thread(target=_report, args=arguments, name="shardwise", daemon=True).start()

    @property
    def _roll_call_seconds(self) -> float:
        return min(self.timeout / 4, _LONGEST_ROLL_CALL)

    @property
    def patience(self) -> timedelta:
        """The timeout, less the time that it takes to find out who is missing."""
        seconds = self.timeout - 1.25 * self._roll_call_seconds
        return timedelta(seconds=min(seconds, _deadline.seconds))

    def check(self) -> None:
        if self.broken is not None:
            raise RuntimeError(
                "The ranks are out of step since an earlier error, so the job must be "
                f"restarted. That error: {self.broken}"
            )

    @contextlib.contextmanager
    def waiting(self, what: str) -> Iterator[None]:
        """Wrap a call that communicates with other ranks.

        A timeout or a lost peer becomes an error that names the missing ranks. Any other error,
        such as running out of memory, passes through as it is.
        """
        self.check()
        self._waiting = _Wait(what, time.monotonic())
        try:
            yield
        except BaseException as error:
            if len(self._members) > 1 and _is_lost_peer(error):
                self.broken = self._explain(what, error)
                raise RuntimeError(self.broken) from error
            self._drop_out(what, error)
            raise
        self._waiting = None

    def _drop_out(self, what: str, error: BaseException) -> None:
        """Record that this rank has left an operation that the others may still be in."""
        self._waiting = None
        if len(self._members) > 1:
            self.broken = f"{type(error).__name__} on rank {self._me}, at {what}: {error}"
            # So that the others' roll call names this rank. It must not hide the error itself.
            with contextlib.suppress(RuntimeError):
                self._roll.post("")

    def wait(self, works: Iterable[Any], what: str, *, on_host: bool) -> None:
        """Wait for each `Work`. None is kept, since a `Work` keeps its tensors alive."""
        works = [each for each in works if each is not None]
        with self.waiting(what):
            for work in works:
                # With a timeout NCCL would block the host. Without, it only orders streams.
                if on_host:
                    work.wait(self.patience)
                else:
                    work.wait()
            if works and not on_host and len(self._members) > 1:
                self._oldest_on_device()  # Drops the events that have completed.
                if (event := _record_event()) is not None:
                    self._on_device.append(_DeviceWait(event, _Wait(what, time.monotonic())))

    def _oldest_on_device(self) -> _DeviceWait | None:
        """Return the oldest wait that the device has not finished. This is only for reports."""
        with self._lock:
            while self._on_device and self._on_device[0].event.query():
                self._on_device.popleft()
            return self._on_device[0] if self._on_device else None

    def _log_long_wait(self, wait: _Wait) -> None:
        missing, summary = self._early_roll.call(wait.what, self._roll_call_seconds)
        whom = f"{missing.capitalize()} did not arrive yet" if missing else "All ranks are waiting"
        logging.getLogger("shardwise").warning(
            f"Rank {self._me} has waited {time.monotonic() - wait.since:.0f} s for {wait.what}. "
            f"{whom}: {summary}. It gives up after {self.timeout:g} s."
        )

    def _follow_ctrl_c(self, wait: _Wait, *, is_long: bool) -> None:
        """Python cannot raise KeyboardInterrupt inside a wait, so the process has to end here.

        After one Ctrl-C a short wait may still finish, and a handler of the user's keeps its say.
        """
        presses = signals.since(wait.since).count(signal.SIGINT)
        is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if presses > 1 or (presses and is_long and is_default):
            reason = f"Rank {self._me} exits on Ctrl-C, while it waits for {wait.what}."
            signals.exit_now(signal.SIGINT, reason)

    def _explain(self, what: str, error: object) -> str:
        try:
            missing, summary = self._roll.call(what, self._roll_call_seconds)
        except RuntimeError:
            return (
                f"Rank {self._me} waited in vain for {what}. The rendezvous store is gone too, "
                "so the process that hosts it (rank 0 or its launcher) did not arrive: "
                "see its log."
            )
        slow = f"is only slow, raise SHARDWISE_TIMEOUT (now {self.timeout:g} s)."
        if not missing:
            return (
                f"The ranks could not meet: {summary}. If they are on several hosts, check that "
                f"GLOO_SOCKET_IFNAME names a network that links them. If a rank {slow} "
                f"The cause: {error}"
            )
        return (
            f"{missing.capitalize()} did not arrive: {summary}. A rank that is missing has "
            "died, raised, or gone another way: see its log. Outside shardwise.join(), all ranks "
            f"call the model, backward and shardwise's functions equally often. If the rank {slow}"
        )


def _report(reference: "weakref.ref[Watchdog]") -> None:
    """The watchdog's thread: post each wait that outlasts a poll, and log the long ones."""
    seen = posted = logged = None
    while (watchdog := reference()) is not None and watchdog.broken is None:
        now = watchdog._waiting
        try:
            stalled = watchdog._oldest_on_device() if now is None else None
        except RuntimeError:  # The device has failed, which the main thread will report.
            return
        if stalled is not None:
            now = stalled.wait
            if time.monotonic() - now.since > watchdog.patience.total_seconds():
                # The host may be blocked on the device, where nothing can raise.
                watchdog.broken = watchdog._explain(now.what, "the device is still waiting")
                logging.getLogger("shardwise").error(watchdog.broken)
                return
        lasting = now if now is seen else None
        is_long = lasting is not None and time.monotonic() - lasting.since > LONG_WAIT
        try:
            if lasting is not posted:
                watchdog._roll.post(lasting.what if lasting else "")
            if lasting is not None:
                watchdog._follow_ctrl_c(lasting, is_long=lasting is logged)
                if is_long and lasting is not logged:
                    watchdog._log_long_wait(logged := lasting)
        except RuntimeError:
            return
        seen, posted, pause = now, lasting, max(watchdog._roll_call_seconds / 3, 0.01)
        del watchdog
        time.sleep(pause)
