"""torchao's frozen NF4 and int8 weights, and its float8 training."""

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise import _quantized, hf
from shardwise._engine import all_gather
from tests.harness.jobs import FSDP, launched
from tests.harness.oracle import BF16, assert_same, built, full, mesh, ranks
from tests.harness.runs import ONE_TRANSPORT
from tests.quantized.common import assert_trains_alike

pytestmark = [pytest.mark.needs("torchao"), pytest.mark.cpu("torchao's kernels are its own")]


def layers():
    return nn.Sequential(*(nn.Linear(32, 32, bias=index == 0) for index in range(4)))


def step(model):
    loss = model(torch.randn(16, 32)).float().square().mean()
    loss.backward()
    return loss


def quantized(kind):
    from torchao import quantization

    model = layers()
    model[1:3].requires_grad_(False)
    if kind == "int8":
        quantization.quantize_(model[1:3], quantization.Int8WeightOnlyConfig())
    for each in model[1:3] if kind == "nf4" else ():
        each.weight = nn.Parameter(quantization.to_nf4(each.weight, 16, 4), requires_grad=False)
    return model


@pytest.mark.ranks(3, **ONE_TRANSPORT)
@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_frozen_weights(kind, tmp_path):
    model, expected = assert_trains_alike(
        lambda: sw.shard(quantized(kind), units=[nn.Linear]), lambda: quantized(kind), step
    )
    assert model[1].weight.to_local().nbytes < 32 * 32 * 1.4 / ranks()
    assert "Linear" in repr(model)
    weight = expected[1].weight
    values = weight.get_original_weight() if kind == "nf4" else weight.dequantize()
    assert torch.equal(_quantized.dequantized(model[1], "weight"), values)
    sw.save(tmp_path, model)
    other = sw.shard(quantized(kind), mesh=mesh(ranks(), 1), offload=True, precision="bf16")
    sw.load(tmp_path, other)
    x = torch.randn(2, 32)
    assert_same(other(x).float(), expected(x), **BF16)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_quantized_weight_must_be_frozen():
    model = quantized("nf4")
    model[1].weight.requires_grad_(True)
    with pytest.raises(ValueError, match="NF4Tensor, which cannot train"):
        sw.shard(model)


def float8_config(*, gathers):
    from torchao.float8 import Float8LinearConfig

    return Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=gathers)


def in_float8(*, gathers):
    from torchao.float8 import convert_to_float8_training

    return convert_to_float8_training(
        layers(), config=float8_config(gathers=gathers), module_filter_fn=lambda _, k: k in "12"
    )


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_float8_gathers():
    sent, layout = set(), all_gather.all_gather_layout

    def noting(regions, *args):
        sent.update(each.dtype for each in regions)
        return layout(regions, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(all_gather, "all_gather_layout", noting)
        assert_trains_alike(
            lambda: sw.shard(in_float8(gathers=True)), lambda: in_float8(gathers=False), step
        )
    assert torch.float8_e4m3fn in sent


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_accelerates_fp8(tmp_path):
    from accelerate.utils import AORecipeKwargs

    launched(**FSDP)
    recipe = AORecipeKwargs(config=float8_config(gathers=True))
    accelerator = hf.Accelerator(mixed_precision="fp8", kwargs_handlers=[recipe])
    model = built(layers)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    assert hasattr(model[1].weight.to_local(), "fsdp_pre_all_gather")
    expected = sw.shard(built(lambda: in_float8(gathers=False)), precision="bf16")

    def train(each, own):
        torch.manual_seed(0)
        loss = step(each)
        own.step()
        own.zero_grad()
        return loss

    other = torch.optim.AdamW(expected.parameters())
    losses = [(train(model, optimizer), train(expected, other)) for _ in range(3)]
    assert_same(*zip(*losses, strict=True), rtol=0.01, atol=0)
    assert losses[-1][0] < losses[0][0]
    accelerator.save_state(tmp_path)
    after = [train(model, optimizer) for _ in range(2)]
    accelerator.load_state(tmp_path)
    assert [train(model, optimizer) for _ in range(2)] == after
    accelerator.save_model(model, tmp_path / "weights")
    loaded = layers()
    sw.load(tmp_path / "weights", loaded)
    assert_same(loaded[1].weight, full(expected[1].weight), rtol=0, atol=0.01)
