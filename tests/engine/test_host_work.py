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
