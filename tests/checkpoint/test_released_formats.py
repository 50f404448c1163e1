"""Checkpoints that a release wrote. Every later one must open them: never write them again."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from tests.harness.runs import ONE_TRANSPORT, assert_equal, state

VERSION_1 = Path(__file__).with_name("version-1")
"""From two ranks, whose `expected_weights`, `expected_extra` and seeds differed."""


def build():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3, affine=False))


def expected_weights(rank):
    return {
        "0.weight": torch.arange(6.0).view(3, 2),
        "0.bias": torch.tensor([-1.0, 0.5, 2.0]),
        "1.running_mean": torch.full((3,), float(rank)),
        "1.running_var": torch.ones(3),
        "1.num_batches_tracked": torch.tensor(7),
    }


def expected_extra(rank):
    return {"step": 7, "position": {"rank": rank, 2: (1.5, b"x", None)}, "table": torch.eye(2)}


def check(rank, model):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.1)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])
    extra = sw.load(VERSION_1, model, optimizer, extra={"schedule": schedule})
    assert_equal(extra, {"schedule": schedule, **expected_extra(rank)})
    found = state(model, optimizer)
    assert_equal(found["model"], expected_weights(rank))
    assert_equal(found["state"], {0: {"momentum_buffer": 2 * expected_weights(rank)["0.weight"]}})
    assert (optimizer.param_groups[0]["lr"], schedule.milestones) == (0.25, {3: 1, 9: 1})
    with torch.device("cpu"):
        assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(10 + rank))


def test_version_1_in_one_process():
    check(0, build())


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_version_1_on_two_ranks():
    check(dist.get_rank(), sw.shard(build()))
