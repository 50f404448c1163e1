"""How gloo groups connect. tests/test_hosts.py has the jobs on several hosts."""

import ipaddress
import os
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise._comm import gloo, interfaces
from tests.harness.models import Net
from tests.harness.oracle import check, rank, ranks

ALONE = {"transports": ("p2p",), "alone": True}


class RefusesLaziness(dist.ProcessGroupGloo):
    """Gloo as it is on macOS and Windows."""

    def __init__(self, *args, **kwargs):
        self.create_device(lazy_init=os.environ.get("TORCH_GLOO_LAZY_INIT") == "1")
        super().__init__(*args, **kwargs)

    @staticmethod
    def create_device(hostname="", interface="", lazy_init=None):
        if lazy_init:
            raise RuntimeError("UV transport does not support lazy init")


@pytest.mark.ranks(3, **ALONE)
def test_training_where_gloo_refuses_lazy_connections():
    with mock.patch.object(dist, "ProcessGroupGloo", RefusesLaziness):
        check(Net, steps=1)


@pytest.mark.ranks(4, **ALONE)
def test_a_lazy_group_needs_no_peer_until_its_collectives_run():
    first = dist.new_group([0, 1, 2, 3])
    if rank():
        dist.barrier(first)
    with gloo.connecting(lazy=True):
        group = dist.new_group(backend="gloo", timeout=timedelta(seconds=20))
    if not rank():
        dist.barrier(first)
    total, swapped = torch.ones(1), torch.empty(ranks())
    works = [
        dist.all_reduce(total, group=group, async_op=True),
        dist.all_to_all_single(swapped, torch.ones(ranks()) * rank(), group=group, async_op=True),
    ]
    dist.all_gather_object(gathered := [None] * ranks(), rank(), group=group)
    dist.broadcast(last := torch.tensor(rank()), 3, group=group)
    assert all(work.wait() for work in works)
    assert total == 4 and last == 3 and gathered == swapped.tolist() == [0, 1, 2, 3]
    dist.barrier(group)


@pytest.mark.ranks(4, **ALONE)
def test_a_rank_that_misses_the_first_round_is_named_within_the_timeout(tmp_path):
    dist.barrier()
    os.environ["SHARDWISE_TIMEOUT"] = "3"
    start = time.monotonic()
    if rank() != 2:
        with pytest.raises(RuntimeError, match="Rank 2 did not arrive: ranks 0, 1, 3 waited"):
            sw.shard(torch.nn.Linear(1, 1))
        assert time.monotonic() - start < 10  # Lazy gloo would wait five times the timeout.
    dist.barrier()


@pytest.mark.parametrize(
    ("own", "lazy", "inside"),
    [
        ({}, False, ("eth1", "0")),
        ({"GLOO_SOCKET_IFNAME": "ib0", "TORCH_GLOO_LAZY_INIT": "1"}, False, ("ib0", "0")),
        ({"GLOO_SOCKET_IFNAME": "", "TORCH_GLOO_LAZY_INIT": "0"}, True, ("eth1", "0")),
        ({}, True, ("eth1", "1")),
    ],
)
def test_the_environment_is_as_before_even_after_an_error(own, lazy, inside, monkeypatch):
    monkeypatch.setattr(gloo, "_interface", lambda: "eth1")
    monkeypatch.setattr(gloo, "_can_be_lazy", lambda: True)
    with mock.patch.dict(os.environ, own, clear=True):
        with pytest.raises(ZeroDivisionError), gloo.connecting(lazy=lazy):
            assert (os.environ["GLOO_SOCKET_IFNAME"], os.environ["TORCH_GLOO_LAZY_INIT"]) == inside
            raise ZeroDivisionError
        assert dict(os.environ) == own


def test_the_interfaces_have_plain_addresses():
    found = [address for each in interfaces.addresses().values() for address in each]
    assert "127.0.0.1" in found and all(str(ipaddress.ip_address(each)) == each for each in found)
    assert not any("%" in each for each in found)


@pytest.mark.parametrize("host", ["localhost", "127.0.1.1", "::1", "[::1]"])
def test_loopback_is_no_address_for_other_hosts(host):
    assert interfaces.source_address(host) is None
