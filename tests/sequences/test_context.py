"""Context parallelism, against the same model in one process."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import shardwise as sw
from shardwise._parallel.context.axis import ContextAxis
from shardwise._parallel.context.part import SequencePart, Tokens, entire_of
from tests.checkpoint import tiny_diffusers
from tests.harness.models import Net, llama, runtime_of
from tests.harness.oracle import BF16, assert_same, built, check, mesh, rank, ranks
from tests.harness.runs import ONE_TRANSPORT

SIZES = {"vocab_size": 53, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 1, "head_dim": 4, "pad_token_id": 0}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "output_router_logits": True}
FAMILIES = {
    "Llama": {"num_key_value_heads": 3},
    "Mistral": {"sliding_window": 3},
    "Gemma2": {"sliding_window": 3, "attn_implementation": "eager"},
    "GptOss": {**EXPERTS, "sliding_window": 3},
    "Mixtral": EXPERTS,
    "Lfm2": {"layer_types": ["conv", "full_attention"]},
}


def family(name):
    config = getattr(transformers, f"{name}Config")(**{**SIZES, **FAMILIES[name]})
    return lambda: getattr(transformers, f"{name}ForCausalLM")(copy.deepcopy(config))


def language_step(model, rank, step):
    """Padding on both sides, then packed rows, then a sequence whose start has no label."""
    tokens = torch.randint(3, 50, (2, 11))
    batch = {"input_ids": tokens, "labels": tokens.clone(), "use_cache": False}
    if step == 0:
        batch["attention_mask"] = mask = torch.ones_like(tokens)
        mask[0, :3] = mask[1, -2:] = 0
        batch["labels"][mask == 0] = batch["labels"][0, 3] = -100
    elif step == 1:
        batch["position_ids"] = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 0, 1, 2, 3]] * 2)
    else:
        batch["labels"][:, :8] = -100
    output = model(**batch)
    last = output.logits[:, -4] if step == 2 else torch.zeros(())
    (output.loss + last.square().mean()).backward()
    return output.loss, last


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.ranks(2, 4)
def test_language_models(name):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if name == "Lfm2" else "error", ".*may mix tokens")
        check(family(name), language_step, on=(1, 1, 1, ranks()), clip=1.0)


@pytest.mark.parametrize(
    ("on", "options"),
    [
        ((1, 2, 1, 2), {"recompute": True}),
        ((2, 1, 1, 2), {"precision": "bf16", "tolerance": BF16}),
        ((1, 1, 2, 2), {"tensor_plan": "auto", "recompute": True}),
        ((1, 2, 1, 2), {"compile": {"backend": "aot_eager"}, "recompute": True}),
    ],
)
@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_it_composes(on, options):
    def step(model, rank, number):
        return [each.float() for each in language_step(model, rank, number)]

    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    check(lambda: llama(num_hidden_layers=2), step, on=on, **options)
    has_compiled = torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert has_compiled == ("compile" in options)


@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_lora_and_join_and_generate(tmp_path):
    import peft

    def build():
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(llama(num_hidden_layers=2), config)

    def step(model, rank, number):
        with sw.join(model) if hasattr(model, "_shardwise") else torch.enable_grad():
            return [language_step(model, rank, each) for each in range(1 + rank)]

    model = check(build, step, on=(1, 2, 1, 2), steps=1).eval()
    sw.save(tmp_path, model)
    sw.load(tmp_path, plain := build().eval())
    prompt = torch.arange(5, 12)[None] + rank() // 2
    assert_same(*(e.generate(prompt, max_new_tokens=3, do_sample=False) for e in (model, plain)))
    outputs = [each(prompt, output_hidden_states=True, use_cache=False) for each in (model, plain)]
    assert_same(*(dict(each) for each in outputs))
    assert {type(each) for each in outputs[0].hidden_states} == {torch.Tensor}


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x.cumsum(1) * scale

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        return (grad * scale).flip(1).cumsum(1).flip(1), (grad * x.cumsum(1)).sum((0, 1))


def own_attention(query, key, value):
    assert type(query) is torch.Tensor
    return (
        torch.einsum("bqhd,bkhd->bhqk", query, key)
        .softmax(-1)
        .matmul(value.transpose(1, 2))
        .transpose(1, 2)
    )


class Mixer(nn.Module):
    """With every way to mix tokens, or to depend on their positions."""

    def __init__(self):
        super().__init__()
        self.scale, self.project = nn.Parameter(torch.rand(6)), nn.Linear(6, 6)
        self.conv = nn.Conv1d(6, 6, 3, padding=1)

    def forward(self, x):
        heads = self.project(x).unflatten(2, (3, 2))
        x = x + sw.context_attention(own_attention, heads_dim=2)(heads, heads, heads).flatten(2)
        x = x + self.conv(x.mT).mT + torch.arange(x.shape[1])[:, None] / x.shape[1]
        x = x + Doubled.apply(x, self.scale) / 10 - x.mean(1, keepdim=True)
        x = x * 1
        x[:, 0].zero_()
        x[:, -1] += 1
        return x.tanh()


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.ranks(2, 3, **ONE_TRANSPORT)
def test_a_model_of_ones_own(recompute):
    def step(model, rank, number):
        x = torch.randn(2, 7, 6, requires_grad=True)
        output = model(x)
        output.square().mean().backward()
        return output, x.grad

    with pytest.warns(UserWarning, match="Mixer calls conv1d"):
        check(lambda: Net(2, Mixer), step, on=(1, 1, 1, ranks()), recompute=recompute, steps=2)


class Editor(nn.Module):
    """Each edit in place must reach a view that was taken before it."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(6, 6)

    def forward(self, x):
        x += 1
        h = self.project(x)
        later, first = h[:, 1:], h[:, :1]
        h += x
        later[:, 0] *= 3
        h[..., 0] = 5
        first.neg_()
        h.data.mul_(2)
        return (h + later.mean(1, keepdim=True) + first.sum(-1, keepdim=True)) / 10


