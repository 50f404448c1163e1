"""`@pytest.mark.ranks(2, 3)` runs a test's body on every rank of a job of each size.

Options: `transports` (default: p2p, and the strict form of the collective one), `alone` for
processes that no other test shares, and `dies` for the ranks that the test kills.

On a device, only these tests run, with those that are marked `device` and those in `tests/device`.
They get the default transport, and two or four ranks unless their sizes are `exact`.
"""

import collections
import gc
import importlib.util
import inspect
import zlib

import pytest
from hypothesis import settings

from tests.harness import devices
from tests.harness.devices import DEVICE
from tests.harness.ranks import DIED, Ranks

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

collect_ignore = [] if importlib.util.find_spec("torch_xla") else ["xla"]
collect_ignore += ["device"] if DEVICE == "cpu" else []

_SECONDS, _SLOW_SECONDS = 150, 280
_LONG_FILES = ("test_package.py", "test_launch.py", "test_llama.py", "test_hosts.py")
_shared = {}


def pytest_addoption(parser):
    parser.addoption("--all-pairs", action="store_true", help="each size on each transport")
    parser.addoption("--sample", type=int, metavar="N", help="one case of every Nth test, as in CI")


def pytest_collection_modifyitems(config, items):
    if DEVICE != "cpu":
        items[:] = filter(_uses_device, items)
        _skip_for_missing_libraries(items)
    if not config.getoption("--all-pairs"):
        _share_out_jobs(items)
    if config.getoption("--sample"):
        _keep_sample(items, config.getoption("--sample"))
    # A long file that starts last would leave the other worker idle.
    items.sort(key=lambda item: item.path.name not in _LONG_FILES)
    gc.freeze()  # What was imported needs no collecting.


def _uses_device(item):
    is_marked = item.get_closest_marker("ranks") or item.get_closest_marker("device")
    return (is_marked or item.path.parent.name == "device") and not item.get_closest_marker("cpu")


def _skip_for_missing_libraries(items):
    """A machine with a GPU may have no network to install them from."""
    for item in items:
        for name in (name for marker in item.iter_markers("needs") for name in marker.args):
            if importlib.util.find_spec(name) is None:
                item.add_marker(pytest.mark.skip(reason=f"{name} is not installed"))


def _share_out_jobs(items):
    """Each case of a test runs once, and more often only to reach all its sizes and transports."""
    tests = collections.defaultdict(lambda: collections.defaultdict(list))
    for item in items:
        if item.get_closest_marker("ranks") and not item.get_closest_marker("skip"):
            case = tuple(sorted((k, id(v)) for k, v in item.callspec.params.items() if k != "_job"))
            tests[item.function][case].append(item)
    dropped = set()
    for function, cases in tests.items():
        seen, turn = collections.Counter(), zlib.crc32(function.__name__.encode())

        def wear(item, seen=seen):
            return sorted(seen[each] for each in item.callspec.params["_job"])

        for number, left in enumerate(cases.values()):
            left = left[(turn + number) % len(left) :] + left[: (turn + number) % len(left)]
            while True:
                left.remove(chosen := min(left, key=wear))
                seen.update(chosen.callspec.params["_job"])
                if number + 1 < len(cases) or all(wear(each)[0] for each in left):
                    break
            dropped.update(left)
    items[:] = [item for item in items if item not in dropped]


def _keep_sample(items, every):
    """The same ones in each run. The tests that exist only for the device keep all of theirs."""
    cases = collections.defaultdict(list)
    for item in items:
        cases[item if item.path.parent.name == "device" else item.function].append(item)
    kept = set()
    for each in cases.values():
        number, rest = divmod(zlib.crc32(each[0].originalname.encode()), every)
        if not rest or each[0].path.parent.name == "device":
            kept.add(each[number % len(each)])
    items[:] = [item for item in items if item in kept]


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes): run the test on real ranks")
    config.addinivalue_line("markers", "device: launches a job, which also runs on a device")
    config.addinivalue_line("markers", "cpu(reason): left out on a device")
    config.addinivalue_line("markers", "needs(*libraries): on a device, skipped without them")
    config.addinivalue_line("markers", "slow: left out of the quick suite")


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("ranks")
    if marker is None:
        return
    sizes = marker.args
    transports = marker.kwargs.get("transports", ("p2p", "strict"))
    if DEVICE != "cpu":
        transports = marker.kwargs.get("device_transports", ("collective",))
        most = devices.most_ranks()
        if marker.kwargs.get("exact") or marker.kwargs.get("alone"):
            sizes = [size for size in sizes if size <= most]
        else:
            sizes = sorted({min(4 if size > 2 else size, most) for size in sizes})
    jobs = [(size, each) for size in sizes for each in (transports if size > 1 else transports[:1])]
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
        seconds = _SLOW_SECONDS if pyfuncitem.get_closest_marker("slow") else _SECONDS
        failures = job.run(pyfuncitem.obj, kwargs, variables, seconds)
    finally:
        if alone or failures != {}:
            job.close()
        else:
            job.pause()
            _shared[size] = job
    if failures != dict.fromkeys(marker.kwargs.get("dies", ()), DIED):
        report = "\n".join(f"Rank {rank}: {text}" for rank, text in sorted(failures.items()))
        pytest.fail(report or "No rank died.", pytrace=False)
    return True


def pytest_sessionfinish():
    while _shared:
        _shared.popitem()[1].close()
