"""The fused loss and offloaded inputs, under a context axis."""

import weakref

import pytest
import torch

import shardwise as sw
from tests.harness.models import llama
from tests.harness.oracle import built, check
from tests.harness.runs import ONE_TRANSPORT
from tests.sequences.test_context import language_step


def build():
    return llama(num_hidden_layers=3)


@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_they_train_as_one_process_does():
    check(build, language_step, on=(1, 2, 1, 2), fused_loss=True, recompute="offload")


@pytest.mark.ranks(2, **ONE_TRANSPORT)
@pytest.mark.parametrize("recompute", [True, "offload"])
def test_a_ranks_own_tokens_leave_the_device(recompute):
    model, seen = sw.shard(built(build), mesh=sw.mesh(context=2), recompute=recompute), []
    model.model.layers[0].register_forward_hook(
        lambda module, args, output: seen.append(weakref.ref(output.local))
    )
    tokens = torch.ones(1, 8, dtype=torch.long)
    loss = model(input_ids=tokens, labels=tokens).loss
    assert (seen[0]() is None) == (recompute == "offload")
    loss.backward()


@pytest.mark.ranks(2, transports=("p2p",))
def test_a_head_that_mixes_tokens_is_not_fused():
    model, tokens = sw.shard(llama(), fused_loss=True), torch.arange(8)[None]
    model.lm_head.register_forward_hook(lambda _, args, logits: logits - logits.mean(1, True))
    with pytest.raises((ValueError, RuntimeError), match="cannot fuse"):
        model(tokens, labels=tokens)