class WithSkip(Net):
    def forward(self, x):
        x = self.stem(x)
        return self.head(self.blocks[1](self.blocks[0](x)) + x)


@pytest.mark.filterwarnings("ignore:.*may mix tokens")
@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_edits_in_place_reach_every_view():
    def step(model, rank, number):
        output = model(x := torch.randn(2, 3, 6))
        output.square().mean().backward()
        with torch.inference_mode():
            return output, model(x)

    check(lambda: WithSkip(2, Editor), step, on=(1, 1, 1, 2), steps=1)
    model = sw.shard(Net(1, Editor), mesh=mesh(1, 1, 1, 2), units=Editor)
    model.blocks[0].project.register_forward_hook(lambda *given: given[-1].transpose_(1, 2))
    with pytest.raises(RuntimeError, match="Use transpose, which"):
        model(torch.ones(1, 6, 6))


class Streams(nn.Linear):
    def forward(self, x, position_ids=None):
        self.was_split = isinstance(x, SequencePart)
        return super().forward(x).softmax(2)


class WithStreams(Net):
    def forward(self, x):
        x = self.blocks[0](self.stem(x))
        return self.head(self.blocks[1](x, position_ids=torch.arange(x.shape[1])[None]))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_streams_are_split_and_feature_maps_are_not():
    def step(model, rank, number):
        output = model(torch.randn(2, 5, 3, 6))
        output.square().mean().backward()
        return output

    def build():
        return WithStreams(2, lambda: Streams(6, 6))

    model = check(build, step, on=(1, 1, 1, 2), steps=1, units=Streams)
    assert [each.was_split for each in model.blocks] == [False, True]


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_flash_attention_gets_all_tokens_of_some_heads():
    seen = []

    def kernel(module, query, key, value, mask, **kwargs):
        seen.append((type(query), *query.shape[1:3], mask))
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return output.transpose(1, 2), None

    def build():
        model = llama(num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2)
        model.config._attn_implementation_internal = "like_flash"
        return model

    transformers.AttentionInterface.register("like_flash", kernel)
    check(
        build,
        lambda *given: language_step(*given[:2], 2),
        on=(1, 1, 1, 2),
        steps=1,
        units="LlamaDecoderLayer",
    )
    assert seen[-1] == (torch.Tensor, 2, 11, None)


