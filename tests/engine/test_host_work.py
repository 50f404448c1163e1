"""How much Python a steady step runs. Counts do not depend on the machine, as times would."""

import os

import pytest
import torch

import shardwise as sw
from benchmarks.calls import calls_by_file, stepping

CALLS_FOR_EACH_LAYER = 700


@pytest.mark.ranks(2, transports=("p2p",))
@pytest.mark.needs("transformers")
@pytest.mark.cpu(reason="A device adds calls for its streams.")
def test_the_calls_for_each_layer():
    from benchmarks.workloads import Workload, model_of

    del os.environ["SHARDWISE_PACK_BELOW"]  # The harness sets it for much smaller models.

    def calls(layers):
        model = sw.shard(model_of(Workload(hidden=64, layers=layers)), precision="bf16")
        return calls_by_file(stepping(model, torch.arange(16)[None])).total()

    assert 0 < calls(12) - calls(4) <= 8 * CALLS_FOR_EACH_LAYER


@pytest.mark.ranks(2, transports=("p2p",))
@pytest.mark.cpu(reason="It needs a fused optimizer.")
def test_a_model_on_an_equal_mesh_steps_as_quickly_as_the_first():
    def calls():
        layers = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(8)))
        model = sw.shard(layers, mesh=sw.mesh())
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        return calls_by_file(optimizer.step)["_eager/local.py"]

    assert 0 < calls() == calls() < 100
