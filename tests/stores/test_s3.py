"""Checkpoints and exports in S3: real s3fs, against moto's server."""

import json
import logging
import os
import signal
import sys
import traceback

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise._checkpoint import store_commit
from shardwise._cli.main import main
from shardwise._files import storage, urls, weight_files
from shardwise._patching import attributes
from tests.harness.commands import ROOT, inside, run
from tests.harness.oracle import rank
from tests.harness.published import tiny
from tests.harness.runs import (
    ONE_TRANSPORT,
    assert_equal,
    first_rank_only,
    start,
    state,
    train,
    unsharded,
)
from tests.stores.server import KEY, SECRET

pytestmark = pytest.mark.needs("s3fs", "moto")
two_ranks = pytest.mark.ranks(2, **ONE_TRANSPORT)


def names(url):
    return storage.names_in(storage.read_path(url, "test"))


def step_at(url):
    return sw.load(url, nn.Linear(2, 2), extra={"step": None})["step"]


def save_step(url, step):
    sw.save(url, nn.Linear(2, 2), extra={"step": step})


@two_ranks
def test_a_run_resumes_and_the_files_are_those_on_disk(store, bucket, tmp_path):
    s3, url = store.connect(), f"{bucket}/run[1]"
    model, optimizer = start()
    with inside(tmp_path):
        with pytest.raises(FileNotFoundError):
            sw.load(url, model)
        sw.save(url, model, optimizer)
        s3.ls(url)  # fsspec now has a listing, which the next save makes stale.
        train(model, optimizer)
        sw.save(url + "/", model, optimizer, extra={"step": 2}, wait=False).result()
    assert not os.listdir(tmp_path)
    assert len(names(url)) == 4
    resumed = start(seed=1)
    assert sw.load(url, *resumed) == {"step": 2}
    assert_equal(state(*resumed), state(model, optimizer))

    with first_rank_only() as is_first:
        for name in names(url) if is_first else ():
            (tmp_path / name).write_bytes(s3.cat_file(f"{url}/{name}"))
    for path in (url, tmp_path):
        plain, _ = start(seed=2, shard=unsharded)
        sw.load(path, plain)
        assert_equal(state(plain), state(model))
    with pytest.raises(OSError, match="Pass the same URL"):
        sw.save(f"{bucket}/{rank()}", model)
    with pytest.raises(OSError, match="Pass the same URL"):
        sw.load(f"{url}/x" if rank() else url, model)


@two_ranks
def test_requests_do_not_grow_with_the_tensors_and_ranks_read_their_own(store, bucket):
    store.connect()

    def requests(count, size):
        model = sw.shard(nn.ParameterList(torch.randn(size) for _ in range(count)))
        url, found = f"{bucket}/{count}", []
        for call, path in ((sw.save, url), (sw.load, url), (sw.export, f"{url}.safetensors")):
            with first_rank_only() as is_first:
                is_first and store.requests()
            call(path, model)
            with first_rank_only() as is_first:
                found.append(is_first and store.requests())
        return found

    few, many, large = requests(2, 8), requests(100, 8), requests(1, 1 << 19)
    if rank() == 0:
        assert list(map(len, few)) == list(map(len, many))
        # Of the 2 MiB, each rank reads its half twice: to verify it, and to load it.
        assert sum(size for _, size in large[1]) < 6 << 20


