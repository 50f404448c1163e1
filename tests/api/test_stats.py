"""`stats`."""

import pytest
import torch

import shardwise as sw
from tests.harness.devices import DEVICE
from tests.harness.models import Net, language_step, llama, runtime_of
from tests.harness.oracle import rank, sgd
from tests.meshes.test_experts import Mixture


@pytest.mark.ranks(2, alone=True, transports=("p2p",))
def test_the_figures_of_recent_steps():
    model = sw.shard(llama(num_hidden_layers=1))
    optimizer = sgd(model.parameters())
    assert sw.stats(model).keys() == {"steps", "peak_memory_bytes"}
    for step in range(3):
        language_step(model, rank(), step)
        optimizer.step()
        if rank() == 0:  # As if it had waited for the other.
            runtime_of(model).comm.timing.steps[-1].waits["other_ranks"] += 1000
    if DEVICE != "cpu":
        torch.accelerator.synchronize()
    found = sw.stats(model, peak_flops=1e9)
    assert found["steps"] == 3 and found["peak_memory_bytes"] > 0
    assert found["tokens_per_second"] * found["step_seconds"] == pytest.approx(14)
    matrices = 4 * 16 * 16 + 3 * 16 * 22 + 53 * 16
    per_token = found["flops_per_second"] / found["tokens_per_second"]
    assert per_token == pytest.approx(6 * matrices + 12 * 16 * 7)
    assert found["mfu"] == found["flops_per_second"] / 1e9
    assert found["slowest_rank"] == 1 and found["seconds_waiting_for_other_ranks"] > 0
    assert "tokens_per_second" in repr(found)

    model = sw.shard(Net(1, Mixture), expert_parallel=2)
    optimizer = sgd(model.parameters())
    model(torch.randn(8, 6)).sum().backward()
    optimizer.step()
    assert 1 <= sw.stats(model)["expert_imbalance"] <= 2
    with pytest.raises(ValueError, match="needs a sharded model"):
        sw.stats(Net())


@pytest.mark.ranks(2, alone=True, transports=("p2p",))
def test_models_that_step_in_turn_each_count_their_own_steps():
    *models, idle = (sw.shard(torch.nn.Linear(4, 4)) for _ in range(3))
    optimizers = [sgd(each.parameters()) for each in models]
    for _ in range(4):
        for model, optimizer in zip(models, optimizers, strict=True):
            for _ in range(2):
                model(torch.randn(5, 4)).sum().backward()
            optimizer.step()
    for found in map(sw.stats, models):
        assert found["steps"] == 3  # The first has no turn of the other model before it.
        assert found["tokens_per_second"] * found["step_seconds"] == pytest.approx(10)
    assert sw.stats(idle)["steps"] == 0 and "step_seconds" not in sw.stats(idle)


class Detector(torch.nn.Conv2d):
    def forward(self, images):
        return super().forward(torch.stack(list(images)))


@pytest.mark.parametrize("given_as", [torch.clone, list])
@pytest.mark.ranks(2, alone=True, transports=("p2p",))
def test_the_tokens_of_images_are_not_guessed(given_as):
    model = sw.shard(Detector(3, 4, 2))
    optimizer = sgd(model.parameters())
    model(given_as(torch.randn(2, 3, 8, 8))).sum().backward()
    optimizer.step()
    found = sw.stats(model, peak_flops=1e9)
    assert found["step_seconds"] > 0
    assert found.keys().isdisjoint({"tokens_per_second", "flops_per_second", "mfu"})
