"""`recompute="offload"` trains as one process does, with the blocks' inputs in host memory."""

import copy
import weakref

import pytest
import torch
from torch import nn

import shardwise as sw
from tests.harness.models import Net, language_step, llama
from tests.harness.oracle import BF16, assert_same, built, check
from tests.harness.runs import ONE_TRANSPORT

pytestmark = pytest.mark.ranks(2, **ONE_TRANSPORT)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.2))

    def forward(self, x, mask, memory):
        return x + (self.inner(x + memory).tanh() * mask).T.contiguous().T


class Stack(nn.Module):
    """All blocks share a mask, and a tensor that has a gradient."""

    def __init__(self):
        super().__init__()
        self.first, self.blocks = nn.Linear(6, 6), nn.ModuleList(Block() for _ in range(4))

    def forward(self, x, seen=None):
        x = self.first(x).T.contiguous().T
        mask, memory = x > 0, x.cos()
        for block in self.blocks:
            if seen is not None:
                seen.append(weakref.ref(x.untyped_storage()))
            x = block(x, mask, memory)
        return x


@pytest.mark.parametrize("options", [{}, {"offload": True}], ids=str)
def test_follows_one_process(options):
    check(Stack, recompute="offload", **options)


@pytest.mark.needs("transformers")
def test_a_language_model_in_bf16():
    check(llama, language_step, steps=2, recompute="offload", precision="bf16", tolerance=BF16)


def test_two_forwards_and_two_backwards():
    def program(model, rank, step):
        first, second = (model(torch.randn(3, 6)).square().mean() for _ in range(2))
        first.backward(retain_graph=True)
        (first + second).backward()

    check(Stack, program, recompute="offload")


@pytest.mark.parametrize("recompute", [True, "offload"])
def test_inputs_leave_the_device(recompute):
    model, seen = copy.deepcopy(sw.shard(built(Stack), recompute=recompute)), []
    output = model(torch.randn(3, 6), seen)
    # `cos` has saved the first, and backward begins with the last.
    assert [each() is None for each in seen[1:3]] == [recompute == "offload"] * 2
    output.sum().backward()
    assert [each() for each in seen] == [None] * 4


def test_an_edited_input_is_refused():
    model = sw.shard(built(Stack), recompute="offload")
    inputs = []
    model.blocks[2].register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    output = model(torch.randn(3, 6))
    inputs[0].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_a_forward_without_backward():
    model, x = sw.shard(built(Net), recompute="offload"), torch.randn(3, 6)
    for _ in range(2):
        assert_same(model(x), built(Net)(x))


def test_other_words_are_refused():
    with pytest.raises(ValueError, match='"offload"'):
        sw.shard(Net(), recompute="cpu")
