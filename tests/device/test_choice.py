"""Which device each rank gets, and the error where two would share one."""

import os
import socket
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardwise as sw
from shardwise._comm import devices
from tests.harness.devices import BACKEND, DEVICE, IS_SIMULATED

pytestmark = pytest.mark.skipif(BACKEND == "gloo", reason="Gloo's ranks may share a device.")
simulated = pytest.mark.skipif(not IS_SIMULATED, reason="Changes the cards that a process sees.")

MESHES = {
    "none": lambda: None,
    "sw.mesh": sw.mesh,
    "own mesh": lambda: DeviceMesh(DEVICE, list(range(dist.get_world_size()))),
}


def start(*chosen, local_rank=True):
    """As under torchrun, with each rank on the device that it has `chosen`."""
    rank = dist.get_rank()
    if local_rank:
        os.environ["LOCAL_RANK"] = str(rank)
    torch.accelerator.set_device_index(chosen[rank])
    return rank


def end_process_group():
    """Leaves the variables from which shardwise, or torch, starts another."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = torch.tensor(probe.getsockname()[1], device="cpu")
    dist.broadcast(port, 0)
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port.item()))
    dist.destroy_process_group()


def trained_on(mesh=None):
    """The index of the device that a model trains on."""
    model = sw.shard(torch.nn.Linear(4, 4).to(DEVICE), mesh=mesh)
    model(torch.ones(1, 4, device=DEVICE)).sum().backward()
    gradient = model.weight.grad.to_local()
    assert (gradient == 1).all()
    assert gradient.device.index == torch.accelerator.current_device_index()
    return gradient.device.index


@pytest.mark.parametrize(
    ("mesh", "we_start"), [*((m, False) for m in MESHES), ("none", True), ("sw.mesh", True)]
)
@pytest.mark.parametrize(("chosen", "expected"), [((1, 0), (1, 0)), ((0, 0), (0, 1))])
@pytest.mark.ranks(2, alone=True)
def test_distinct_devices_are_kept_and_the_default_moves(chosen, expected, mesh, we_start):
    rank = start(*chosen)
    if we_start:
        end_process_group()
    assert trained_on(MESHES[mesh]()) == expected[rank]


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.ranks(3, alone=True)
def test_two_ranks_on_one_device_are_refused_on_all_and_can_try_again(mesh):
    rank = start(0, 1, 1)
    with pytest.raises(RuntimeError, match=r"Ranks 1, 2 are on the same device.*set_device_index"):
        trained_on(MESHES[mesh]())
    start(2, 1, 0)
    assert trained_on(MESHES[mesh]()) == 2 - rank


@pytest.mark.ranks(2, alone=True)
def test_without_local_rank_the_default_device_is_refused():
    start(0, 0, local_rank=False)
    with pytest.raises(RuntimeError, match=r"Ranks 0, 1 are on the same device.*set LOCAL_RANK"):
        trained_on()


@pytest.mark.ranks(2, alone=True)
def test_gloo_ranks_may_share_a_device():
    start(0, 0)
    end_process_group()
    dist.init_process_group("gloo")
    model = sw.shard(torch.nn.Linear(2, 2).to(DEVICE))
    model(torch.ones(2)).sum().backward()
    assert model.bias.grad.to_local().tolist() == [1]
    assert model.bias.device == torch.device(DEVICE, 0)


@simulated
@pytest.mark.ranks(2, alone=True)
def test_more_ranks_than_devices():
    os.environ["SIM_VISIBLE_DEVICES"] = "0"
    start(0, 0)
    end_process_group()
    with pytest.raises(RuntimeError, match=r"Ranks 0, 1 are on the same.*--nproc-per-node 1"):
        trained_on()


@simulated
@pytest.mark.parametrize("has_uuid", [True, False])
@pytest.mark.ranks(2, alone=True)
def test_device_0_is_kept_where_ranks_see_other_cards(has_uuid):
    os.environ["SIM_VISIBLE_DEVICES"] = ("0,1", "2,3")[start(0, 0)]
    if not has_uuid:
        torch.sim.get_device_properties = lambda index: types.SimpleNamespace()
    assert trained_on() == 0


@simulated
@pytest.mark.ranks(2, alone=True)
def test_one_card_under_two_numbers_is_refused():
    os.environ["SIM_VISIBLE_DEVICES"] = ("0,1", "1,0")[start(0, 1)]
    with pytest.raises(RuntimeError, match="Ranks 0, 1 are on the same device"):
        trained_on()


@pytest.mark.parametrize(
    ("members", "chosen", "expected"),
    [((1, 2), (2, 0, 1), (0, 1)), ((1, 2), (0, 0, 0), (1, 2)), ((2,), (0, 0, 0), (2,))],
)
@pytest.mark.ranks(3, alone=True)
def test_only_the_ranks_of_a_mesh_call(members, chosen, expected):
    rank, group = start(*chosen), dist.new_group(list(members))
    if rank in members:
        assert trained_on(group) == expected[members.index(rank)]
    dist.all_reduce(torch.ones(1, device="cpu"))


@pytest.mark.ranks(2, alone=True)
def test_a_rank_that_never_calls_is_named():
    os.environ["SHARDWISE_TIMEOUT"] = "2"
    if start(0, 1) == 0:
        with pytest.raises(RuntimeError, match=r"Rank 1 did not arrive.*choose their devices"):
            trained_on()
    dist.all_reduce(torch.ones(1, device="cpu"))


@pytest.mark.ranks(1, alone=True)
def test_the_fake_process_group_compares_nothing():
    dist.destroy_process_group()
    backends = f"cpu:fake,{DEVICE}:fake"
    dist.init_process_group(backends, store=FakeStore(), rank=3, world_size=512)
    with mock.patch.object(devices, "take") as take:
        assert sw.mesh().device_type == DEVICE
    take.assert_not_called()


@pytest.mark.ranks(2, alone=True)
def test_the_group_that_we_start_connects_gloo_lazily():
    start(0, 1)
    end_process_group()
    seen, init = [], dist.init_process_group

    def noting(*args, **kwargs):
        seen.append(os.environ["TORCH_GLOO_LAZY_INIT"])
        init(*args, **kwargs)

    with mock.patch.object(dist, "init_process_group", noting):
        sw.mesh()
    dist.all_reduce(count := torch.ones(1, device="cpu"))
    assert seen == ["1"] and count == 2 and "TORCH_GLOO_LAZY_INIT" not in os.environ
