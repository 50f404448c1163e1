"""`@pytest.mark.ranks(2, 3)` runs a test's body on every rank of a job of each size.

Options: `transports` (default: p2p, and the strict form of the collective one), `alone` for
processes that no other test shares, and `dies` for the ranks that the test kills.
"""

import inspect
import zlib

import pytest
import torch
from hypothesis import settings

from tests.harness.ranks import DEVICE, DIED, Ranks

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

_SECONDS = 150
_shared = {}


def pytest_addoption(parser):
    parser.addoption("--all-pairs", action="store_true", help="each size on each transport")


def _covering(jobs, transports, turn):
    """Each size and each transport once. Which go together differs from test to test."""
    sizes = sorted({size for size, _ in jobs if size > 1})
    count = max(len(sizes), len(transports)) if sizes else 0
    pairs = {
        (sizes[i % len(sizes)], transports[(i + turn) % len(transports)]) for i in range(count)
    }
    return [job for job in jobs if job in pairs or job[0] == 1]


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes): run the test on real ranks")


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("ranks")
    if marker is None:
        return
    sizes = marker.args
    transports = marker.kwargs.get("transports", ("p2p", "strict"))
    if DEVICE == "cuda":
        transports = ("collective", "p2p")
        # Tests that need particular ranks ask for `exact` sizes. The others take what there is.
        count = torch.cuda.device_count()
        exact = marker.kwargs.get("exact") or marker.kwargs.get("alone")
        sizes = sorted({min(size, count) for size in sizes if size <= count or not exact})
    jobs = [(size, each) for size in sizes for each in (transports if size > 1 else transports[:1])]
    if DEVICE == "cpu" and not metafunc.config.getoption("--all-pairs"):
        jobs = _covering(jobs, transports, zlib.crc32(metafunc.function.__name__.encode()))
    metafunc.fixturenames.append("_job")
    metafunc.parametrize("_job", jobs, ids=[f"{size}-{transport}" for size, transport in jobs])


def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    size, transport = pyfuncitem.callspec.params["_job"]
    names = inspect.signature(pyfuncitem.obj).parameters
    kwargs = {name: pyfuncitem.funcargs[name] for name in names}
    alone = marker.kwargs.get("alone")
    job = None if alone else _shared.pop(size, None)
    job = job or Ranks(size)
    # Test models are tiny. This size packs their biases, and gathers their matrices in place.
    variables = {"SHARDWISE_TRANSPORT": transport, "SHARDWISE_PACK_BELOW": "48"}
    failures = None
    try:
        failures = job.run(pyfuncitem.obj, kwargs, variables, _SECONDS)
    finally:
        if alone or failures != {}:
            job.close()
        else:
            _shared[size] = job
    if failures != dict.fromkeys(marker.kwargs.get("dies", ()), DIED):
        report = "\n".join(f"Rank {rank}: {text}" for rank, text in sorted(failures.items()))
        pytest.fail(report or "No rank died.", pytrace=False)
    return True


def pytest_sessionfinish():
    while _shared:
        _shared.popitem()[1].close()
