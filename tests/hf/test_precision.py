"""What `prepare` keeps in fp32, and what it promotes."""

import pytest
import torch
from torch import nn

from shardwise.hf import Accelerator
from tests.harness.jobs import FSDP, launched
from tests.harness.models import language_step, llama

pytestmark = pytest.mark.ranks(2, transports=("p2p",))


def test_strict_modules_are_computed_in_fp32():
    launched(**FSDP, ACCELERATE_MIXED_PRECISION="bf16")
    model, seen = llama(), {}
    model._keep_in_fp32_modules_strict = {"input_layernorm"}
    block = model.model.layers[0]
    for norm in (block.input_layernorm, block.post_attention_layernorm):
        norm.register_forward_hook(lambda m, *_: seen.update({m: m.weight.dtype}))
    language_step(Accelerator().prepare(nn.Sequential(model))[0], 0, 0)
    assert list(seen.values()) == [torch.float32, torch.bfloat16]


def test_what_is_frozen_after_prepare_is_not_doubled():
    launched(**FSDP, ACCELERATE_MIXED_PRECISION="bf16")
    model = Accelerator().prepare(llama().bfloat16())
    model.model.requires_grad_(False)
    language_step(model, 0, 0)
    dtypes = {(each.requires_grad, each.dtype) for each in model.parameters()}
    assert dtypes == {(True, torch.float32), (False, torch.bfloat16)}
