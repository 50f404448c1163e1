"""The watchdog by itself: what it keeps, and what it reports."""

import time
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardwise._wire import watch as watchdog
from shardwise._wire.watch import Watch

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
    watch, work = Watch(dist.HashStore(), [0, 1], timeout=60), DeviceWork()
    output = weakref.ref(work.output)
    with stalled_stream():
        watch.wait([work, None], "a test", on_host=False)
    del work
    assert output() is None


@pytest.mark.ranks(1, **ONE)
def test_a_device_that_waits_in_vain_is_reported():
    watch = Watch(dist.HashStore(), [0, 1], timeout=0.4)
    with stalled_stream():
        watch.wait([DeviceWork()], "the gather of unit head", on_host=False)
    while watch.broken is None:
        time.sleep(0.05)
    with pytest.raises(RuntimeError, match=r"Rank 1 did not arrive: rank 0 waited for .* head"):
        watch.check()
