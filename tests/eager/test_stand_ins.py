"""Inside `gathered` and after `unshard`, a full parameter is the parameter for all purposes."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import shardwise as sw
from shardwise.fsdp import fully_shard
from tests.harness.models import Net
from tests.harness.oracle import assert_same, built, is_sharded, plain_step

pytestmark = pytest.mark.ranks(2, transports=("p2p",))


@contextlib.contextmanager
def unsharded(model):
    model.unshard()
    yield
    model.reshard()


WAYS = {"gathered": lambda model: sw.gathered(model, writeback=True), "unshard": unsharded}


def _tie(model):
    model.blocks[1].up.weight = model.blocks[0].up.weight


def _clip(model):
    clip = sw.clip_grad_norm_ if hasattr(model, "_shardwise") else nn.utils.clip_grad_norm_
    clip(model.parameters(), 0.01)


def _optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.3)


INSIDE = {
    "zero_grad": lambda model: model.zero_grad(),
    "our clip": _clip,
    "torch's clip": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    "an optimizer": _optimizer,
    "a hook": lambda model: model.head.weight.register_hook(lambda grad: grad * 3),
    "freezing": lambda model: model.head.requires_grad_(False),
    "a reference": lambda model: model.head.weight,
    "tying": _tie,
    "pruning": lambda model: prune.l1_unstructured(model.head, "weight", 0.3),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("action", INSIDE)
def test_what_is_done_inside_holds_afterwards(way, action):
    results = []
    for model in (fully_shard(built(Net)), built(Net)):
        torch.manual_seed(1)
        plain_step(model, 0, 0)
        with WAYS[way](model) if is_sharded(model) else contextlib.nullcontext():
            result = INSIDE[action](model)
        if action == "a reference":
            result.data.mul_(2)
        plain_step(model, 0, 0)
        (result if action == "an optimizer" else _optimizer(model)).step()
        results.append(model(torch.ones(6)))
    assert_same(*results)


def test_a_conversion_inside_gathered_is_written_back():
    model = sw.shard(built(Net))
    plain_step(model, 0, 0)
    with sw.gathered(model, writeback=True):
        model.double()
    assert_same(model.state_dict(), built(Net).double().state_dict())
    assert model.head.weight.grad.dtype == torch.float64


def test_an_edit_to_the_shard_inside_gathered_is_refused():
    model = sw.shard(Net())
    shard = model.head.weight
    with pytest.raises(RuntimeError, match=r"shard of head\.weight"), sw.gathered(model, True):
        shard.data.zero_()


def test_a_gradient_from_before_and_one_from_inside_add_up():
    model, plain, x = sw.shard(built(Net)), built(Net), torch.ones(6)
    for each in (plain, plain, model):
        each(x).sum().backward()
    with sw.gathered(model):
        model(x).sum().backward()
        with pytest.raises(RuntimeError, match="added up on leaving"):
            model.head.weight.grad.norm()
    assert_same(model.head.weight.grad, plain.head.weight.grad)
