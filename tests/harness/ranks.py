"""Processes that stay alive between tests, and run one function each time, on all ranks."""

import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from shardwise._spec import buckets
from tests.harness import devices, strict

DIED = "The process died."

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch", "torch._dynamo", "shardwise", "pytest", "tests.harness.preload"]
)


def _let_threads_finish():
    """With more ranks than cores, gloo's thread would preempt a lock's holder, and spin on it."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _serve(rank, size, folder, pipe):
    _let_threads_finish()
    torch.set_num_threads(1)
    stack = Path(folder, f"stack-{rank}").open("w")  # noqa: SIM115
    faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
    backend = devices.take_device(rank)
    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=60)
    )
    gc.freeze()
    pieces, last_module = buckets._BUCKET_PIECES, None
    while True:
        module, name, kwargs, variables = pipe.recv()
        if module != last_module:
            gc.collect()  # The order of files varies between runs, so none inherits garbage.
            last_module = module
        before = dict(os.environ)
        os.environ.update(variables)
        # So that a few of the test models' blocks share a message on one transport, and not on all.
        buckets._BUCKET_PIECES = 16 if variables.get("SHARDWISE_TRANSPORT") == "strict" else pieces
        try:
            torch.manual_seed(0)
            devices.before_test(module)
            getattr(importlib.import_module(module), name)(**kwargs)
            strict.check_all_waited()
            devices.after_test()
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
        os.environ.clear()
        os.environ.update(before)


class Ranks:
    def __init__(self, size):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(rank, size, self._folder.name, theirs))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, function, kwargs, variables, seconds):
        """Each failing rank's traceback. A rank that does not finish in time has failed."""
        self._signal(signal.SIGCONT)
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, kwargs, variables))
        failures, pending, deadline = {}, list(self._pipes), time.monotonic() + seconds
        while pending and (ready := wait(pending, deadline - time.monotonic())):
            for pipe in ready:
                pending.remove(pipe)
                try:
                    failure = pipe.recv()
                except EOFError:
                    failure = DIED
                if failure is not None:
                    failures[self._pipes.index(pipe)] = failure
                if failure not in (None, DIED):
                    deadline = min(deadline, time.monotonic() + 2)
        return failures | {rank: self._stack(rank) for rank in map(self._pipes.index, pending)}

    def pause(self):
        """Each gloo group has a thread that polls, which adds up over idle ranks."""
        self._signal(signal.SIGSTOP)

    def _signal(self, number):
        for process in self._processes:
            os.kill(process.pid, number)

    def _stack(self, rank):
        os.kill(self._processes[rank].pid, signal.SIGUSR1)
        time.sleep(0.3)
        return "Still running. " + Path(self._folder.name, f"stack-{rank}").read_text()

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()
