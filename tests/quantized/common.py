"""What the tests of quantized weights share."""

import os
from unittest import mock

import torch

from shardwise import _quantized
from tests.harness.oracle import assert_same, average_gradients, built, rank, ranks, sgd


def bitsandbytes():
    """Importing it would otherwise look for kernels on the hub."""
    offline = mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with offline, mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        import bitsandbytes
        import bitsandbytes.nn.parametrize

    return bitsandbytes


def four_bits(**changes):
    from transformers import BitsAndBytesConfig

    bitsandbytes()
    usual = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": torch.float32}
    return BitsAndBytesConfig(
        load_in_4bit=True, **{f"bnb_4bit_{k}": v for k, v in (usual | changes).items()}
    )


def assert_same_bits(model, expected):
    """`expected` is in the library's own form. Returns how many weights are quantized."""
    count, dequantize = 0, bitsandbytes().functional.dequantize_4bit
    for path, module in model.named_modules():
        for name in _quantized.schemes_of(module):
            other = expected.get_submodule(path)
            theirs = other() if name == "original" else dequantize(other.weight, other.quant_state)
            assert torch.equal(_quantized.dequantized(module, name), theirs), path
            count += 1
    return count


def trainable(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def language_step(model):
    tokens = torch.randint(3, 50, (2, 7))
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss


def assert_trains_alike(build, build_plain, step=language_step, **tolerance):
    """As the oracle's `check`, which would also compare the frozen weights' bytes."""
    model, replicas = built(build), [built(build_plain) for _ in range(ranks())]
    optimizers = [sgd(trainable(each).values()) for each in (model, *replicas)]
    for number in range(2):
        losses = []
        for index, each in (*enumerate(replicas), (rank(), model)):
            torch.manual_seed(100 * number + index)
            losses.append(step(each.train()))
        average_gradients(replicas)
        assert_same(losses[-1], losses[rank()], "the loss", **tolerance)
        grads = [{k: v.grad for k, v in trainable(e).items()} for e in (model, replicas[0])]
        assert any(each is not None and each.any() for each in grads[1].values())
        assert_same(*grads, "the gradients", **tolerance)
        for each in optimizers:
            each.step()
            each.zero_grad()
    return model, replicas[0]