@two_ranks
def test_an_export_is_loaded_and_never_replaced(store, bucket):
    store.connect()
    url, model = f"{bucket}/model", sw.shard(tiny("llama"))
    with attributes(weight_files, MAX_FILE_BYTES=sum(p.nbytes for p in model.parameters()) // 2):
        sw.export(url, model)
    assert {"config.json", "model.safetensors.index.json"} < set(names(url))
    assert_equal(state(sw.from_pretrained(url)), state(model))
    assert_equal(state(sw.from_pretrained(bucket, subfolder="model")), state(model))
    sw.export(f"{bucket}/one.safetensors", model)
    for path in (url, f"{bucket}/one.safetensors"):
        with pytest.raises(FileExistsError, match="never replaced"):
            sw.export(path, model)
    with pytest.raises(FileNotFoundError, match="no folder"):
        sw.from_pretrained(f"{bucket}/absent")


def test_the_command(store, bucket, capsys):
    store.connect()
    sw.save(f"{bucket}/run", model := tiny("llama"))
    assert main(["export", f"{bucket}/run", f"{bucket}/model"]) == 0
    assert main(["plan", f"{bucket}/model", "--ranks", "2", "--sequence", "8"]) == 0
    capsys.readouterr()
    assert main(["inspect", "--json", f"{bucket}/run"]) == 0
    assert json.loads(capsys.readouterr().out)["checksums"] == "verified"
    other = tiny("llama")
    nn.init.zeros_(other.lm_head.weight)
    sw.load(f"{bucket}/model", other)
    assert_equal(state(other), state(model))


@pytest.mark.slow
@two_ranks
def test_passing_errors_are_retried_and_a_lasting_one_raises_on_all_ranks(store, bucket):
    store.connect()
    url, (model, optimizer) = f"{bucket}/run", start()

    def fail(*fault, **options):
        with first_rank_only() as is_first:
            is_first and store.fail(*fault, **options)

    for pattern, status, after in (("PUT .*distcp", 503, False), ("PUT .*metadata", 500, True)):
        train(model, optimizer, 1)
        fail(pattern, status, 3, after=after)
        sw.save(url, model, optimizer)
    saved = state(model, optimizer)
    train(model, optimizer, 1)
    for pattern, name in ((r"PUT .*-1\.distcp", r"-1\.distcp"), ("PUT .*metadata", "metadata")):
        fail(pattern)
        with pytest.raises(OSError, match=f"Cannot write {url}/.*{name}.* 5 times"):
            sw.save(url, model, optimizer)
    for pattern in (r"GET .*-1\.distcp", "^(GET|HEAD)"):
        fail(pattern, 503)
        with pytest.raises(OSError, match=f"Cannot read {url}") as caught:
            sw.load(url, model, optimizer)
        assert not isinstance(caught.value, FileNotFoundError)
    fail("GET .*distcp", 500, 3)
    sw.load(url, model, optimizer)
    assert_equal(state(model, optimizer), saved)


def test_errors_and_logs_have_no_credentials(store, bucket, caplog):
    store.connect()
    for status, attempts in ((403, 1), (500, 5)):
        store.fail("^PUT", status)
        with caplog.at_level(logging.INFO), pytest.raises(OSError, match="Cannot write") as caught:
            save_step(f"{bucket}/run", 1)
        text = "".join(traceback.format_exception(caught.value)) + caplog.text
        assert "For ***, ***" in text and KEY not in text and SECRET not in text
        assert store.heal() == attempts
    for given in ("nothing://me:hunter2@host/x?sig=hunter2", "nothing:/me:hunter2@host/x"):
        with pytest.raises(ValueError, match="nothing://host/x") as caught:
            save_step(given, 1)
        assert "hunter2" not in str(caught.value)


@pytest.mark.slow
def test_a_second_writer_at_any_request_leaves_a_whole_checkpoint(store, bucket):
    store.connect()
    url, request = f"{bucket}/run", urls.Url._request
    save_step(url, "old")
    for moment in range(100):
        left = [moment]

        def interrupted(*given, left=left):
            left[0] -= 1
            if left[0] == -1:
                save_step(url, "second")
            return request(*given)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(urls.Url, "_request", interrupted)
            save_step(url, "first")
        assert step_at(url) in ("first", "second")
        if left[0] >= 0:
            break
    assert 10 < moment < 99 and len(names(url)) == 3


@pytest.mark.parametrize("kind", ["disk", pytest.param("store", marks=pytest.mark.slow)])
def test_a_reader_gets_a_whole_checkpoint_whenever_another_job_saves(kind, store, bucket, tmp_path):
    from shardwise._files.folder import Folder

    store.connect()
    url = f"{bucket}/run" if kind == "store" else tmp_path
    owner, method = (urls.Url, "_request") if kind == "store" else (Folder, "has")
    original, model = getattr(owner, method), nn.Linear(2, 2)

    def save(step):
        nn.init.constant_((own := nn.Linear(2, 2)).weight, step)
        sw.save(url, own, extra={"step": step})

    save(-1)
    for moment in range(100):
        left = [moment]

        def interrupted(*given, left=left, moment=moment):
            left[0] -= 1
            if left[0] == -1:
                save(moment)
            return original(*given)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, method, interrupted)
            step = sw.load(url, model, extra={"step": None})["step"]
        assert step in (moment - 1, moment) and (model.weight == step).all()
        if left[0] >= 0:
            break
    assert 3 < moment < 99


