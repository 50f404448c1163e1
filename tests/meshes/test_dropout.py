"""Masks differ along the tensor axis where activations are split, and only there."""

import contextlib
import random

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from tests.harness.models import llama
from tests.harness.oracle import assert_same, built, mesh, rank

pytestmark = pytest.mark.ranks(2, transports=("strict",), exact=True)
COMPILE = {"backend": "aot_eager", "fullgraph": True}
FEATURES = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}


def sequence_plan(local=True):
    along = {"output_layouts": Shard(1), "use_local_output": local}
    return {
        "stem": RowwiseParallel(input_layouts=Replicate(), **along),
        "blocks.*.norm": SequenceParallel(use_local_output=local),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.down": RowwiseParallel(**along),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }


class DropPath(nn.Module):
    def forward(self, x):
        return torch.rand(len(x), 1, 1, device=x.device)


class Block(nn.Module):
    def __init__(self, inner, outer, by_sample):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)
        self.inner, self.outer = inner, nn.Dropout(outer)
        self.path = DropPath() if by_sample else None

    def forward(self, x):
        hidden = functional.dropout(self.up(self.norm(x)), self.inner)
        output = self.outer(self.down(hidden))
        scale = None if self.path is None else self.path(x)
        x = x + (output if scale is None else output * scale)
        return x, {"inner": hidden == 0, "outer": output == 0, "path": scale}


class Model(nn.Module):
    def __init__(self, inner=0.0, outer=0.0, by_sample=False, checkpoints=False):
        super().__init__()
        self.stem, self.head = nn.Linear(6, 16), nn.Linear(16, 16)
        self.blocks = nn.ModuleList(Block(inner, outer, by_sample) for _ in range(2))
        self.checkpoints = checkpoints

    def forward(self, x):
        x, masks = self.stem(x), []
        for block in self.blocks:
            x, own = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
            masks.append(own)
        x = functional.dropout(self.head(x))
        return x, masks


def is_equal_on_ranks(tensor):
    parts = [None] * 2
    dist.all_gather_object(
        parts, (tensor.to_local() if isinstance(tensor, DTensor) else tensor).cpu()
    )
    return torch.equal(*parts)


def step(model, length=8):
    torch.manual_seed(1)
    x = torch.randn(2, length, 6)
    torch.manual_seed(5 + rank())
    output, masks = model(x)
    output.square().mean().backward()
    assert is_equal_on_ranks(output) and is_equal_on_ranks(torch.rand(4))
    assert torch.initial_seed() == 5
    return masks, {name: each.grad for name, each in model.named_parameters()}


def split(plan, rates, **options):
    return sw.shard(built(lambda: Model(**rates)), mesh=mesh(tensor=2), tensor_plan=plan, **options)


@pytest.mark.parametrize("way", ["plain", "DTensor", "split by the user"])
def test_sequence_parallelism(way):
    rates = {"inner": 0.5, "outer": 0.5, "by_sample": way == "plain"}
    if way == "split by the user":
        model = parallelize_module(built(lambda: Model(**rates)), tensor_axis(), sequence_plan())
        sw.shard(model, mesh=mesh(tensor=2))
    else:
        model = split(sequence_plan(way == "plain"), rates)
    masks, _ = step(model)
    for own in masks:
        assert not is_equal_on_ranks(own["inner"]) and not is_equal_on_ranks(own["outer"])
        assert own["path"] is None or is_equal_on_ranks(own["path"])
    assert (masks[0]["outer"] != masks[1]["outer"]).any()


def tensor_axis():
    return mesh(tensor=2)["tensor"]


def test_a_recomputation_has_the_forwards_masks():
    rates = {"inner": 0.5, "outer": 0.5, "by_sample": True}
    _, expected = step(split(sequence_plan(), rates), 7)
    assert_same(step(split(sequence_plan(), rates, recompute=True), 7)[1], expected)
    assert_same(step(split(sequence_plan(), {**rates, "checkpoints": True}), 7)[1], expected)


@pytest.mark.parametrize(
    ("kind", "inner", "outer"),
    [("features", 0.5, 0.0), ("features", 0.0, 0.5), ("features", 0.5, 0.5), ("both", 0.5, 0.5)],
)
def test_compiled_blocks(kind, inner, outer):
    torch.compiler.reset()
    plan = FEATURES if kind == "features" else sequence_plan()
    rates, is_mixed = {"inner": inner, "outer": outer}, kind == "features" and inner and outer
    with pytest.warns(match="is not compiled") if is_mixed else contextlib.nullcontext():
        masks, grads = step(split(plan, rates, compile=COMPILE))
        assert_same(step(split(plan, rates, compile=COMPILE, recompute=True))[1], grads)
    for own in masks:
        assert is_equal_on_ranks(own["inner"]) == (not inner)
        assert is_equal_on_ranks(own["outer"]) == (kind == "features")


def test_dropout_that_is_turned_on_later_in_a_block_that_the_user_compiled():
    torch.compiler.reset()
    model = built(Model)
    for block in model.blocks:
        block.compile(backend="eager")
    step(sw.shard(model, mesh=mesh(tensor=2), tensor_plan=FEATURES))
    for block in model.blocks:
        block.inner = 0.5
    assert not any(is_equal_on_ranks(own["inner"]) for own in step(model)[0])


def test_the_users_compile_of_the_whole_model():
    torch.compiler.reset()
    masks, _ = step(torch.compile(split(FEATURES, {"inner": 0.5}), backend="eager"))
    assert not any(is_equal_on_ranks(own["inner"]) for own in masks)


def test_layerdrop_is_right_or_refused():
    model = built(Model)
    model.layerdrop = 0.1
    sw.shard(model, mesh=mesh(tensor=2), tensor_plan=sequence_plan())
    is_shared = model.head.weight.device.type == "cpu"  # The host's generator is the device's.
    with pytest.raises(ValueError, match="layerdrop") if is_shared else contextlib.nullcontext():
        step(model)


def test_uneven_plain_parts_of_a_model_that_the_user_split_are_refused():
    model = parallelize_module(built(Model), tensor_axis(), sequence_plan())
    with pytest.raises(ValueError, match="splits a length of 7 among 2 ranks"):
        step(sw.shard(model, mesh=mesh(tensor=2)), 7)


def test_a_tie_that_parallelize_module_broke_is_refused():
    model = llama(num_hidden_layers=1, tie_word_embeddings=True)
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, tensor_axis(), plan)
    with pytest.raises(ValueError, match="no longer tied"):
        sw.shard(model, mesh=mesh(tensor=2))
    model.lm_head.weight = model.model.embed_tokens.weight
    sw.shard(model, mesh=mesh(tensor=2))


@pytest.mark.parametrize("options", [{}, {"compile": COMPILE}], ids=["eager", "compiled"])
def test_a_draw_for_each_sample_on_a_split_sequence_is_refused(options):
    model = built(Model)
    for block in model.blocks:
        block.path = lambda x: torch.rand(len(x), 1, 1, device=x.device)
    sw.shard(model, mesh=mesh(tensor=2), tensor_plan=sequence_plan(), **options)
    with pytest.raises(RuntimeError, match=r"shape \[2, 1, 1\] where its activations are split"):
        step(model)


def test_pythons_and_numpys_generators_are_the_first_ranks():
    model = built(Model)
    model.register_forward_hook(lambda *_: torch.tensor([random.random(), numpy.random.rand()]))
    sw.shard(model, mesh=mesh(tensor=2), tensor_plan=FEATURES)
    random.seed(rank())
    numpy.random.seed(rank())
    assert is_equal_on_ranks(model(torch.ones(2, 8, 6)))
