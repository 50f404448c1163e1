"""`Checkpointer`, saves after an interrupt, and long waits.

Ranks signal themselves, at a function call that is chosen by its count, so nothing depends on time.
"""

import contextlib
import logging
import os
import random
import shutil
import signal
import sys
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import shardwise as sw
from shardwise._checkpoint import interrupted
from shardwise._checkpoint.commit import Commit
from shardwise._checkpoint.run_folder import MARK
from shardwise._comm import watchdog
from tests.harness.commands import inside
from tests.harness.oracle import rank
from tests.harness.runs import (
    ONE_TRANSPORT,
    assert_equal,
    first_rank_only,
    first_ranks,
    start,
    state,
    train,
)

signalled = pytest.mark.cpu(reason="signals do not depend on the device")


def small():
    return nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.3), nn.Linear(6, 2, bias=False))


def job(seed=0):
    # A suite that a shell has started in the background inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return start(seed, build=small, optimizer=lambda m: torch.optim.AdamW(m.parameters(), lr=0.1))


def run_to(count, path, model, optimizer, **options):
    """Returns the steps that it ran."""
    steps = []
    for step in sw.Checkpointer(path, model, optimizer, **{"every": 2, **options}).steps(count):
        train(model, optimizer, 1)
        steps.append(step)
    return steps


def saved(path):
    dist.barrier()
    steps = sorted(int(each.parent.name[5:]) for each in path.glob("step-*/.metadata"))
    dist.barrier()
    return steps


@contextlib.contextmanager
def logged(then=lambda: None):
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: (lines.append(record.getMessage()), then())
    logging.getLogger("shardwise").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("shardwise").removeHandler(handler)


@contextlib.contextmanager
def at_call(moment, action):
    """Acts at that call of a Python function. Yields a list whose entry is the count so far."""
    calls = [0]

    def count(*_):
        calls[0] += 1
        if calls[0] == moment:
            action()

    sys.settrace(count)
    try:
        yield calls
    finally:
        sys.settrace(None)


