"""Plans for long sequences, in one process."""

import pytest
import torch

import shardwise as sw
from tests.harness.published import tiny
from tests.planner.test_plan import planned, stack

WIDTH, LAYERS = 256, 2


def llama(length, **options):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": LAYERS}
    batch = dict.fromkeys(("input_ids", "labels"), torch.ones(1, length, dtype=torch.long))
    job = {"ranks": 2, "inputs": batch, "device": "cuda", **options}
    return sw.plan(tiny("llama", **sizes, vocab_size=4096), **job).to_dict()


def test_a_context_axis_shards_and_sends():
    found = llama(512, ranks=4, mesh={"tensor": 2, "context": 2}, tensor_plan="auto")
    assert found["left_out"] is None and found["settings"]["shard"] == 1
    assert found["communicators"]["axes"] == ["shard", "tensor", "context"]
    # The query and the output alone go there and back in each layer. Half of them is sent.
    assert found["wire_bytes"]["context axis"] > LAYERS * 4 * 256 * (WIDTH // 2) * 4 / 2


def test_offloaded_inputs_wait_on_the_host():
    found = llama(512, recompute="offload")
    assert found["host_bytes"] == LAYERS * 512 * WIDTH * 4 < found["wire_bytes"]["host"]


def test_fit_splits_the_sequence_last_and_finds_the_longest():
    job = {"device": "cpu", "fused_loss": True, "recompute": True}
    whole = llama(2048, **job)["peak_bytes"]
    size = f"{int(0.9 * whole / 0.65)}B"  # The allocator and the runtime take the rest.
    fit = llama(2048, device="cpu", fit=size, longest=True)["fit"]
    assert "context=2" in fit["call"] and "fused_loss=True" in fit["call"]
    budget = fit["size_bytes"] - fit["allocator_bytes"] - fit["runtime_bytes"]
    tokens, job["mesh"] = fit["longest"]["tokens"], {"context": 2}
    assert llama(tokens, **job)["peak_bytes"] == fit["longest"]["peak_bytes"] <= budget
    assert llama(int(1.03 * tokens), **job)["peak_bytes"] > budget


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"mesh": {"context": 3}}, "does not fit 8 ranks"),
        ({"mesh": {"context": 2}}, "context axis to split"),
        ({"fused_loss": True}, "get_output_embeddings"),
        ({"longest": True}, "longest needs fit"),
        ({"longest": True, "fit": "8GB"}, "token ids"),
    ],
    ids=range(5),
)
def test_bad_input(options, text):
    with pytest.raises(ValueError, match=text):
        planned(stack(64, 2), **options)
