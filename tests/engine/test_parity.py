"""Real shapes, on one to four ranks and every transport."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import shardwise as sw
from shardwise._weights.shard_tensor import ShardTensor
from tests.harness.models import Net, language_step, llama, net_with, runtime_of
from tests.harness.oracle import BF16, assert_same, check, if_sharded, plain_step, ranks

pytestmark = pytest.mark.ranks(1, 2, 3, 4, transports=("p2p", "collective", "strict"))


@pytest.mark.parametrize("reshard", [True, False])
def test_blocks(reshard):
    check(Net, reshard_after_forward=reshard)


@pytest.mark.parametrize("tied", [True, False])
def test_llama(tied):
    model = check(lambda: llama(tie_word_embeddings=tied), language_step, steps=2)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


def test_awkward_shapes():
    shapes = [(), (1,), (1, 1), (2, 3), (5,), (7, 1, 2), (0, 3), (1, 4001, 6), (3, 2, 1000)]

    def setup(self):
        self.extra = nn.ParameterList(torch.randn(shape) for shape in shapes)
        self.phase = nn.Parameter(torch.randn(5, 2, dtype=torch.complex64))
        self.wide = nn.Parameter(torch.randn(3, dtype=torch.float64))
        self.codes = nn.Parameter(torch.arange(7, dtype=torch.uint8), requires_grad=False)

    def forward(self, x):
        scale = sum((each * x.mean()).sin().sum() / max(each.numel(), 1) for each in self.extra)
        scale = scale + (self.phase * x[0, 0]).abs().mean() + self.wide.cos().mean().float()
        return Net.forward(self, x) * scale / self.codes.sum()

    model = check(net_with(forward, setup))
    assert model.extra[0].placements == (Replicate(),)
    assert (model.extra[7].placements == (Shard(0),)) == (ranks() == 1)


def test_frozen_weights_are_never_reduced_or_upcast():
    def build():
        model = Net()
        model.blocks[1].requires_grad_(False)
        model.blocks[2].up.weight.requires_grad_(False)
        model.register_parameter("table", nn.Parameter(torch.ones(4).bfloat16(), False))
        return model

    model = check(build)
    assert model.table.dtype == torch.bfloat16
    plans = runtime_of(model).passes.collectives.schedule._expected.values()
    reduced = {(op.unit, op.mask) for plan in plans for op in plan if op.kind == 1}
    for unit in model._shardwise.units:
        masks = {mask for id, mask in reduced if id == unit.id}
        carried = {weight for mask in masks for weight in unit.selected(mask)}
        assert carried == set(unit.trainable())


def test_buffers_and_dropout_stay_each_ranks_own():
    def build():
        return nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Dropout(), nn.Linear(9, 2))

    check(build)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(precision):
    def program(model, rank, step):
        return plain_step(model, rank, step).float()

    model = check(Net, program, precision=precision, tolerance=BF16)
    assert {each.dtype for each in model.parameters()} == {torch.float32}


def test_bf16_gradients_are_summed_in_fp32():
    model = sw.shard(nn.Linear(1, 7, bias=False), precision="bf16")
    rank = torch.distributed.get_rank()
    model(torch.tensor([[1.0 if rank == 0 else 2.0**-10]])).sum().backward()
    mean = (1 + (ranks() - 1) * 2.0**-10) / ranks()
    assert_same(model.weight.grad, torch.full((7, 1), mean), rtol=1e-6, atol=0)


@pytest.mark.parametrize("with_no_sync", [True, False])
def test_accumulation(with_no_sync):
    def program(model, rank, step):
        plain_step(model, rank, step)
        if with_no_sync:
            with if_sharded(sw.no_sync, model):
                plain_step(model, rank, step)
                plain_step(model, rank, step)
        plain_step(model, rank, step)

    def setup(self):
        self.scale = nn.Parameter(torch.tensor(0.5))

    check(net_with(lambda self, x: Net.forward(self, x) * self.scale, setup), program)


def test_parameters_are_shards_between_calls():
    model = sw.shard(Net(), reshard_after_forward=False)
    output = model(torch.randn(2, 6))
    assert {type(each) for each in model.parameters()} == {ShardTensor}
    output.sum().backward()
    assert {type(each.grad) for each in model.parameters()} == {ShardTensor}
    assert type(model) is Net
    assert list(model.state_dict()) == list(Net().state_dict())