@pytest.mark.slow
@pytest.mark.ranks(2, alone=True, dies=(0,), **ONE_TRANSPORT)
@pytest.mark.parametrize("before", [".json", ".metadata"])
def test_a_kill_leaves_the_old_checkpoint(before, store, bucket):
    store.connect()
    url, write = f"{bucket}/run", urls.Url.write_bytes
    save_step(url, "old")

    def killed(path, data):
        if path.name.endswith(before):
            os.kill(os.getpid(), signal.SIGKILL)
        write(path, data)

    urls.Url.write_bytes = killed
    with pytest.raises(RuntimeError):
        save_step(url, "new")
    assert step_at(url) == "old"


def test_what_a_killed_save_left_is_removed_after_a_day(store, bucket, monkeypatch):
    s3, url = store.connect(), f"{bucket}/run"
    left = {f"shardwise-{'0' * 16}{end}" for end in (".tmp", "-0.distcp")}
    for name in (*left, "notes.txt"):
        s3.pipe_file(f"{url}/{name}", b"x")
    save_step(url, 1)
    assert left < set(names(url))
    monkeypatch.setattr(store_commit, "ABANDONED_SECONDS", 0)
    save_step(url, 2)
    assert len(names(url)) == 4 and "notes.txt" in names(url) and step_at(url) == 2


@pytest.mark.slow
def test_an_upload_in_parts_starts_again_or_leaves_nothing(store, bucket, monkeypatch):
    s3, model = store.connect(), nn.ParameterList(torch.randn(3 << 19) for _ in range(2))
    monkeypatch.setattr(urls, "PART_BYTES", 5 << 20)
    store.fail("PUT .*partNumber=2", 500, 1)
    sw.export(f"{bucket}/a.safetensors", model)
    assert store.heal() == 1
    other = nn.ParameterList(torch.zeros(3 << 19) for _ in range(2))
    sw.load(f"{bucket}/a.safetensors", other)
    assert_equal(state(other), state(model))
    model[1].data[-1] = 1e30
    with pytest.raises(ValueError, match="would be infinite"):
        sw.export(f"{bucket}/b.safetensors", model, dtype="float16")
    store.fail("PUT .*partNumber=2")
    with pytest.raises(OSError, match=r"Cannot write .*c\.safetensors"):
        sw.export(f"{bucket}/c.safetensors", model)
    assert names(bucket) == ["a.safetensors"]
    assert not s3.list_multipart_uploads(bucket.removeprefix("s3://"))


@pytest.mark.slow
def test_a_listing_of_several_pages(store, bucket):
    store.connect().pipe({f"{bucket}/run/a{number}": b"x" for number in range(1001)})
    for step in (1, 2):
        save_step(f"{bucket}/run", step)
    assert step_at(f"{bucket}/run") == 2 and len(names(f"{bucket}/run")) == 1004


@pytest.mark.slow
def test_a_save_in_the_background_outlives_the_main_thread(store, bucket):
    store.connect()
    script = "import sys, torch, shardwise as sw; "
    script += "sw.save(sys.argv[1], torch.nn.Linear(2, 2), extra={'step': 1}, wait=False)"
    run([sys.executable, "-c", script, f"{bucket}/run"], ROOT)
    assert step_at(f"{bucket}/run") == 1


@pytest.mark.parametrize("kind", ["s3", "memory", "file"])
def test_listing_and_removing_checkpoints(kind, store, bucket, tmp_path):
    store.connect()
    folder = storage.read_path(bucket if kind == "s3" else f"{kind}://{tmp_path}", "test") / "run"
    assert storage.subfolders(folder) == []
    for name in ("step-1", "step-1", "step-10", "step-1/inner"):
        save_step(storage.address(folder / name), name)
    (folder / "notes").write_bytes(b"x")
    assert storage.subfolders(folder) == ["step-1", "step-10"]
    storage.remove_checkpoint(folder / "step-1")
    assert storage.names_in(folder) == ["notes", "step-10"]
    assert step_at(storage.address(folder / "step-10")) == "step-10"
