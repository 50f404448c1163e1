import os
import subprocess
import sys

import pytest

from tests.harness.commands import ROOT
from tests.stores.server import KEY, SECRET, Store


@pytest.fixture(scope="session")
def _server():
    """One for the session, since the clients that fsspec caches keep its address."""
    keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    with subprocess.Popen(
        [sys.executable, "-m", "tests.stores.server"],
        cwd=ROOT,
        env={**os.environ, **keys, "AWS_EC2_METADATA_DISABLED": "true"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        yield Store(f"http://127.0.0.1:{int(process.stdout.readline())}")


@pytest.fixture
def store(_server):
    before = dict(os.environ)
    _server.heal()
    yield _server
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def bucket(store):
    return store.new_bucket()