@pytest.mark.ranks(1, 2, **ONE_TRANSPORT)
def test_it_saves_keeps_and_resumes(tmp_path):
    unbroken = job()
    assert run_to(7, tmp_path / "all", *unbroken) == list(range(7))
    assert saved(tmp_path / "all") == [2, 4, 6, 7]
    run_to(3, tmp_path / "two", *job(), keep=2, extra={"tokens": 5})
    resumed, extra = job(1), {"tokens": 0}
    assert run_to(7, tmp_path / "two", *resumed, keep=2, extra=extra) == [3, 4, 5, 6]
    assert extra == {"tokens": 5} and saved(tmp_path / "two") == [6, 7]
    assert len(os.listdir(tmp_path / "two")) == 2
    assert_equal(state(*resumed), state(*unbroken))
    assert run_to(7, tmp_path / "two", *resumed) == []
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    for every, steps in ((timedelta(microseconds=1), [1, 2, 3]), (timedelta(days=1), [3])):
        run_to(3, tmp_path / str(every.days), *resumed, every=every)
        assert saved(tmp_path / str(every.days)) == steps


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_it_passes_over_damage_and_deletes_only_its_own(tmp_path):
    unbroken = job()
    run_to(6, tmp_path, *unbroken)
    sw.save(tmp_path / "step-00000001", unbroken[0])
    with first_rank_only() as is_first:
        if is_first:
            (tmp_path / "step-00000006/.metadata").unlink()
            (data,) = tmp_path.glob("step-00000004/*-1.distcp")
            data.write_bytes(bytes(data.stat().st_size))
            (tmp_path / "step-00000002/notes.txt").write_text("mine")
            shutil.copytree(tmp_path / "step-00000002", tmp_path / "best")
    resumed = job(1)
    with logged() as lines:
        assert run_to(5, tmp_path, *resumed, every=5, keep=2) == [2, 3, 4]
    unfinished, damaged = first_ranks(lines)
    assert "step-00000006: its save did not" in unfinished and "checkpoint of step 4" in damaged
    assert saved(tmp_path) == [1, 2, 5]
    assert run_to(6, tmp_path, *resumed, keep=1) == [5]
    assert_equal(state(*resumed), state(*unbroken))
    assert saved(tmp_path) == [1, 6] and (tmp_path / "best/.metadata").exists()
    assert os.listdir(tmp_path / "step-00000002") == ["notes.txt"]

    with first_rank_only() as is_first:
        if is_first:
            next(tmp_path.glob("step-00000006/*.json")).unlink()
    with pytest.raises(OSError, match="Every checkpoint of this run is damaged"):
        run_to(8, tmp_path, *resumed)
    with first_rank_only() as is_first:
        if is_first:
            (tmp_path / "step-00000006" / MARK).unlink()
    with pytest.raises(FileExistsError, match="no Checkpointer wrote"):
        run_to(1, tmp_path, *resumed)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_failed_save_raises_on_all_ranks_and_deletes_nothing(tmp_path):
    model, optimizer = job()
    run_to(1, tmp_path, model, optimizer)
    failing = mock.patch.object(Commit, "_publish", side_effect=OSError("The disk is full."))
    with failing, pytest.raises(OSError, match="The disk is full"):
        run_to(9, tmp_path, model, optimizer, keep=1)
    assert saved(tmp_path) == [1]


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_bad_arguments_and_a_loop_that_is_left(tmp_path):
    model, optimizer = job()
    for bad in ({"every": 0}, {"every": 1.5}, {"every": timedelta(0)}, {"keep": 0}):
        with pytest.raises(ValueError, match=f"{next(iter(bad))}="):
            run_to(1, tmp_path, model, optimizer, **bad)
    with pytest.raises(ValueError, match="the same `every`"):
        run_to(1, tmp_path, model, optimizer, every=1 + rank())
    with logged() as lines:
        for _ in zip(sw.Checkpointer(tmp_path, model, every=9).steps(5), "ab", strict=False):
            with pytest.raises(RuntimeError, match="has not ended"):
                run_to(1, tmp_path, model, optimizer)
    assert "The last 2 were not saved" in lines[0] and saved(tmp_path) == []
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@signalled
@pytest.mark.parametrize("moments", [10, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_signal_at_any_moment_gives_a_whole_step(tmp_path, moments):
    model, optimizer = job()
    train(model, optimizer, 1)
    sw.save(tmp_path / "start", model, optimizer)

    def run(path, moment=None, action=None):
        sw.load(tmp_path / "start", model, optimizer)
        steps = sw.Checkpointer(path, model, optimizer, every=2, keep=1).steps(4)
        with at_call(moment, action) as calls:
            for step in steps:
                train(model, optimizer, 1)
                ends[step + 1] = calls[0]

    ends = {}
    run(tmp_path / "unbroken")
    # The moments span three steps and a save. The fourth step allows for counts that vary a little.
    expected, span, chance = state(model, optimizer), ends[3], random.Random(0)
    stops = set()
    for trial in range(moments):
        path, number = tmp_path / str(trial), chance.choice([signal.SIGINT, signal.SIGTERM])
        targets, parts = chance.choice([[0], [1], [0, 1]]), [chance.random() for _ in range(2)]
        moment = 1 + int(parts[rank()] * span) if rank() in targets else None
        ends.clear()
        with pytest.raises(SystemExit) as stopped:
            run(path, moment, lambda number=number: signal.raise_signal(number))
        assert stopped.value.code == 128 + number
        assert saved(path) == [len(ends)]
        stops.add(len(ends))
        train(model, optimizer, 1)  # So that the resumed run has nothing but the files to go by.
        run_to(4, path, model, optimizer, every=4)
        assert_equal(state(model, optimizer), expected)
    assert len(stops) > 1


@signalled
@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_a_pipeline_with_a_list_of_optimizers(tmp_path):
    from tests.meshes.test_pipelines import Job

    def run(path, stop_at=None):
        job = Job("interleaved")
        optimizers = [torch.optim.AdamW(each.parameters(), lr=0.1) for each in job.modules]
        for step in sw.Checkpointer(path, job.modules, optimizers, every=1, keep=1).steps(3):
            if step == stop_at and rank() == 3:
                signal.raise_signal(signal.SIGTERM)
            job.backward(step)
            for each in optimizers:
                each.step()
                each.zero_grad()
        return [state(*pair) for pair in zip(job.modules, optimizers, strict=True)]

    with pytest.raises(SystemExit, match="143"):
        run(tmp_path / "broken", stop_at=1)
    assert saved(tmp_path / "broken") == [2]
    assert_equal(run(tmp_path / "broken"), run(tmp_path / "unbroken"))


@signalled
@pytest.mark.skipif(sys.platform != "linux", reason="needs sigwaitinfo")
@pytest.mark.ranks(1, **ONE_TRANSPORT)
def test_a_loaders_worker_outlasts_the_signal(tmp_path):
    class Signalling(list):
        def __getitem__(self, index):
            os.kill(os.getpid(), signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGINT)
            return index

    loader = DataLoader(Signalling(range(3)), num_workers=1, multiprocessing_context="fork")
    steps = sw.Checkpointer(tmp_path, job()[0], every=9).steps(3)
    assert [int(batch) for _, batch in zip(steps, loader, strict=False)] == [0, 1, 2]


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


@contextlib.contextmanager
def noting_exit(path):
    """In place of the process's end, the exit code is written to a file."""

    def exit(code):
        path.with_suffix(".tmp").write_text(str(code))
        path.with_suffix(".tmp").rename(path)

    with mock.patch.object(os, "_exit", exit):
        yield


@signalled
@pytest.mark.ranks(2, **ONE_TRANSPORT, alone=True)
def test_a_long_wait_is_logged_and_ctrl_c_reaches_it(tmp_path):
    model, optimizer = job()
    train(model, optimizer, 1)
    if rank() == 1:
        wait_for(tmp_path / "exit")
        # One agreement lets rank 0 out of its wait, where it has only pretended to exit.
        with pytest.raises(RuntimeError, match="different ways"):
            sw.save(tmp_path / "unused", model)
        return
    with (
        mock.patch.object(watchdog, "LONG_WAIT", 0),
        noting_exit(tmp_path / "exit"),
        logged(lambda: os.kill(os.getpid(), signal.SIGINT) if len(lines) == 1 else None) as lines,
        pytest.raises(KeyboardInterrupt),
    ):
        model(torch.ones(1, 6))
    assert "Rank 0 has waited" in lines[0] and "to reach a forward" in lines[0]
    assert "Rank 1 did not arrive yet" in lines[0]
    assert (tmp_path / "exit").read_text() == "130"


@signalled
@pytest.mark.ranks(2, **ONE_TRANSPORT, alone=True, dies=[0])
def test_a_second_ctrl_c_ends_a_rank_that_is_blocked(tmp_path):
    model, _ = job()
    steps = sw.Checkpointer(tmp_path / "run", model, every=9).steps(3)
    if rank() == 1:
        with pytest.raises(RuntimeError):
            dist.recv(torch.empty(1), 0)
        return

    def press():
        os.kill(os.getpid(), signal.SIGINT)

    with logged(press):  # The second press follows the message about the first.
        for _ in steps:
            threading.Thread(target=press).start()
            dist.recv(torch.empty(1), 1)


@contextlib.contextmanager
def saving_on_sigterm(*arguments):
    def handler(number, _):
        signal.signal(number, signal.SIG_DFL)
        sw.save(*arguments)

    signal.signal(signal.SIGTERM, handler)
    yield
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@signalled
@pytest.mark.ranks(2, **ONE_TRANSPORT, alone=True)
def test_a_save_after_an_interrupt_is_whole_or_refused(tmp_path):
    model, optimizer = job()
    train(model, optimizer, 1)
    expected = state(model, optimizer)
    with saving_on_sigterm(tmp_path / "handler", model, optimizer):
        signal.raise_signal(signal.SIGTERM)
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        sw.save(tmp_path / "except", model, optimizer)

    def signal_inside_step(number):
        hook = optimizer.register_step_pre_hook(lambda *_: signal.raise_signal(number))
        with hook:
            train(model, optimizer, 1)

    with (
        saving_on_sigterm(tmp_path / "torn", model, optimizer),
        pytest.raises(RuntimeError, match="handler in the middle of"),
    ):
        signal_inside_step(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        signal_inside_step(signal.SIGINT)
    with pytest.raises(RuntimeError, match="updated only some weights"):
        sw.save(tmp_path / "torn", model, optimizer)
    for name in ("handler", "except"):
        sw.load(tmp_path / name, model, optimizer)
        assert_equal(state(model, optimizer), expected)

    def interrupt_backward(_module, _inputs, output):
        output.register_hook(lambda _: signal.raise_signal(signal.SIGINT))

    model[1].register_forward_hook(interrupt_backward)
    with pytest.raises(RuntimeError, match=r"after an interrupt.*A signal interrupted a backward"):
        try:
            train(model, optimizer, 1)
        except KeyboardInterrupt:
            sw.save(tmp_path / "torn", model, optimizer)
    assert not (tmp_path / "torn").exists()


@signalled
@pytest.mark.ranks(2, **ONE_TRANSPORT, alone=True)
def test_a_save_after_an_interrupt_gives_up_on_a_rank_that_does_not_come(tmp_path):
    model, optimizer = job()
    train(model, optimizer, 1)
    if rank() == 1:
        return wait_for(tmp_path / "gave up")
    with (
        mock.patch.object(interrupted, "SECONDS", 0.1),
        pytest.raises(RuntimeError, match=r"after an interrupt.*Rank 1 did not arrive"),
    ):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            sw.save(tmp_path / "last", model, optimizer)
    (tmp_path / "gave up").touch()


@pytest.mark.needs("torchdata")
@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_the_guide(tmp_path):
    from tests.test_docs import run, weights_of

    ends = []
    with inside(tmp_path):
        run("guides/long-runs.md", lambda page: ends.append(weights_of(page.model)))
        assert saved(tmp_path / "runs/long") == [20, 30]
        with first_rank_only() as is_first:
            if is_first:
                shutil.rmtree("runs/long/step-00000030")
        again = run("guides/long-runs.md", lambda page: ends.append(weights_of(page.model)))
    assert again.printed.startswith("step 20:")
    assert_equal(ends[2], ends[0])


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_another_run_in_the_folder_and_a_checkpoint_past_the_end(tmp_path):
    model, optimizer = job()
    run_to(1, tmp_path / "other", model, optimizer)
    steps = sw.Checkpointer(tmp_path, model, optimizer, every=2, keep=1).steps(4)
    with first_rank_only() as is_first:
        if is_first:
            (tmp_path / "other/step-00000001").rename(tmp_path / "step-00000001")
    with pytest.raises(FileExistsError, match="Another Checkpointer"):
        list(steps)
    assert saved(tmp_path) == [1]
    with logged() as lines:
        assert run_to(0, tmp_path, model, optimizer) == []
    assert "past its end" in first_ranks(lines)[0]
