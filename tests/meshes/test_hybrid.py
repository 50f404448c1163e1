"""Replicas of shards, and resharding to a few neighbours."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard

import shardwise as sw
from shardwise import fsdp
from tests.harness.devices import DEVICE
from tests.harness.models import Net, net_with
from tests.harness.oracle import (
    assert_same,
    built,
    check,
    if_sharded,
    is_sharded,
    mesh,
    plain_step,
    rank,
)

pytestmark = pytest.mark.ranks(4, exact=True)
HYBRID = (2, 2, 1)


def routed(model, rank, step):
    """Each rank, and so each replica, uses other blocks. Nobody uses the last."""
    order = [[0, 1, 2], [2, 0], [], [1, 1]][(rank + step) % 4]
    output = model(torch.randn(3, 6), order)
    output.square().mean().backward()
    return output


def counting(transport, method):
    return mock.patch.object(transport, method, wraps=getattr(transport, method))


def transports_of(model):
    return model._shardwise.units[0].transports


@pytest.mark.parametrize(
    "options",
    [{"on": HYBRID}, {"on": (4, 1, 1)}, {"reshard_after_forward": 2}, {"offload": True}],
    ids=str,
)
def test_ranks_that_differ(options):
    check(Net, routed, steps=5, clip=0.1, **options)


@pytest.mark.parametrize("options", [{"on": HYBRID}, {"reshard_after_forward": 2}], ids=str)
def test_join_no_sync_and_a_second_backward(options):
    def program(model, rank, step):
        with if_sharded(sw.join, model):
            for index in range((rank + step) % 3):
                loss = model(torch.randn(3, 6)).square().mean() * model.scale
                loss.backward(retain_graph=True)
                with if_sharded(sw.no_sync, model):
                    loss.backward() if index else None
        plain_step(model, rank, step)

    def setup(self):
        self.scale, self.gain = 0.5, torch.nn.Parameter(torch.tensor(0.5))

    check(net_with(lambda self, x: Net.forward(self, x) * self.gain, setup), program, **options)


def test_meshes_that_users_make():
    given = init_device_mesh(DEVICE, (2, 2))
    model = check(Net, steps=1, mesh=given)
    assert model.stem.weight.device_mesh == given
    assert model.stem.weight.placements == (Replicate(), Shard(0))
    check(Net, steps=1, mesh=DeviceMesh(DEVICE, [[0, 2], [1, 3]], mesh_dim_names=("a", "b")))
    turned = init_device_mesh(DEVICE, (1, 4), mesh_dim_names=("shard", "replicate"))
    assert check(Net, steps=1, mesh=turned).stem.weight.to_local().shape == (6, 6)


def test_replicas_start_from_the_first_rank():
    torch.manual_seed(rank())
    model = sw.shard(Net(), mesh=mesh(*HYBRID))
    assert_same(model.state_dict(), built(Net).state_dict())


def test_replicas_are_summed_once_for_each_step_and_beside_compute():
    model = sw.shard(Net(), mesh=mesh(*HYBRID))
    started = []
    with counting(transports_of(model).all_reduce, "all_reduce") as sums:
        with sw.no_sync(model):
            plain_step(model, rank(), 0)
        assert sums.call_count == 0
        x = torch.randn(3, 6, requires_grad=True)
        x.register_hook(lambda _: started.append(sums.call_count))
        model(x).sum().backward()
    assert sums.call_count == len(model._shardwise.units) and started == [3]


@pytest.mark.parametrize("last", ["backward", "clip"])
def test_leaving_out_the_all_reduce(last):
    def shard(model, mesh):
        for each in (*model.blocks, model):
            fsdp.fully_shard(each, mesh=mesh, offload_policy=fsdp.CPUOffloadPolicy())

    def program(model, rank, step):
        if not is_sharded(model):
            return [routed(model, rank, step + index) for index in range(3)]
        with counting(transports_of(model).all_reduce, "all_reduce") as sums:
            model.set_requires_all_reduce(False)
            model(torch.ones(1, 6)).sum().backward()
            model.zero_grad()
            outputs = [routed(model, rank, step + index) for index in range(2)]
            assert sums.call_count == 0
        model.set_requires_all_reduce(last == "backward")
        return [*outputs, routed(model, rank, step + 2)]

    check(Net, program, shard=shard, on=HYBRID, clip=0.1)


def test_naming_the_data_axes():
    given = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("a", "b"))
    for dims, shape in [
        ({"shard": "a", "replicate": "b"}, (3, 6)),
        ({"shard": ("a", "b")}, ((2, 2, 2, 0)[rank()], 6)),
        ({"replicate": ("a", "b")}, (6, 6)),
    ]:
        named = fsdp.DataParallelMeshDims(**dims)
        model = check(Net, steps=1, shard=fsdp.fully_shard, mesh=given, dp_mesh_dims=named)
        assert model.stem.weight.to_local().shape == shape


def test_backward_gathers_only_from_the_neighbours():
    model = sw.shard(Net(), reshard_after_forward=2)
    transports = transports_of(model)
    assert dist.get_process_group_ranks(transports.reshard.group) == [rank() & 2, rank() | 1]
    for _ in range(3):
        loss = model(torch.randn(3, 6)).sum()
        with (
            counting(transports.all_gather, "all_gather") as far,
            counting(transports.reshard, "all_gather") as near,
        ):
            loss.backward()
        assert far.call_count == 0 and near.call_count > 0


def test_one_ranks_error_leaves_the_replicas_in_step():
    def program(model, rank, step):
        if is_sharded(model):
            x = torch.ones(3, 6, requires_grad=True)
            x.register_hook(lambda grad: 1 / 0 if rank == step else grad)
            with pytest.raises((ZeroDivisionError, RuntimeError)):
                model(x).sum().backward()
            model.zero_grad()
        return plain_step(model, rank, step)

    check(Net, program, on=HYBRID)


def test_an_edit_by_one_replica_reaches_the_others():
    model = sw.shard(Net(), mesh=mesh(*HYBRID))
    with sw.gathered(model.head, writeback=True), torch.no_grad():
        model.head.bias[rank()] = rank()
    assert model.head.bias.full_tensor()[:4].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("setter", ["set_requires_all_reduce", "set_requires_gradient_sync"])
def test_a_hook_on_one_rank_sees_the_mean_while_reductions_are_put_off(setter):
    plain, model, seen = built(Net), fsdp.fully_shard(built(Net), mesh=mesh(*HYBRID)), []
    if rank() == 0:
        model.head.weight.register_hook(seen.append)
    for sync in (False, True):
        getattr(model, setter)(sync)
        model(torch.full((3, 6), rank() + 1.0)).sum().backward()
    for each in range(4):
        (plain(torch.full((3, 6), each + 1.0)).sum() / 4).backward()
    assert len(seen) == (2 if rank() == 0 else 0)
    for grad in seen:
        assert_same(grad.to_local(), plain.head.weight.grad[:3])
    assert_same(model.head.weight.grad, plain.head.weight.grad * 2)
