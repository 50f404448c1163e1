"""`shardwise.Checkpointer`: a training loop's step numbers, with resuming and saving in between."""

import logging
import os
import signal
import threading
import time
import zlib
from collections.abc import Generator, MutableMapping, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

from torch import nn

from shardwise._api.lookup import runtimes_of
from shardwise._checkpoint.group import CheckpointGroup, group_of, unwrapped
from shardwise._checkpoint.load import load
from shardwise._checkpoint.run_folder import RunFolder
from shardwise._checkpoint.save import save
from shardwise._checkpoint.snapshot import read_extra
from shardwise._checkpoint.stop_request import StopRequest
from shardwise._comm.votes import Vote
from shardwise._engine.runtime import Runtime
from shardwise._files import storage
from shardwise._files.checks import BadFileError
from shardwise._modules import module_state

_PHASE = "Checkpointer"
_END_OF_STEP = "the end of a step of Checkpointer.steps()"
_log = logging.getLogger("shardwise")


class Checkpointer:
    """Resumes a run, saves it regularly, and saves it when the job is told to stop.

        run = shardwise.Checkpointer("run", model, optimizer, extra={"loader": loader}, every=500)
        for step, batch in zip(run.steps(100_000), loader):
            ...

    Every rank makes one, with the same arguments. Each checkpoint is a folder under `path`, such
    as `step-00000500`, which `shardwise.load` opens too.

    Args:
        path: A folder that all ranks share, or an fsspec URL.
        model: In a pipeline, this rank's stage or a list of its stages.
        optimizer: One optimizer, or a list of them.
        extra: As for `save`. The dict is read at each save, and resuming replaces its plain values.
        every: The steps between checkpoints, or the time.
        keep: How many checkpoints to keep. `None` keeps all.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: nn.Module | Sequence[nn.Module],
        optimizer: Any = None,
        *,
        extra: dict[str, Any] | None = None,
        every: int | timedelta,
        keep: int | None = None,
    ) -> None:
        if not (every > timedelta(0) if isinstance(every, timedelta) else _is_count(every, 1)):
            raise ValueError(f"every={every!r} must be a positive number of steps or timedelta.")
        if keep is not None and not _is_count(keep, 1):
            raise ValueError(f"keep={keep!r} must be 1 or more, or None to keep all checkpoints.")
        self._folder = RunFolder(storage.read_path(path, _PHASE), keep)
        self._model, self._every = unwrapped(model, _PHASE), every
        self._optimizer, self._extra = optimizer, read_extra(extra, optimizer)
        self._runtimes: list[Runtime] = []
        self._saving: Future[None] | None = None
        self._saved_step, self._saved_at = 0, 0.0

    def steps(self, count: int) -> Generator[int, None, None]:
        """Restore the newest whole checkpoint now, and return the step numbers that remain.

        A step counts as done when the loop asks for the next, so put this first in a `zip`. After
        the last step it saves, and waits for the files. A loop that is left early saves nothing.

        Raises:
            SystemExit: On all ranks, with 128 plus the signal's number, once any rank has had
                SIGTERM or Ctrl-C and the step has been finished and saved.
        """
        if not _is_count(count, 0):
            raise ValueError(f"steps() takes the number of steps in the run, and got {count!r}.")
        steps = self._run(count)
        next(steps)  # It restores, and from here on closing it gives the signals back.
        return steps

    def _run(self, count: int) -> Generator[int, None, None]:
        stop = StopRequest()
        try:
            self._saved_step = step = self._restore(count)
            self._saved_at = time.monotonic()
            yield -1
            while step < count:
                yield step
                step += 1
                self._after_step(step, stop, is_last=step == count)
            self._exit_if_asked(self._agree(stop))
        except GeneratorExit:
            if step > self._saved_step:
                _log.warning(
                    f"The loop was left after {step} of {count} steps, by `break`, an error or "
                    f"the end of its data. The last {step - self._saved_step} were not saved."
                )
            if stop.handled:
                # Python ignores what is raised while it discards an iterator, so this comes later.
                threading.Timer(0.1, os.kill, (os.getpid(), stop.handled[0])).start()
            raise
        finally:
            stop.close()
        if stop.handled:  # It came after the last agreement, when everything had been saved.
            signal.raise_signal(stop.handled[0])

    # Between steps

    def _after_step(self, step: int, stop: StopRequest, *, is_last: bool) -> None:
        verdict = self._agree(stop)
        if verdict.union["failed"]:
            self._finish_saving()
        is_ending = is_last or "signal" in verdict.lowest
        is_due = step % self._every == 0 if isinstance(self._every, int) else verdict.union["due"]
        if is_ending or is_due:
            self._save(step, wait=is_ending)
        self._exit_if_asked(verdict)

    def _agree(self, stop: StopRequest) -> Vote:
        """Signals, clocks and the end of a background save differ among ranks, so they vote."""
        saving, elapsed = self._saving, timedelta(seconds=time.monotonic() - self._saved_at)
        vote = Vote({"signal": stop.handled[0]} if stop.handled else {}, {})
        vote.union["due"] = isinstance(self._every, timedelta) and elapsed >= self._every
        vote.union["failed"] = saving is not None and saving.done() and bool(saving.exception())
        for runtime in self._runtimes:
            verdict = runtime.passes.agree_on(_END_OF_STEP, vote, checks_drift=False)
        return verdict if self._runtimes else vote

    def _exit_if_asked(self, verdict: Vote) -> None:
        if "signal" in verdict.lowest:
            raise SystemExit(128 + verdict.lowest["signal"])

    # Files

    def _finish_saving(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def _save(self, step: int, *, wait: bool) -> None:
        self._finish_saving()
        group, folder = group_of(self._model, _PHASE, writes=True), self._folder
        with group.together():
            if group.is_first:
                folder.claim(step)
        arguments = (folder.path_of(step), self._model, self._optimizer)
        if wait:
            save(*arguments, extra=self._extra)
            # No rank exits meanwhile, which would make the launcher end the first one.
            group.patiently(lambda: folder.remove_before(step) if group.is_first else None)
        else:
            self._saving = save(*arguments, extra=self._extra, wait=False)
            if group.is_first:
                # The base class's method does not mark a failure as seen, so it is still raised.
                self._saving.add_done_callback(
                    lambda done: None if Future.exception(done) else folder.remove_before(step)
                )
        self._saved_step, self._saved_at = step, time.monotonic()

    def _restore(self, count: int) -> int:
        """Returns the number of steps that are done."""
        self._finish_saving()
        group, folder = group_of(self._model, _PHASE, writes=True), self._folder
        # A stage's ranks meet first, where they can serve one that is still reading a weight.
        own = runtimes_of(module_state.units_under(self._model))
        self._runtimes = [each for each in own if each is not group.runtime]
        self._runtimes += [] if group.runtime is None else [group.runtime]
        with group.together() as vote:
            vote.compare("settings", zlib.crc32(repr((count, self._every)).encode()))
            found = folder.resumable() if group.is_first else []
        if vote.differs("settings"):
            raise ValueError("Pass the same `every` and the same number of steps on all ranks.")
        found = group.share(found)
        for step in found:
            damage = self._load(group, step)
            if damage is None:
                if step > count and group.is_first:
                    _log.warning(
                        f"The run has {count} steps, but it resumed from {folder.path_of(step)}, "
                        "which is past its end. No step is left."
                    )
                return step
            folder.damaged.add(step)
            if group.is_first:
                _log.warning(f"Passing over the damaged checkpoint of step {step}: {damage}")
        if found:
            raise BadFileError(
                f"Every checkpoint of this run is damaged. Repair one, or remove them to train "
                f"from the start. The oldest: {damage}"
            )
        return 0

    def _load(self, group: CheckpointGroup, step: int) -> str | None:
        """Returns what is damaged, if anything. `load` finds that before it changes the run."""
        state, path = dict(self._extra), self._folder.path_of(step)
        with group.together() as vote:
            try:
                load(path, self._model, self._optimizer, extra=state)
            except BadFileError as error:
                vote.lowest["damage"] = str(error)
        if "damage" not in vote.lowest and isinstance(self._extra, MutableMapping):
            self._extra.update({key: state[key] for key in self._extra})
        return vote.lowest.get("damage")


def _is_count(value: Any, least: int) -> bool:
    return type(value) is int and value >= least
