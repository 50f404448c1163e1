"""The watchdog by itself: what it keeps, and what it reports."""

import collections
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardwise._comm import watchdog as watchdog
from shardwise._comm.roll_call import RollCall
from shardwise._comm.watchdog import Watchdog

ONE = {"transports": ("collective",)}


class DeviceWork:
    """What NCCL returns: it holds its output, and its wait only orders streams."""

    def __init__(self):
        self.output = torch.empty(4)

    def wait(self):
        pass


def stalled_stream():
    event = SimpleNamespace(query=lambda: False)
    return mock.patch.object(watchdog, "_record_event", return_value=event)


@pytest.mark.ranks(1, **ONE)
def test_a_wait_that_the_device_has_not_reached_keeps_no_tensor():
    watch, work = Watchdog(dist.HashStore(), [0, 1], 0, timeout=60), DeviceWork()
    output = weakref.ref(work.output)
    with stalled_stream():
        watch.wait([work, None], "a test", on_host=False)
    del work
    assert output() is None


@pytest.mark.ranks(1, **ONE)
def test_a_device_that_waits_in_vain_is_reported():
    watch = Watchdog(dist.HashStore(), [0, 1], 0, timeout=0.4)
    with stalled_stream():
        watch.wait([DeviceWork()], "the gather of unit head", on_host=False)
    while watch.broken is None:
        time.sleep(0.05)
    with pytest.raises(RuntimeError, match=r"Rank 1 did not arrive: rank 0 waited for .* head"):
        watch.check()


NCCL = "NCCL error in: NCCLUtils.cpp:77, "
OWN_FAULTS = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    dist.DistBackendError(
        f"{NCCL}unhandled cuda error\nncclUnhandledCudaError: Call to CUDA function failed.\n"
        "Last error:\nCuda failure 2 'out of memory'"
    ),
    dist.DistBackendError(f"{NCCL}invalid argument\nncclInvalidArgument: Invalid value"),
    dist.DistBackendError(
        f"{NCCL}unhandled system error\nncclSystemError: System call (e.g. socket, malloc) or "
        "external library call failed\nLast error:\nError while creating shared memory segment"
    ),
    RuntimeError("CUDA error: the launch timed out and was terminated"),
    RuntimeError("Gloo connectFullMesh failed with socket: Too many open files"),
    RuntimeError("ProcessGroupGloo::allgather: invalid tensor size at index 0"),
    ValueError("Tensors must be contiguous"),
    KeyboardInterrupt(),
]
LOST_PEERS = [
    RuntimeError("[gloo/transport/tcp/pair.h:311] Connect timeout [none]"),
    RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:1"),
    RuntimeError("Application timeout caused pair closure"),
    dist.DistBackendError(f"{NCCL}remote process exited or there was a network error"),
    dist.DistBackendError("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1)"),
    dist.DistBackendError("store->get('0') got error: wait timeout after 600000ms"),
    dist.DistNetworkError("Failed to recv, got 0 bytes."),
]


@pytest.mark.ranks(1, **ONE)
def test_an_error_of_this_ranks_own_passes_through():
    for error in OWN_FAULTS:
        for members in ([0], [0, 1]):
            watch = Watchdog(dist.HashStore(), members, 0, timeout=60)
            with pytest.raises(type(error)) as caught, watch.waiting("a test"):
                raise error
            assert caught.value is error
            assert (watch.broken is None) == (members == [0])
        with pytest.raises(RuntimeError, match=f"restarted. That error: {type(error).__name__}"):
            watch.check()


@pytest.mark.ranks(1, **ONE)
def test_a_timeout_or_a_lost_peer_gets_a_roll_call():
    for error in LOST_PEERS:
        watch = Watchdog(dist.HashStore(), [0, 1], 0, timeout=0.04)
        with pytest.raises(RuntimeError, match="Rank 1 did not arrive"), watch.waiting("a test"):
            raise error


class CountingStore:
    def __init__(self):
        self._store, self.calls = dist.HashStore(), collections.Counter()

    def __getattr__(self, name):
        self.calls[name] += 1
        return getattr(self._store, name)


def call_roll(store, ranks, callers, seconds):
    def call(rank):
        return RollCall(store, list(range(ranks)), rank).call("a test", seconds)

    with ThreadPoolExecutor(len(callers)) as pool:
        return set(pool.map(call, callers))


def test_the_roll_call_of_512_ranks_is_linear():
    store = CountingStore()
    ((missing, story),) = call_roll(store, 512, [r for r in range(512) if r != 300], seconds=4)
    assert missing == "rank 300" and story.endswith("15 and 495 more waited for a test")
    assert store.calls.total() < 100 * 512  # If each rank read each key, it would be 1024 * 512.


def test_another_rank_calls_the_roll_if_the_first_dies():
    store = dist.HashStore()
    store.add("callers-0", 1)
    assert call_roll(store, 3, [1, 2], 0.3) == {("rank 0", "ranks 1, 2 waited for a test")}


def test_a_late_rank_corrects_the_roll_call_or_learns_that_it_was_late():
    store = dist.HashStore()
    found = [call_roll(store, 3, [rank], 0.01).pop().missing for rank in range(3)]
    assert found == ["ranks 1, 2", "rank 2", "rank 2"]
