"""Plans with `expert_parallel`."""

import json

import pytest
import torch
import transformers

import shardwise as sw
from shardwise._cli.main import main
from tests.harness.oracle import built, rank
from tests.harness.published import tiny
from tests.harness.runs import ONE_TRANSPORT
from tests.planner.test_against_runs import allocated_at_most, step

SIZES = {"vocab_size": 64, "hidden_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
SIZES |= {"num_experts": 8, "num_experts_per_tok": 2, "use_cache": False}
LARGE = {"hidden_size": 1024, "moe_intermediate_size": 2048, "num_experts": 64}


def mixture(**sizes):
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES | sizes))


def batch_of(*shape):
    return dict.fromkeys(("input_ids", "labels"), torch.randint(3, 50, shape))


def large(**options):
    with torch.device("meta"):
        model = mixture(**LARGE, num_hidden_layers=1)
    job = {"ranks": 8, "device": "cuda", "precision": "bf16", "inputs": batch_of(1, 64)}
    return sw.plan(model, **job | options)


def balanced(module, args):
    hidden, index, weights = args
    return hidden, torch.arange(index.numel()).view_as(index) % SIZES["num_experts"], weights


@pytest.mark.cpu("compares with the CPU's kernels and allocator")
@pytest.mark.ranks(4, **ONE_TRANSPORT)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 8), {"expert_parallel": 2}),
        ((1, 8), {"expert_parallel": 4, "precision": "bf16"}),
        ((4, 128), {"expert_parallel": 4}),
        ((4, 128), {"expert_parallel": 2, "recompute": True}),
    ],
    ids=str,
)
def test_the_peak_is_that_of_a_real_step(shape, options):
    layers = 4 if shape == (1, 8) else 2
    batch, model = batch_of(*shape), built(lambda: mixture(num_hidden_layers=layers))
    planned = None if rank() else sw.plan(model, ranks=4, inputs=batch, **options)
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(balanced)
    optimizer = torch.optim.AdamW(sw.shard(model, **options).parameters(), fused=True)
    step(model, optimizer, batch)
    step(model, optimizer, batch)
    states = (each for state in optimizer.state.values() for each in state.values() if each.dim())
    held = sum(each.to_local().nbytes for each in (*model.parameters(), *states))
    peak = held + allocated_at_most(lambda: step(model, optimizer, batch))
    if planned is not None:
        assert planned.peak_bytes == pytest.approx(peak, rel=0.1)


def test_the_advice_and_the_search_find_it():
    assert "expert_parallel=8" in large().to_dict()["advice"][0]
    found = large(fit="80GB")
    assert "expert_parallel=8" in found.to_dict()["fit"]["call"]
    assert "balanced routing" in str(found) and "expert axis" in found.to_html()
    # Four all-to-alls of 2 rows for each token, and one of the rows' experts.
    assert found.to_dict()["wire_bytes"]["expert axis"] == 128 * (4 * 1024 * 2 + 8) * 7 / 8
    slow = {"link_gbps": 1}
    many = large(inputs=batch_of(512, 2048), cluster=slow).to_dict()
    assert many["left_out"] is None and "expert_parallel" not in " ".join(many["advice"])


def test_the_fewest_ranks_are_a_multiple():
    fit = large(ranks=4, expert_parallel=4, device="cpu", fit="2GB", inputs=None).to_dict()["fit"]
    assert not fit["fits"] and fit["fewest_ranks"] % 4 == 0


def test_it_composes_with_a_context_axis():
    found = large(expert_parallel=4, mesh={"context": 2}, reshard_after_forward=2).to_dict()
    assert found["wire_bytes"]["expert axis"] == 64 * (4 * 1024 * 2 + 8) * 3 / 4
    assert {"expert", "expert shard"} < set(found["communicators"]["axes"])


def test_bad_sizes_are_refused():
    with pytest.raises(ValueError, match="does not divide the 8 ranks"):
        large(expert_parallel=3)
    with pytest.raises(ValueError, match="needs experts"):
        sw.plan(tiny("llama"), ranks=2, expert_parallel=2)


def test_the_command(tmp_path, capsys):
    transformers.Qwen3MoeConfig(**SIZES).save_pretrained(tmp_path)
    flags = ["--ranks=4", "--expert-parallel=2", "--sequence=16", "--precision=bf16", "--json"]
    assert main(["plan", str(tmp_path), *flags]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["settings"]["expert_parallel"] == 2 and found["wire_bytes"]["expert axis"]
