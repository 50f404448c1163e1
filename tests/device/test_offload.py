"""Shards in host memory, beside a device whose backend may refuse CPU tensors."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from shardwise import fsdp
from tests.harness.devices import BACKEND, DEVICE
from tests.harness.models import Net
from tests.harness.oracle import (
    assert_same,
    assert_same_model,
    average_gradients,
    built,
    check,
    is_sharded,
    plain_step,
    rank,
    ranks,
)

pytestmark = pytest.mark.ranks(2, 4)


@functools.cache
def device_only():
    """As `init_process_group("nccl")` makes it."""
    return dist.new_group(backend=f"{DEVICE}:{BACKEND}")


def offloaded(model):
    return sw.shard(model, mesh=device_only(), offload=True)


def batch_of(rank, step):
    return torch.randn(3, 6, generator=torch.Generator().manual_seed(10 * step + rank))


def test_torchs_clip_and_other_computations_with_shards():
    model, replicas = offloaded(built(Net)), [built(Net) for _ in range(ranks())]
    for index, each in [(rank(), model), *enumerate(replicas)]:
        each(batch_of(index, 0)).square().mean().backward()
    average_gradients(replicas)
    norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, replicas[0])]
    assert_same(*norms)
    assert_same_model(model, replicas[0], "clipped")
    assert_same(model.head.weight.max(), replicas[0].head.weight.max())


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscales_first", [False, True])
def test_grad_scaler(fused, unscales_first):
    def train(model, device, of_ranks):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, fused=fused)
        scaler = torch.amp.GradScaler(device, init_scale=256.0)
        for step in range(3):
            for index in of_ranks:
                loss = model(batch_of(index, step)).square().mean() / len(of_ranks)
                scaler.scale(loss * (torch.inf if (step, index) == (1, 0) else 1)).backward()
            if unscales_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return scaler.get_scale()

    model, plain = offloaded(built(Net)), built(Net)
    assert train(model, DEVICE, [rank()]) == train(plain, "cpu", range(ranks())) == 128
    assert_same_model(model, plain, "after three steps")


def test_moving_the_model_to_the_device_leaves_its_shards_on_the_host():
    def program(model, rank, step):
        for _ in range(2):  # The second time, there are gradients to move.
            if is_sharded(model):
                nn.Sequential(model).to(DEVICE)
            plain_step(model, rank, step)

    model = check(Net, program, offload=True, optimizer=torch.optim.Adam)
    other = copy.deepcopy(model).to(DEVICE, torch.float64)
    assert {(each.device.type, each.dtype) for each in other.parameters()} == {
        ("cpu", torch.float64)
    }
    assert_same(other(torch.ones(6).double()).float(), model(torch.ones(6)))


def test_a_meta_model_is_given_memory_on_the_host():
    with torch.device("meta"):
        model = fsdp.fully_shard(Net(), offload_policy=fsdp.CPUOffloadPolicy())
    model.to_empty(device=DEVICE).load_state_dict(built(Net).state_dict())
    assert all(each.is_cpu for each in model.parameters())
    assert_same(model(torch.ones(6)), built(Net)(torch.ones(6)))
