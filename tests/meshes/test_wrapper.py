"""A head that is built around a model with a tensor axis."""

import pytest
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import shardwise as sw
from tests.harness.models import Net
from tests.harness.oracle import check, is_sharded
from tests.harness.runs import ONE_TRANSPORT


@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_a_wrapper_is_sharded_on_the_inner_models_mesh():
    def shard(model, **options):
        plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
        model[0] = sw.shard(model[0], tensor_plan=plan, **options)

    model = check(lambda: nn.Sequential(Net(2), nn.Linear(5, 3)), shard=shard, on=(1, 2, 2))
    assert is_sharded(model[1])
