"""`generate` keeps units between tokens, and still gives what one process does."""

import copy
import itertools
import os
from unittest import mock

import pytest
import torch

import shardwise as sw
from benchmarks.calls import calls_by_file
from shardwise._comm import free_memory
from tests.harness.models import llama, runtime_of
from tests.harness.oracle import assert_same, built, rank
from tests.harness.published import tiny

pytestmark = pytest.mark.ranks(2)
PLENTY = 1 << 40


def memory(free=lambda: PLENTY):
    return mock.patch.object(free_memory, "free_and_total", lambda _: (free(), PLENTY))


def limit(nbytes):
    return mock.patch.dict(os.environ, SHARDWISE_GENERATE_MEMORY=str(nbytes))


def pair(build=llama, **options):
    plain = built(build).eval()
    return sw.shard(copy.deepcopy(plain), **options), plain


def logits(model, count=4, seed=None, **options):
    torch.manual_seed(rank() if seed is None else seed)
    length = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
    found = model.generate(
        input_ids=torch.randint(3, 30, (2, 4)),
        output_logits=True,
        return_dict_in_generate=True,
        **length | options,
    )
    return torch.stack(found.logits)


def traffic(model, count, **options):
    """The all-gathered units and the agreements of one call, once its order has been learnt."""
    runtime = runtime_of(model)
    collectives = runtime.passes.collectives
    logits(model, count, **options)
    with (
        mock.patch.object(collectives, "start_all_gather", wraps=collectives.start_all_gather) as a,
        mock.patch.object(collectives, "agree", wraps=collectives.agree) as b,
    ):
        logits(model, count, **options)
    assert runtime.comm.pool.weights()[0] == 0
    return sum(len(call.args[0]) for call in a.call_args_list), b.call_count


def test_traffic_follows_the_room_of_the_fullest_rank():
    model, plain = pair()
    half = sum(each.nbytes for each in plain.parameters()) * 3 // 4
    with memory():
        everything = traffic(model, 6)
        assert traffic(model, 3) == everything
        with limit(half if rank() else PLENTY):
            some = traffic(model, 6)
            assert_same(logits(model, 3 + rank()), logits(plain, 3 + rank()))
        with limit(0):
            nothing = traffic(model, 6)
        with limit("much"), pytest.raises(ValueError, match="SHARDWISE_GENERATE_MEMORY"):
            logits(model)
    assert everything[0] < some[0] < nothing[0] and everything[1] < nothing[1]
    with memory(lambda: PLENTY if rank() else PLENTY // 11):  # An engine has most of one card.
        assert traffic(model, 6) == nothing


def test_room_is_left_for_the_cache_at_its_longest():
    model, _ = pair()
    kept = []
    model.register_forward_hook(lambda *_: kept.append(len(runtime_of(model).passes.cache.kept)))
    with memory(lambda: PLENTY // 10 + (8 << 20)):
        for longest in (2, 10**6):
            model.generate(torch.ones(1, 2).long(), max_new_tokens=longest, max_time=0.0)
    assert kept[0] and not kept[-1]


def test_lora_in_join_with_other_lengths_and_then_training():
    import peft

    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model, plain = pair(lambda: peft.get_peft_model(llama(), config))
    before = [set(vars(each)) for each in model.model.model.layers.modules()]
    with memory(), sw.join(model):
        for _ in range(1 + rank()):
            assert_same(logits(model, 3 + 32 * rank()), logits(plain, 3 + 32 * rank()))
    assert before == [set(vars(each)) for each in model.model.model.layers.modules()]
    tokens = torch.arange(6)[None]
    for each in (model, plain):
        each(input_ids=tokens, labels=tokens).loss.backward()
    assert_same(*([p.grad for p in e.parameters() if p.requires_grad] for e in (model, plain)))


def test_mixed_precision_and_offload_change_no_bit():
    model, _ = pair(precision="bf16", offload=True, recompute=True)
    with limit(0):
        expected = logits(model)
    assert torch.equal(logits(model), expected)
    if rank() == 0:
        assert torch.equal(logits(model), expected)
    torch.distributed.barrier()


@pytest.mark.parametrize(("precision", "most"), [(None, 30), ("bf16", 60)])
def test_a_kept_layer_runs_little_of_the_engine(precision, most):
    def calls(layers, tokens):
        model, _ = pair(lambda: llama(num_hidden_layers=layers), precision=precision)
        logits(model, tokens)
        return calls_by_file(lambda: logits(model, tokens)).total()

    with memory():
        deep, shallow = (calls(layers, 13) - calls(layers, 3) for layers in (3, 1))
    assert 0 < (deep - shallow) / (2 * 10) < most, (deep, shallow)


@pytest.mark.parametrize("units", ["auto", [torch.nn.Linear]], ids=["blocks", "linear"])
def test_hooks_that_widen_activations_change_no_bit(units):
    model, _ = pair(precision="bf16", units=units)
    first, second = model.model.layers[:2]
    for each in (first, first.mlp.act_fn, second.self_attn):
        each.register_forward_hook(lambda _, __, out: widened(out))
    with limit(0):
        expected = logits(model)
    with memory():
        assert torch.equal(logits(model), expected)


def widened(output):
    return output.float() * 1.001 if torch.is_tensor(output) else (widened(output[0]), *output[1:])


def test_edits_in_hooks_and_an_error_on_one_rank():
    model, plain = pair()
    calls = itertools.count()

    def edit(module, _):
        module.weight.mul_(1.1)

    def fail(*_):
        if next(calls) == 2 and rank() == 1:
            raise ValueError("Bad token.")

    with memory():
        with (
            model.model.norm.register_forward_hook(fail),
            pytest.raises(Exception, match="Bad token"),
        ):
            logits(model)
        for each in (model, plain):
            each.model.layers[0].mlp.up_proj.register_forward_pre_hook(edit)
        for _ in range(2):
            assert_same(logits(model), logits(plain))


@pytest.mark.parametrize("axis", ["tensor", "context", "expert"])
def test_ranks_that_compute_together_fall_back_together(axis):
    if axis == "expert":
        model, plain = pair(lambda: tiny("mixtral"), expert_parallel=2)
    else:
        plan = {"tensor_plan": "auto"} if axis == "tensor" else {}
        model, plain = pair(mesh=sw.mesh(shard=1, **{axis: 2}), **plan)
    answers = iter([PLENTY, PLENTY, PLENTY, PLENTY * rank()])
    with memory(lambda: next(answers)):
        for _ in range(2):
            assert_same(logits(model, seed=0), logits(plain, seed=0))


@pytest.mark.parametrize("how", ["reported", "raised"])
def test_falling_back_when_one_rank_is_short(how):
    model, plain = pair()
    cache, kept = runtime_of(model).passes.cache, []

    def watch(*_):
        kept.append(bool(cache.kept))
        if how == "raised" and rank() == 1 and len(kept) == 3:
            raise torch.OutOfMemoryError("out of memory")

    model.model.layers[1].register_forward_hook(watch)
    with memory(lambda: 0 if how == "reported" and rank() == 1 and len(kept) > 2 else PLENTY):
        assert_same(*(logits(each, 36, do_sample=True) for each in (model, plain)))
    assert kept[0] and not kept[-1]


def test_a_call_with_a_streamer_is_not_repeated():
    model, plain = pair()
    streamer = mock.Mock(**{"put.side_effect": [None, None, torch.OutOfMemoryError("Full.")]})
    with memory(), pytest.raises(torch.OutOfMemoryError, match="Full"):
        logits(model, streamer=streamer)
    assert_same(logits(model), logits(plain))
