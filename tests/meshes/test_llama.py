"""A Llama matches one process on every kind of mesh, with each option and with all."""

import functools

import pytest

from tests.harness.models import language_step, llama
from tests.harness.oracle import BF16, check, ranks

STRICT = {"transports": ("strict",), "exact": True}
# The vocabulary is tied and odd, and the tensor axis does not divide the hidden layer either.
small = functools.partial(
    llama, tie_word_embeddings=True, num_hidden_layers=2, intermediate_size=23, attention_bias=True
)
TRACED = {"backend": "aot_eager"}
OPTIONS = {
    "plain": {},
    "recompute": {"recompute": True},
    "offload": {"offload": True},
    "compile": {"compile": TRACED},
    "bf16": {"precision": "bf16", "tolerance": BF16},
}


def train(on, **options):
    plan = {"tensor_plan": "auto"} if on[2] > 1 else {}
    model = check(small, language_step, steps=2, on=on, clip=0.5, **plan, **options)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    held = sum(each.to_local().numel() for each in model.parameters())
    assert held < 1.3 * model.num_parameters() / (on[1] * on[2])


@pytest.mark.ranks(4, **STRICT)
@pytest.mark.parametrize("on", [(2, 2, 1), (1, 2, 2)], ids=str)
@pytest.mark.parametrize("option", OPTIONS)
def test_two_axes(on, option):
    train(on, **OPTIONS[option])


@pytest.mark.ranks(6, 8, transports=("p2p",), exact=True)
def test_three_ranks_that_shard_and_three_axes():
    train({6: (1, 3, 2), 8: (2, 2, 2)}[ranks()])


@pytest.mark.ranks(8, **STRICT)
@pytest.mark.parametrize(("on", "reshard"), [((2, 2, 2), True), ((1, 4, 2), 2)], ids=str)
def test_all_options_together(on, reshard):
    train(
        on,
        recompute=True,
        offload=True,
        compile={"backend": "eager"},
        reshard_after_forward=reshard,
    )
