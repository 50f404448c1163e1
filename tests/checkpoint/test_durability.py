"""Whatever happens during a save, the folder has the old checkpoint or the new one, whole."""

import contextlib
import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from shardwise._checkpoint import commit
from shardwise._files import durable
from tests.harness.oracle import rank
from tests.harness.ranks import DIED, Ranks
from tests.harness.runs import ONE_TRANSPORT, first_rank_only

CHANGES = ("write", "fsync", "replace", "unlink")


def marked(version, shard=sw.shard):
    model = nn.Linear(3, 4)
    for each in model.parameters():
        nn.init.constant_(each, version)
    return shard(model)


def save(folder, version, model=None, **options):
    return sw.save(folder, model or marked(version), extra={"version": version}, **options)


def version_in(folder):
    model = marked(-1, shard=lambda model: model)
    version = sw.load(folder, model)["version"]
    assert all((each == version).all() for each in model.parameters())
    return version


@contextlib.contextmanager
def before_each_change(act, names=CHANGES):
    """`act` gets the number of the call that is about to change a file."""
    numbers, busy = itertools.count(), []

    def wrapped(function):
        def call(*args, **kwargs):
            if not busy:
                busy.append(True)
                try:
                    act(next(numbers))
                finally:
                    busy.clear()
            return function(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.setattr(os, name, wrapped(getattr(os, name)))
        yield


def save_and_be_killed(folder, version, victim, point):
    model, processes = marked(version), [None, None]
    dist.all_gather_object(processes, os.getpid())

    def kill(number):
        if (rank(), number) == (victim, point):
            for process in (processes[1 - victim], processes[victim]):
                os.kill(process, signal.SIGKILL)

    with before_each_change(kill):
        save(folder, version, model)


def test_real_ranks_are_killed_at_many_points(tmp_path):
    """Each save also has to cope with what the one before has left."""
    plain = lambda model: model  # noqa: E731
    save(tmp_path, 0, marked(0, plain))
    versions, seen, outcomes = itertools.count(1), 0, set()
    for victim, points in ((1, [0, 5]), (0, itertools.count(1, 2))):
        for point, version in zip(points, versions, strict=False):
            job = Ranks(2)
            try:
                where = {"folder": tmp_path, "version": version, "victim": victim, "point": point}
                failures = job.run(save_and_be_killed, where, {}, 100)
            finally:
                job.close()
            if not failures:
                break
            assert failures == {0: DIED, 1: DIED}
            before, seen = seen, version_in(tmp_path)
            outcomes.add({before: "old", version: "new"}[seen])
    assert outcomes == {"old", "new"}
    save(tmp_path, 99, marked(99, plain))
    assert len(os.listdir(tmp_path)) == 3


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_the_folder_is_whole_at_every_moment(tmp_path):
    folder, copies = tmp_path / "run", tmp_path / f"copies-{rank()}"

    def copy(number):
        with contextlib.suppress(shutil.Error):  # The other rank may be removing a file.
            shutil.copytree(folder, copies / f"{version}-{number:03}")

    with first_rank_only():
        folder.mkdir(exist_ok=True)
        (folder / "notes.txt").write_text("mine")
    for version in (1, 2):
        model = marked(version)
        with before_each_change(copy):
            save(folder, version, model)
    seen = []
    for each in sorted(copies.iterdir()):
        try:
            seen.append(version_in(each))
        except FileNotFoundError:
            seen.append(0)
    assert seen == sorted(seen) and set(seen) == ({0, 1, 2} if rank() == 0 else {0, 1})
    assert (folder / "notes.txt").read_text() == "mine"
    assert len(os.listdir(folder)) == 5


def full_from(point, victim):
    def act(number):
        if rank() == victim and number >= point:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return before_each_change(act, ["write"])


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_full_disk_at_any_write(tmp_path, victim):
    save(tmp_path, 1)
    sw.export(tmp_path, marked(1))
    before, model = {path: path.read_bytes() for path in tmp_path.iterdir()}, marked(2)
    with full_from(1, 0), pytest.raises(OSError, match="No space left"):
        sw.export(tmp_path, model)
    for point in itertools.count():
        try:
            with full_from(point, victim):
                save(tmp_path, 2, model)
            break
        except OSError as error:
            assert f"Cannot write {tmp_path}" in str(error) and "Make room" in str(error)
        with first_rank_only() as is_first:
            assert not is_first or {p: p.read_bytes() for p in tmp_path.iterdir()} == before
    assert point > 2 and version_in(tmp_path / ".metadata") == 2


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_failure_in_the_background_is_raised_once(tmp_path):
    save(tmp_path, 1)
    model = marked(2)
    for asks in (True, False):
        with full_from(0, 1):
            future = save(tmp_path, 2, model, wait=False)
            with pytest.raises(OSError, match="No space left"):
                future.result() if asks else save(tmp_path, 2, model)
        assert version_in(tmp_path) == 1


AT_THE_END = """
import resource, sys, torch, shardwise as sw
model = sw.shard(torch.nn.Linear(300, 300))
sw.save(sys.argv[1] + "/first", model)
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
sw.save(sys.argv[1] + "/first", model, wait=False)
"""


def test_a_failure_that_nobody_asks_for_fails_the_program(tmp_path):
    command = [sys.executable, "-c", AT_THE_END, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 1 and "File too large" in done.stderr
    sw.load(tmp_path / "first", torch.nn.Linear(300, 300))


@pytest.mark.ranks(2, alone=True, **ONE_TRANSPORT)
def test_a_save_outlives_the_process_group(tmp_path):
    model = marked(3)
    destroyed, write = threading.Event(), commit.serialized
    commit.serialized = lambda tensor: destroyed.wait(60) and write(tensor)
    future = save(tmp_path, 3, model, wait=False)
    dist.destroy_process_group()
    destroyed.set()
    future.result()
    assert version_in(tmp_path) == 3


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_two_jobs_cannot_save_into_one_folder(tmp_path):
    model = marked(1)
    with durable.locked(tmp_path) if rank() == 1 else contextlib.nullcontext():
        dist.barrier()
        with pytest.raises(OSError, match="Another job is writing"):
            save(tmp_path, 1, model)
