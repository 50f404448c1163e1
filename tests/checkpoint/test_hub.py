"""Downloads, from a mock of the hub that each rank starts for itself on 127.0.0.1."""

import contextlib
import hashlib
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

import shardwise as sw
from tests.checkpoint import tiny_diffusers
from tests.harness.oracle import rank
from tests.harness.published import publish, tiny
from tests.harness.runs import ONE_TRANSPORT, assert_equal, state

NAME, COMMIT = "someone/model", "a" * 40
two_ranks = pytest.mark.ranks(2, **ONE_TRANSPORT)


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server.hub
        name, _, rest = self.path.lstrip("/").partition("/resolve/")
        revision, _, file = rest.partition("/")
        if file:
            hub.requests.append((self.command, revision, file))
        status = hub.fault(self.command, file)
        if status == "drop":
            return None
        if name != NAME:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if status:
            return self.answer(status, {})
        if not (hub.folder / file).is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        data = (hub.folder / file).read_bytes()
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        return self.answer(200, headers, data)

    do_GET = do_HEAD

    def answer(self, status, headers, data=b""):
        self.send_response(status)
        for item in {**headers, "Content-Length": len(data)}.items():
            self.send_header(*item)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder, cache, fault=lambda method, file: None):
    """`fault` returns a status to answer with, or "drop" to close the connection."""
    from huggingface_hub import constants, file_download
    from huggingface_hub.utils import _http

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.hub = SimpleNamespace(folder=folder, fault=fault, requests=[])
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    impatient = SimpleNamespace(**{**vars(time), "sleep": lambda _: None})
    with server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        for module in (_http, file_download):
            patch.setattr(module, "time", impatient)
        try:
            yield server.hub
        finally:
            server.shutdown()


def published(folder):
    model = tiny("gpt2")
    model.generation_config.max_new_tokens = 7
    return publish(model, folder, max_shard_size="10KB")


@two_ranks
def test_one_rank_of_a_host_fetches_one_commit_and_its_files_at_once(tmp_path):
    folder = published(publish(tiny("gpt2").half(), tmp_path / "hub", variant="fp16"))
    together = threading.Barrier(len(list(folder.glob("model-*"))), timeout=10)
    assert 1 < together.parties <= 8

    def wait_for_all(method, file):
        if method == "GET" and file.startswith("model-"):
            together.wait()

    os.environ["LOCAL_RANK"] = str(rank())
    with serving(folder, tmp_path / "cache", wait_for_all) as hub:
        model = sw.from_pretrained(NAME)
        assert_equal(state(model), state(tiny("gpt2")))
        assert model.generation_config.max_new_tokens == 7 and not together.broken
        assert bool(hub.requests) == (rank() == 0)
        assert all(at == COMMIT or file == "config.json" for _, at, file in hub.requests)
        assert not any("fp16" in file for *_, file in hub.requests)
        half = sw.from_pretrained(NAME, variant="fp16")
        assert_equal(state(half), state(tiny("gpt2").half().float()))

        hub.fault = lambda *_: 503  # What is cached needs no hub.
        for options in ({}, {"local_files_only": True}):
            assert sw.from_pretrained(NAME, **options).generation_config.max_new_tokens == 7
        with pytest.raises(OSError, match=r"config\.json .* failed .*503"):
            sw.from_pretrained(NAME, force_download=True)


@two_ranks
def test_a_hub_that_fails_is_not_taken_for_a_missing_file(tmp_path):
    folder = published(tmp_path / "hub")
    os.environ["LOCAL_RANK"] = str(rank())
    for file in ("config.json", "generation_config.json", "model.safetensors", "model-00002"):
        fault = lambda _, asked, file=file: asked.startswith(file) and 503  # noqa: E731
        with (
            serving(folder, tmp_path / file, fault),
            pytest.raises(OSError, match=rf"Downloading {file}\S* of {NAME} failed .*503"),
        ):
            sw.from_pretrained(NAME)


@two_ranks
def test_a_mirror_that_answers_with_a_bare_404(tmp_path):
    folder = published(tmp_path / "hub")
    os.environ["LOCAL_RANK"] = str(rank())
    with serving(folder, tmp_path / "cache", lambda _, file: not (folder / file).is_file() and 404):
        model = sw.from_pretrained(NAME)
    assert_equal(state(model), state(tiny("gpt2")))
    assert model.generation_config.max_new_tokens == 7


@two_ranks
def test_what_the_hub_does_not_have(tmp_path):
    folder = tmp_path / "hub"
    published(folder / "text_encoder")
    dit = tiny_diffusers.tiny("DiTTransformer2DModel")
    publish(dit, folder / "transformer", max_shard_size="2MB")
    os.environ["LOCAL_RANK"] = str(rank())
    with serving(folder, tmp_path / "cache"):
        for name, options, message in (
            (NAME, {}, r"has no config\.json on the hub.* pass a subfolder"),
            (NAME, {"subfolder": "vae", "local_files_only": True}, r"no vae/config\.json"),
            (NAME, {"subfolder": "text_encoder", "variant": "ema"}, r"/model\.ema\.safetensors"),
            ("someone/else", {}, "There is no folder someone/else, and the hub refuses"),
        ):
            with pytest.raises(FileNotFoundError, match=message):
                sw.from_pretrained(name, **options)
        os.environ["HOME"] = str(tmp_path)
        model = sw.from_pretrained(NAME, subfolder="transformer", cache_dir="~/elsewhere")
        assert_equal(state(model), state(dit))
    config = tiny("gpt2").config
    (folder / "text_encoder/config.json").unlink(missing_ok=True)
    with serving(folder / "text_encoder", tmp_path / "other"):
        assert_equal(state(sw.from_pretrained(NAME, config=config)), state(tiny("gpt2")))


@two_ranks
def test_a_host_that_loses_its_connection_is_sent_the_rest(tmp_path):
    folder = published(tmp_path / "hub")
    for lost in (("HEAD", ""), ("GET", "generation"), ("GET", "model-00002")):

        def fault(method, file, lost=lost):
            return rank() == 1 and method == lost[0] and file.startswith(lost[1]) and "drop"

        with (
            serving(folder, tmp_path / f"{lost[1]}-{rank()}", fault),
            pytest.warns(match="The first rank sends") if rank() else contextlib.nullcontext(),
        ):
            model = sw.from_pretrained(NAME)
        assert_equal(state(model), state(tiny("gpt2")))
        assert model.generation_config.max_new_tokens == 7
