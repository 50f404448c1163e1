"""What `units="auto"` finds."""

import pytest
import torch
import transformers
from torch import nn

from shardwise._api.units import read_units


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
