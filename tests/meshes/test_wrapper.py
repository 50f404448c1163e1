"""A head that is built around a model with a tensor axis."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import shardwise as sw
from tests.harness.models import Net
from tests.harness.oracle import assert_same, built, check, is_sharded, mesh, rank
from tests.harness.runs import ONE_TRANSPORT

PLAN = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}


@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_a_wrapper_is_sharded_on_the_inner_models_mesh():
    def shard(model, **options):
        model[0] = sw.shard(model[0], tensor_plan=PLAN, **options)

    model = check(lambda: nn.Sequential(Net(2), nn.Linear(5, 3)), shard=shard, on=(1, 2, 2))
    assert is_sharded(model[1])


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_head_is_the_same_along_a_tensor_axis():
    inner = sw.shard(built(Net), mesh=mesh(tensor=2), tensor_plan=PLAN)
    torch.manual_seed(rank())
    model = nn.Sequential(inner, nn.Linear(5, 3))
    plain, x = nn.Sequential(built(Net), built(lambda: nn.Linear(5, 3))), torch.ones(3, 6)
    assert_same(model(x), plain(x))
