"""Shards in ordinary code outside the model."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardwise as sw
from tests.harness.models import Net, net_with
from tests.harness.oracle import BF16, assert_same, built, check, if_sharded, plain_step

pytestmark = pytest.mark.ranks(3, transports=("p2p",))


def _in_place(loss, weights):
    total = weights[0].sum()
    total += weights[1].square().sum()
    return loss + total + weights[2].exp().clone().mul_(3).add_(weights[3]).sum()


PENALTIES = {
    "in place": _in_place,
    "methods": lambda loss, weights: loss + 0.1 * sum(each.pow(2).sum() for each in weights),
    "functions": lambda loss, weights: loss.add_(sum(torch.norm(each, 1) for each in weights) / 50),
    "own factor": lambda loss, weights: loss + sum(w.square().sum() for w in weights) * loss.item(),
    "own inner factor": lambda loss, weights: loss + (weights[0] * loss.item()).sum(),
    "own rows": lambda loss, weights: (
        loss * weights[0][torch.randint(6, (2,))].sum() + weights[1][2]
    ),
    "own shape": lambda loss, w: (loss * w[1].expand(int(torch.randint(1, 9, ())), -1)).mean(),
    "flattened": lambda loss, weights: loss + nn.utils.parameters_to_vector(weights).norm(),
    "product": lambda loss, weights: loss * weights[0].abs().mean(),
}


@pytest.mark.parametrize("penalty", PENALTIES)
def test_a_weight_penalty_outside_the_model(penalty):
    def program(model, rank, step):
        loss = PENALTIES[penalty](model(torch.randn(3, 6)).mean(), list(model.parameters()))
        loss.backward()
        return loss.item()

    check(Net, program)


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_head_applied_by_hand_outside_the_model(precision):
    def program(model, rank, step):
        hidden = model.blocks[0](torch.randn(3, 6))
        logits = functional.linear(hidden, model.head.weight, model.head.bias)
        logits = (logits + hidden @ model.head.weight.T).float()
        logits.square().mean().backward()
        return logits

    check(Net, program, precision=precision, tolerance=precision and BF16)


def test_a_plain_copy_that_follows_the_sharded_model():
    def program(model, rank, step):
        follower = torch.zeros(5, 6).lerp_(model.head.weight.detach(), 0.5)
        plain_step(model, rank, step)
        return follower

    check(Net, program)


READINGS = {
    "sum": lambda w: w.sum(0)[0].item(),
    "norm": lambda w: [w.norm(dim=0)[1].item(), w.norm(dim=1)[4].item(), w.norm("nuc").item()],
    "foreach": lambda w: [each.item() for each in torch._foreach_norm([w, w * 2])],
    "aminmax": lambda w: [each.item() for each in torch.aminmax(w)],
    "moments": lambda w: [float(w.mean()), float(w.std()), float(w.median())],
    "rows": lambda w: [row.tolist() for row in w],
    "numpy": lambda w: w.cpu().numpy().tolist(),
    "flat": lambda w: w.view(-1)[7:20].tolist(),
    "product": lambda w: (w @ w.T).trace().item(),
    "comparison": lambda w: [torch.equal(w, w * 1), torch.allclose(w, w * 2), bool((w > 9).any())],
    "kind": lambda w: torch.ones(2).double().type_as(w),
}


@pytest.mark.parametrize("reading", READINGS)
def test_reading_a_shard(reading):
    sharded, plain = (each.head.weight.detach() for each in (sw.shard(built(Net)), built(Net)))
    assert_same(READINGS[reading](sharded), READINGS[reading](plain))


def test_initialising_after_sharding_draws_what_one_process_draws():
    models = sw.shard(Net()), Net()
    for model in models:
        torch.manual_seed(2)
        model.blocks[1].up.reset_parameters()
    assert_same(*(model.blocks[1].up.state_dict() for model in models))


def test_a_scalar_parameter_used_outside_the_model():
    def setup(self):
        self.temperature = nn.Parameter(torch.tensor(0.3))

    def program(model, rank, step):
        (model(torch.randn(3, 6)) * model.temperature.exp()).square().mean().backward()

    check(net_with(Net.forward, setup), program)


def test_assigning_data_of_gradients_and_of_copies():
    shadows = {}

    def program(model, rank, step):
        weight = model.head.weight
        shadow = shadows.setdefault(model, weight.detach().clone())
        shadow.data = 0.5 * shadow.data + 0.1 * weight.data
        plain_step(model, rank, step)
        weight.grad.data = weight.grad.data * 0.5
        return shadow

    check(Net, program)


def test_a_hook_with_a_mask_on_a_rank_that_only_serves():
    def program(model, rank, step):
        handle = model.head.weight.register_hook(
            lambda grad: grad * (torch.arange(6) > 2).to(grad.device)
        )
        with if_sharded(sw.join, model):
            if rank == 0:
                plain_step(model, rank, step)
        handle.remove()

    check(Net, program)
