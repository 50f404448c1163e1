"""What torchtitan's models do that other programs seldom do. These tests do not need it."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor

from shardwise import fsdp
from tests.harness.devices import DEVICE
from tests.harness.oracle import built, rank
from tests.harness.runs import ONE_TRANSPORT


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_partial_buffer_keeps_each_ranks_own_term():
    mesh = init_device_mesh(DEVICE, (1, 2), mesh_dim_names=("fsdp", "tp"))
    model = built(lambda: nn.Linear(4, 4, bias=False))
    model.weight = nn.Parameter(distribute_tensor(model.weight.detach(), mesh["tp"], [Replicate()]))
    own = torch.full((3,), rank() + 1.0, device=DEVICE)
    model.register_buffer("counts", DTensor.from_local(own, mesh["tp"], [Partial()]))
    fsdp.fully_shard(model, mesh=mesh["fsdp"])
    assert model.counts.placements == (Partial(),)
    assert model.counts.full_tensor().tolist() == [3.0] * 3
