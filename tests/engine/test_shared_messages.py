"""Small units that travel together, and the shortcuts around them."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from shardwise._wire.pool import Pool
from shardwise._wire.transport import Collective
from shardwise.fsdp import fully_shard
from tests.harness.models import Net
from tests.harness.oracle import assert_same, built, check, rank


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
    for work in Collective(dist.group.WORLD, Pool(rows.device)).gather([rows.view(torch.uint8)]):
        work.wait()
    del rows, work
    dist.barrier()
    gc.collect()
    assert memory() is None


@pytest.mark.ranks(2, transports=("p2p",))
def test_a_list_operation_with_a_list_as_a_keyword():
    model, plain = built(Net), built(Net)
    sw.shard(model)
    with torch.no_grad():
        for each in (model, plain):
            own = list(each.parameters())
            torch._foreach_add_(own, other=[weight.clone() for weight in own])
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
def test_a_gradient_that_is_edited_while_it_waits_is_refused():
    with pytest.raises(RuntimeError, match="edited in place before it was reduced"):
        check(lambda: Net(block=Shifts), units=Shifts)
    check(Net)
