"""Small units that travel together, and the shortcuts around them."""

import gc
import os
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from shardwise._comm.pool import Pool
from shardwise._comm.transport import CollectiveTransport
from shardwise.fsdp import fully_shard
from tests.harness.models import Net
from tests.harness.oracle import assert_same, built, check, plain_step, rank


@pytest.mark.ranks(2, transports=("strict",))
def test_a_setting_that_only_one_rank_changes():
    def shard(model):
        for each in (*model.blocks, model):
            fully_shard(each)
        if rank() == 0:
            model.blocks[1].set_all_reduce_hook(lambda result: None)

    check(Net, shard=shard)


@pytest.mark.ranks(2, transports=("collective",))
def test_a_block_that_serves_once_is_freed():
    """As those of a tensor subclass with gather hooks do."""
    rows = torch.zeros(2, 4)
    memory = weakref.ref(rows.untyped_storage())
    for work in CollectiveTransport(dist.group.WORLD, Pool(rows.device)).all_gather(
        [rows.view(torch.uint8)]
    ):
        work.wait()
    del rows, work
    dist.barrier()
    gc.collect()
    assert memory() is None


@pytest.mark.ranks(2, transports=("p2p",))
def test_operations_that_go_straight_to_the_shards():
    model, plain = built(Net), built(Net)
    sw.shard(model)
    with torch.no_grad():
        for each in (model, plain):
            own = list(each.parameters())
            torch._foreach_add_(own, other=[weight.clone() for weight in own])
            nn.functional.silu(own[0], inplace=True)
            own[1] //= 0.1
            own[2] %= 0.3
            own[3].copy_(own[3].add(own[3], alpha=2).sign())
            assert torch.equal(own[0], own[0]) and not torch.equal(own[2], own[3])
        assert_same(list(model.parameters()), list(plain.parameters()))


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(2)


class Shifts(nn.Module):
    """Its weight and its input get one and the same gradient tensor."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(3, 6))

    def forward(self, x):
        return Doubles.apply(x + self.shift)


@pytest.mark.ranks(2, transports=("strict",))
def test_a_gradient_that_a_later_node_edits():
    check(lambda: Net(block=Shifts), units=Shifts)


@pytest.mark.ranks(2, transports=("p2p",))
def test_unreduced_gradients_of_a_model_that_only_one_rank_has_yet_to_collect():
    old = sw.shard(Net())
    with sw.no_sync(old):
        plain_step(old, 0, 0)
    if rank():
        del old
        gc.collect()
    check(Net)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Parameter(torch.randn(6, 600) / 30, requires_grad=False)
        self.adapter = nn.Linear(6, 6)

    def forward(self, x):
        return x @ self.frozen @ self.frozen.T + self.adapter(x)


@pytest.mark.ranks(2, transports=("collective",))
def test_adapters_share_a_reduce_scatter_though_their_units_are_large():
    os.environ["SHARDWISE_PACK_BELOW"] = "1024"  # A bucket holds 8 KiB.
    check(lambda: Net(block=Adapted), units=Adapted)
    model = sw.shard(nn.Sequential(*(Adapted() for _ in range(3))), units=Adapted)
    send = CollectiveTransport.reduce_scatter
    for _ in range(2):
        with mock.patch.object(
            CollectiveTransport, "reduce_scatter", autospec=True, side_effect=send
        ) as sent:
            model(torch.ones(2, 6)).sum().backward()
    assert sent.call_count == 1
