"""Inside `gathered` and after `unshard`, a full parameter is the parameter for all purposes."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import shardwise as sw
from shardwise import fsdp
from shardwise.fsdp import fully_shard
from tests.harness.models import Net
from tests.harness.oracle import assert_same, built, check, is_sharded, plain_step, rank, ranks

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


@pytest.mark.parametrize("outer", [True, False, None])
@pytest.mark.parametrize("inner", [True, False])
def test_nested_blocks_each_keep_or_discard_one_ranks_edit(outer, inner):
    model = sw.shard(built(Net))
    with sw.gathered(model, writeback=outer), sw.gathered(model.head, writeback=inner):
        if rank() == ranks() - 1:
            model.head.weight.data.add_(1)
    assert_same(model.head.weight, built(Net).head.weight + inner)


def test_an_inner_block_leaves_its_callers_edit():
    model = sw.shard(built(Net))
    with sw.gathered(model, writeback=True):
        rank() or model.head.weight.data.add_(1)
        for writeback in (False, None, True):
            with sw.gathered(model.head, writeback=writeback):
                pass
    assert_same(model.head.weight, built(Net).head.weight + 1)


def test_no_copy_misses_an_edit_to_a_held_weight():
    model = fsdp.fully_shard(built(Net))
    model.unshard()
    model.head.weight.data.fill_(5)
    with pytest.raises(RuntimeError, match=r"head\.weight has an edit"):
        copy.deepcopy(model)
    state = sw.full_state_dict(model)
    assert rank() or state["head.weight"].eq(5).all()
    with sw.gathered(model, writeback=False), pytest.raises(RuntimeError, match="has an edit"):
        model.head.weight.data.zero_()
        copy.deepcopy(model)


def test_an_edit_while_an_unshard_is_in_flight():
    plain, model = built(Net), fsdp.fully_shard(built(Net))
    handle = model.unshard(async_op=True)
    for each in (plain, model):
        each.head.weight.data.mul_(2)
    handle.wait()
    assert_same(model(torch.ones(6)), plain(torch.ones(6)))


def test_a_gradient_that_is_assigned_after_unshard():
    model = fsdp.fully_shard(built(Net))
    model.unshard()
    model.head.weight.grad = torch.ones(5, 6)
    model.reshard()
    assert_same(model.head.weight.grad, torch.ones(5, 6))


@pytest.mark.parametrize("is_pending", [False, True])
def test_a_model_that_is_dropped_while_unsharded(is_pending):
    model = fsdp.fully_shard(built(Net))
    model.unshard(async_op=is_pending)
    kept = weakref.ref(model.head.weight)
    del model
    gc.collect()
    assert kept() is None
    check(Net, steps=1)