@pytest.mark.needs("diffusers")
@pytest.mark.parametrize("name", ["FluxTransformer2DModel", "WanTransformer3DModel"])
@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_diffusion_transformers(name):
    layout = tiny_diffusers.layout_of(tiny_diffusers.tiny(name))

    def step(model, rank, number):
        output = tiny_diffusers.output(model, layout)
        output.square().mean().backward()
        return output

    check(lambda: tiny_diffusers.tiny(name), step, on=(1, 1, 1, 2), steps=1)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_dropout_masks_differ_between_parts():
    model = sw.shard(
        Net(1, lambda: nn.Sequential(nn.Linear(6, 6), nn.Dropout())),
        mesh=mesh(1, 1, 1, 2),
        units=nn.Sequential,
    )
    output = model(torch.ones(1, 40, 6))
    assert not torch.equal(output[:, :20], output[:, 20:])


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_bad_input():
    with pytest.raises(ValueError, match=r"context=3.*does not fit"):
        sw.mesh(context=3)
    model = sw.shard(built(llama), mesh=mesh(1, 1, 1, 2))
    tokens = torch.arange(8)[None]
    with pytest.raises(ValueError, match="along the context axis"):
        model(tokens + rank())
    model(tokens)
    with pytest.raises(ValueError, match="along the context axis"):
        model(tokens[:, rank() :])
    output = model(tokens, labels=tokens)
    if rank() == 0:
        with (
            mock.patch("shardwise._parallel.context.parallelism._READ_SECONDS", 0.2),
            pytest.raises(RuntimeError, match="reads the logits alone"),
        ):
            output.logits.sum()
    torch.distributed.barrier()
    twice = sw.shard(built(llama), mesh=mesh(1, 1, 1, 2), recompute=True).train()
    twice.gradient_checkpointing_enable({"use_reentrant": False})
    with pytest.raises(ValueError, match="cannot both be on"):
        twice(tokens)
    with pytest.raises(ValueError, match="no block of this model"):
        sw.shard(Net(), mesh=mesh(1, 1, 1, 2))(torch.ones(2, 6))


OPERATIONS = [
    lambda x: x.reshape(-1, x.shape[-1]),
    lambda x: x.reshape(2, -1, 2),
    lambda x: x.flatten(1) if x.dim() > 1 else x,
    lambda x: x.transpose(0, -1),
    lambda x: x[None].expand(2, *x.shape),
    lambda x: x[..., :2],
    lambda x: x.squeeze(),
    lambda x: x.chunk(2, -1)[0],
    lambda x: x.narrow(0, 0, len(x)),
    lambda x: x.softmax(0),
    lambda x: x.sum(0, keepdim=x.dim() < 3),
    lambda x: torch.stack([x, 2 * x], 1),
    lambda x: torch.cat([x, x], 0),
    lambda x: x.topk(1).values,
    lambda x: x + torch.arange(x.shape[-1]),
    lambda x: torch.where(x > 0, x, x.max(-1, keepdim=True)[0]),
    lambda x: x @ torch.ones(x.shape[-1], 2),
    lambda x: F.layer_norm(x, x.shape[-1:]),
    lambda x: F.pad(x, (1, 0)),
]


@pytest.mark.ranks(3, **ONE_TRANSPORT)
def test_any_operations_give_what_they_give_on_the_entire_tensor():
    axis = ContextAxis(runtime_of(sw.shard(Net(1))).comm.axis(list(range(ranks()))))

    @settings(max_examples=120, derandomize=True, database=None, deadline=None, phases=["generate"])
    @given(st.lists(st.sampled_from(OPERATIONS), max_size=5), st.integers(4, 6))
    def holds(operations, length):
        entire = built(lambda: torch.randn(2, length, 4))
        tokens = Tokens(axis, 1, length)
        part = SequencePart.of(tokens.own(entire), tokens)
        for operation in operations:
            if entire.dim():
                entire, part = operation(entire), operation(part)
        assert_same(entire_of(part), entire, rtol=1e-3, atol=1e-3)

    holds()
