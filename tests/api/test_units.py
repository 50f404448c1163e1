"""What `units="auto"` finds."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import wrap

from shardwise._spec.units import read_units
from tests.harness.models import Block, Net


def heads(build):
    with torch.device("meta"):
        model = build()
    chosen = read_units("auto", model)(model)
    return [name for name, module in model.named_modules() if module in chosen]


def test_blocks_and_large_leftovers():
    config = transformers.LlamaConfig(num_hidden_layers=6)
    layers = [f"model.layers.{index}" for index in range(6)]
    found = heads(lambda: transformers.LlamaForCausalLM(config))
    assert found == ["model.embed_tokens", *layers, "lm_head"]


@pytest.mark.parametrize(
    ("name", "block", "count"),
    [
        ("t5", "T5Block", 12),
        ("mixtral", "MixtralDecoderLayer", 32),
        ("swin", "SwinLayer", 8),
    ],
)
def test_stacks_and_stages_are_searched_and_experts_stay_in_their_block(name, block, count):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name))
    chosen = read_units("auto", model)(model)
    assert sum(type(each).__name__ == block for each in chosen) == count
    blocks = [each for each in chosen if type(each).__name__ == block]
    assert not any(part in chosen for each in blocks for part in list(each.modules())[1:])


def test_a_plain_stack_of_layers():
    def build():
        return nn.Sequential(*(f() for _ in range(3) for f in (lambda: nn.Linear(256, 256), norm)))

    def norm():
        return nn.LayerNorm(256)

    assert heads(build) == ["0", "2", "4"]


def test_the_wrap_policies_of_fsdp1():
    model = Net()
    blocks, ups = set(model.blocks), {each.up for each in model.blocks}
    size = sum(each.numel() for each in model.blocks[0].parameters())
    cases = [
        (partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls={Block}), blocks),
        (partial(wrap.lambda_auto_wrap_policy, lambda_fn=ups.__contains__), ups),
        (partial(wrap.size_based_auto_wrap_policy, min_num_params=size), blocks),
        (wrap.ModuleWrapPolicy([Block]), blocks),
    ]
    for policy, expected in cases:
        assert read_units(policy, model)(model) - {model} == expected
    with pytest.raises(ValueError, match=r"lambda_fn.*functools\.partial"):
        read_units(wrap.lambda_auto_wrap_policy, model)
