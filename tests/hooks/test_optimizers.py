"""Torch's optimizers, schedulers and GradScaler, unchanged."""

import functools

import pytest
import torch
from torch import nn, optim

import shardwise as sw
from tests.harness.models import Net, net_with
from tests.harness.oracle import assert_same, built, check, is_sharded, plain_step, rank

pytestmark = pytest.mark.ranks(3, transports=("p2p",))

OPTIMIZERS = {
    "SGD": functools.partial(optim.SGD, lr=0.05, momentum=0.9, nesterov=True),
    "AdamW": functools.partial(optim.AdamW, eps=1e-4, foreach=False),
    "AdamW foreach": functools.partial(optim.AdamW, eps=1e-4, foreach=True),
    "AdamW fused": functools.partial(optim.AdamW, eps=1e-4, fused=True),
    "Adagrad": functools.partial(optim.Adagrad, eps=1e-4),
    "Adafactor": optim.Adafactor,
    "Adafactor foreach": functools.partial(optim.Adafactor, foreach=True),
    "Rprop foreach": functools.partial(optim.Rprop, foreach=True),
    "RMSprop": functools.partial(optim.RMSprop, lr=1e-3, eps=1e-4),
}


def awkward():
    def setup(self):
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.single = nn.Parameter(torch.full((1, 1), 0.7))
        self.row = nn.Parameter(torch.randn(1, 5))

    def forward(self, x):
        return Net.forward(self, x) * self.scale * self.single + self.row

    return net_with(forward, setup, depth=2)()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(name):
    check(awkward, optimizer=OPTIMIZERS[name])


def test_muon():
    def muon(parameters):
        return optim.Muon([each for each in parameters if each.dim() == 2], lr=0.02)

    # Muon orthogonalises in bf16, where the order of a sum shows.
    check(awkward, optimizer=muon, steps=2, tolerance={"rtol": 0.02, "atol": 3e-3})


def test_an_optimizer_that_takes_norms():
    class Lars(optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})

        @torch.no_grad()
        def step(self):
            for each in self.param_groups[0]["params"]:
                each.sub_(each.grad, alpha=0.1 * each.norm().item() / (each.grad.norm().item() + 1))

    check(awkward, optimizer=Lars)


@pytest.mark.parametrize("name", ["AdamW foreach", "AdamW fused"])
def test_sharded_and_ignored_parameters_in_one_group(name):
    def program(model, rank, step):
        torch.manual_seed(step)  # Ignored gradients are not averaged.
        plain_step(model, rank, step)

    def shard(model):
        sw.shard(model, ignore=[model.stem, model.head.bias])

    check(Net, program, optimizer=OPTIMIZERS[name], shard=shard)


def test_scheduler_and_closure():
    models = built(Net), sw.shard(built(Net))
    for model in models:
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=4)
        for step in range(3):
            torch.manual_seed(step)
            optimizer.zero_grad()
            optimizer.step(lambda model=model: plain_step(model, 0, 0))
            scheduler.step()
    assert_same(models[1].state_dict(), models[0].state_dict())


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_on_all_ranks_when_one_shard_overflows(fused):
    results = []
    for model in (built(awkward), sw.shard(built(awkward), precision="fp16")):
        optimizer = optim.AdamW(model.parameters(), eps=1e-2, fused=fused)
        scaler = torch.amp.GradScaler(torch.get_default_device().type, init_scale=256.0)
        for step in range(3):
            torch.manual_seed(step)
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(3, 6)).float().square().mean()).backward()
            if step == 1 and (rank() == 0 or not is_sharded(model)):
                grad = model.head.weight.grad
                (grad.to_local() if is_sharded(model) else grad)[0, 0] = torch.inf
            scaler.unscale_(optimizer)
            sw.clip_grad_norm_(model, 1.0)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 128
        results.append(model.state_dict())
    assert_same(results[1], results[0], rtol=1e-3, atol=1e-4)
