"""When one rank runs out of memory, all ranks retry with a smaller batch."""

import json
from pathlib import Path

import pytest
import torch
from accelerate.utils import find_executable_batch_size

from shardwise.hf import Accelerator
from tests.harness.commands import LAUNCHED_RANKS
from tests.harness.jobs import FSDP, launched, save_tiny
from tests.harness.models import Net
from tests.harness.oracle import rank
from tests.harness.runs import ONE_TRANSPORT
from tests.hf.test_launch import EXAMPLES, launch


@pytest.mark.slow
def test_trainer_through_the_launcher(tmp_path):
    script, base = Path(__file__).with_name("short_of_memory.py"), save_tiny(tmp_path / "base")
    (tmp_path / "a.yaml").write_text((EXAMPLES / "fsdp.yaml").read_text().replace("bf16", "'no'"))
    launch("a.yaml", tmp_path, "-m", "shardwise.hf", script, base)
    for index in range(LAUNCHED_RANKS):
        found = json.loads((tmp_path / f"found-{index}.json").read_text())
        assert len(found) == 6 and found == dict.fromkeys(found, found["nowhere"])


@pytest.mark.ranks(3, **ONE_TRANSPORT)
@pytest.mark.parametrize("where", ["model", "loss"])
@pytest.mark.parametrize("who", [(0,), (1, 2), (0, 1, 2)])
def test_a_plain_loop(where, who):
    def need(grad):
        if rank() in who and len(grad) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    launched(**FSDP)
    accelerator, tried = Accelerator(), []
    model = accelerator.prepare(Net())

    @find_executable_batch_size(starting_batch_size=4)
    def step(batch):
        tried.append(batch)
        inputs = torch.ones(batch, 6, device=accelerator.device, requires_grad=True)
        output = model(inputs) * 2
        (output if where == "loss" else inputs).register_hook(need)
        accelerator.backward(output.sum())

    step()
    assert tried == [4, 3, 2]
