"""Weights that travel in 8 bits. The oracle computes with the same rounding, in one process."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import shardwise as sw
from shardwise._spec.codecs import Encoding, Int8Codec
from shardwise._spec.layout import split
from tests.harness.oracle import assert_same, built, check, is_sharded

EIGHT_BITS = sw.Precision(gather_dtype=torch.int8)


def rounded(weight, block):
    blocks = weight.reshape(-1, block)
    scales = blocks.abs().amax(1, keepdim=True) / 127
    return ((blocks / scales).round() * scales).view_as(weight)


def layers():
    """Rows too short to round, of two blocks, of one odd block, and of three."""
    sizes = (6, 256, 37, 96, 23)
    return nn.Sequential(*map(nn.Linear, sizes, sizes[1:]))


def program(model, rank, step):
    x = torch.randn(3, 6)
    if is_sharded(model):
        output = model(x)
    else:
        exact = {f"{i}.weight": (model[i].weight, n) for i, n in ((1, 128), (2, 37), (3, 32))}
        seen = {name: w + (rounded(w, n) - w).detach() for name, (w, n) in exact.items()}
        output = torch.func.functional_call(model, seen, x)
    output.square().mean().backward()
    return output


@pytest.mark.ranks(1, 3, 4)
@pytest.mark.parametrize("offload", [False, True])
def test_the_model_computes_with_rounded_weights_and_keeps_exact_ones(offload):
    near = 2 if torch.distributed.get_world_size() == 4 else True
    options = {"precision": EIGHT_BITS, "reshard_after_forward": near, "offload": offload}
    frozen = lambda parameters: torch.optim.SGD(parameters, lr=0)  # noqa: E731
    model = check(layers, program, optimizer=frozen, **options)
    with sw.gathered(model):
        assert_same(model[1].weight.cpu(), built(layers)[1].weight.cpu(), rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_an_edit_in_the_forward_is_refused():
    model = sw.shard(built(lambda: nn.Embedding(8, 64, max_norm=1.0)), precision=EIGHT_BITS)
    with pytest.raises(RuntimeError, match="modified in place during forward, which gather_dtype"):
        model(torch.arange(3))
    assert_same(model.weight, built(lambda: nn.Embedding(8, 64)).weight, rtol=0, atol=0)


def test_other_dtypes_are_refused():
    with pytest.raises(ValueError, match=r"Use torch\.int8"):
        sw.Precision(gather_dtype=torch.float8_e4m3fn)


@given(st.integers(32, 300), st.sampled_from([0.0, 1e-30, 1.0, 1e30]))
def test_the_error_is_at_most_half_a_step(row, size):
    rows = split((3, row), 1)
    codec = Int8Codec(block=Int8Codec.block_for(rows, torch.float32))
    weight = torch.randn(3, row, generator=torch.manual_seed(row)) * size
    sent = codec.encode([weight], Encoding(codec.regions(rows, weight.dtype)), weight.device)
    out = torch.empty_like(weight)
    codec.expand([each.view(1, -1) for each in (out, *sent)])
    weight, out = weight.view(-1, codec.block), out.view(-1, codec.block)
    assert ((out - weight).abs() <= weight.abs().amax(1, keepdim=True) / 253).all()
