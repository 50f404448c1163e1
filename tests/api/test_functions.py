"""`clip_grad_norm_`, `no_sync`, `gathered`, `join` and `full_state_dict`."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import shardwise as sw
from tests.harness.models import Net, llama, net_with, runtime_of
from tests.harness.oracle import (
    assert_same,
    assert_same_model,
    built,
    check,
    if_sharded,
    plain_step,
    rank,
    ranks,
)

pytestmark = pytest.mark.ranks(1, 3)


def with_scalar():
    def setup(self):
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.short = nn.Parameter(torch.ones(1))

    return net_with(lambda self, x: Net.forward(self, x, [0, 2]) * self.scale * self.short, setup)()


def backward_on_both(reference, model):
    torch.manual_seed(1)
    batches = torch.randn(ranks(), 3, 6)
    model(batches[rank()]).square().mean().backward()
    (sum(reference(x).square().mean() for x in batches) / ranks()).backward()


@pytest.mark.parametrize("order", [2, 1, 3.5, math.inf])
@pytest.mark.parametrize("limit", [0.01, 100])
def test_clip(order, limit):
    reference, model = built(with_scalar), sw.shard(built(with_scalar))
    backward_on_both(reference, model)
    norm = sw.clip_grad_norm_(model, limit, order)
    assert type(norm) is torch.Tensor
    assert_same(norm, nn.utils.clip_grad_norm_(reference.parameters(), limit, order))
    assert_same_model(model, reference, "")


def test_clip_on_a_mix_of_meshes_and_plain_parameters():
    def build():
        return nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), Net())

    reference, model = built(build), built(build)
    sw.shard(model[0], ignore=model[0])
    sw.shard(model[1], mesh=dist.new_subgroups(1)[0])
    sw.shard(model[2])
    for each in (reference, model):
        each(torch.ones(2, 6)).sum().backward()
    norm = sw.clip_grad_norm_(model.parameters(), 0.1)
    assert_same(norm, nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
    assert_same_model(model, reference, "")


def test_clip_of_gradients_that_were_assigned_whole():
    reference, model = built(Net), sw.shard(built(Net))
    backward_on_both(reference, model)
    for each in (reference, model):
        each.head.weight.grad = each.head.weight.grad.flatten().flip(0).view(5, 6)
        each.stem.weight.grad = torch.ones(6, 6)
    norm = sw.clip_grad_norm_(model, 0.1)
    assert_same(norm, nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
    assert_same_model(model, reference, "")


def test_clip_without_gradients_and_with_a_nan_on_one_rank():
    model = sw.shard(Net())
    assert sw.clip_grad_norm_(model, 1.0) == 0
    plain_step(model, 0, 0)
    if rank() == min(ranks() - 1, 2):  # The last that has rows.
        model.stem.weight.grad.to_local()[0, 0] = math.nan
    assert sw.clip_grad_norm_(model, 1.0, math.inf).isnan()


def test_no_sync_sends_no_gradients_and_clip_reduces_them():
    reference, model = built(Net), sw.shard(built(Net))
    gradients, started = runtime_of(model).passes.gradients, []
    gradients.start = lambda *args: started.append(args)
    try:
        with sw.no_sync(model):
            backward_on_both(reference, model)
    finally:
        del gradients.start
    assert not started
    norm = sw.clip_grad_norm_(model, 0.1)
    assert_same(norm, nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
    assert_same_model(model, reference, "")


def test_a_step_or_zero_grad_straight_after_no_sync():
    def program(model, rank, step):
        with if_sharded(sw.no_sync, model):
            plain_step(model, rank, step)
            model.zero_grad(set_to_none=step != 1)
            plain_step(model, rank, step)

    check(with_scalar, program)


def test_gathered_gives_plain_weights_and_drops_edits():
    reference, model = built(Net), sw.shard(built(Net), precision="bf16")
    with sw.gathered(model, writeback=False):
        assert all(
            isinstance(each, nn.Parameter) and each.data_ptr() for each in model.parameters()
        )
        assert_same_model(model, reference, "", rtol=0, atol=0)
        if rank() == 0:
            assert_same(model(torch.ones(2, 6)), reference(torch.ones(2, 6)))
        nn.init.zeros_(model.head.weight)
    assert all(isinstance(each, DTensor) for each in model.parameters())
    assert_same_model(model, reference, "")


@pytest.mark.parametrize("editors", ["first", "last", "all"])
def test_gathered_with_writeback(editors):
    reference, model = built(Net), sw.shard(built(Net))
    model(torch.ones(2, 6))
    with sw.gathered(model.blocks[1].up, writeback=True), torch.no_grad():
        assert isinstance(model.blocks[1].down.weight, DTensor)
        if editors == "all" or rank() == (0 if editors == "first" else ranks() - 1):
            model.blocks[1].up.weight[3:].add_(1)
    reference.blocks[1].up.weight.data[3:].add_(1)
    assert_same_model(model, reference, "")
    assert_same(model(torch.ones(2, 6)), reference(torch.ones(2, 6)))


@pytest.mark.parametrize("part", ["all", "one block"])
def test_gradients_made_inside_gathered_are_kept(part):
    def program(model, rank, step):
        with if_sharded(sw.gathered, model if part == "all" else model.blocks[1]):
            return plain_step(model, rank, step)

    check(Net, program)


def test_an_error_inside_gathered_reaches_all_ranks_and_restores_the_shards():
    model = sw.shard(built(Net))
    with pytest.raises(KeyError, match="oops"), sw.gathered(model, writeback=True):
        nn.init.zeros_(model.head.weight)
        if rank() == 0:
            raise KeyError("oops")
    assert_same_model(model, built(Net), "")


@pytest.mark.parametrize("context", [sw.join, sw.gathered])
def test_a_step_inside_is_an_error(context):
    model = sw.shard(Net())
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(RuntimeError, match=r"step\(\) cannot be called inside"), context(model):
        optimizer.step()
    check(Net, steps=1)


def test_clipping_inside_join_on_one_rank_stops_all():
    model = sw.shard(Net())
    with pytest.raises(RuntimeError, match="after leaving join"), sw.join(model):
        plain_step(model, 0, 0)
        if rank() == 0:
            sw.clip_grad_norm_(model, 1.0)
    check(Net, steps=1)


def test_full_state_dict():
    def build():
        return llama(tie_word_embeddings=True)

    state = sw.full_state_dict(sw.shard(built(build), precision="bf16"))
    if rank() == 0:
        assert_same(state, built(build).state_dict(), rtol=0, atol=0)
        assert {(type(t), t.device.type) for t in state.values()} == {(torch.Tensor, "cpu")}
        assert state["lm_head.weight"] is state["model.embed_tokens.weight"]
    else:
        assert state == {}


def test_save_pretrained_on_one_rank_keeps_full_precision(tmp_path):
    model = sw.shard(built(llama), precision="bf16")
    state = sw.full_state_dict(model)
    if rank() == 0:
        model.save_pretrained(tmp_path, state_dict=state)
        saved = type(model).from_pretrained(tmp_path).state_dict()
        assert_same(saved, built(llama).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("function", [sw.no_sync, sw.join, sw.gathered, sw.full_state_dict])
def test_a_model_that_is_not_sharded(function):
    with pytest.raises(ValueError, match=r"Call shardwise\.shard"), function(Net()):
        pass
