"""Expert parallelism, against the same model in one process."""

import copy
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

import shardwise as sw
from tests.harness.devices import BACKEND, IS_SIMULATED
from tests.harness.models import Net, llama
from tests.harness.oracle import BF16, assert_same, built, check, if_sharded, mesh, rank, ranks
from tests.harness.published import contents, publish
from tests.harness.runs import ONE_TRANSPORT, assert_equal, state

SIZES = {"vocab_size": 53, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
FAMILIES = {
    "Mixtral": {"num_local_experts": 4, "output_router_logits": True},
    "GptOss": {"num_local_experts": 3, "head_dim": 8},
    "Glm4Moe": {"n_routed_experts": 5, "moe_intermediate_size": 8, "first_k_dense_replace": 1},
}


def family(name):
    config = getattr(transformers, f"{name}Config")(**SIZES, **FAMILIES[name])
    return lambda: getattr(transformers, f"{name}ForCausalLM")(copy.deepcopy(config))


def language_step(model, rank, step):
    tokens = torch.randint(3, 50, (2, 4 + rank))
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return loss.float()


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.ranks(2, 4)
def test_language_models(name):
    model = check(family(name), language_step, expert_parallel=ranks(), clip=1.0)
    weight = model.model.layers[1].mlp.experts.down_proj
    assert len(weight.to_local()) <= -(-len(weight) // ranks())


@pytest.mark.parametrize(
    "options",
    [
        {"recompute": True},
        {"on": (2, 2, 1), "precision": "bf16", "tolerance": BF16, "steps": 1},
        {
            "on": (1, 2, 2),
            "tensor_plan": {"model.layers.*.self_attn.o_proj": "colwise_gather_output"},
        },
        {"on": (1, 2, 1, 2), "recompute": True},
        {"offload": True},
        {"compile": {"backend": "aot_eager"}, "steps": 2},
    ],
)
@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_it_composes(options):
    check(family("Glm4Moe"), language_step, expert_parallel=2, **options)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_experts = 3
        self.weight, self.gain = nn.Parameter(torch.randn(3, 6, 6)), nn.Parameter(torch.rand(6))

    def forward(self, hidden, index, weights):
        outputs = torch.einsum("th,tkho->tko", hidden, self.weight[index]).tanh() * self.gain
        return (outputs * weights[..., None]).sum(1)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(6, 3), sw.mark_experts(Experts())

    def forward(self, x):
        weights, index = self.router(x).softmax(1).topk(2)
        return x + self.experts(x, index, weights)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.ranks(4)
def test_ranks_that_differ(size, recompute):
    """In their layers, their orders, their numbers of batches, and whether they have tokens."""

    def step(model, rank, number):
        with if_sharded(sw.join, model):
            for batch in range((rank + number) % 3):
                order = torch.randint(3, ((rank + batch) % 4,)).tolist()
                output = model(torch.randn((rank + number) % 4, 6), order)
                with torch.no_grad():
                    model(torch.randn(2, 6), order[::-1])
                output.square().sum().backward()

    options = {"expert_parallel": size, "recompute": recompute, "units": Mixture}
    check(lambda: Net(3, Mixture), step, steps=5, tolerance={"rtol": 1e-3, "atol": 1e-3}, **options)


@pytest.mark.ranks(4)
def test_accumulation_and_gradients_of_inputs_and_copies():
    def step(model, rank, number):
        x = torch.randn(3, 6, requires_grad=True)
        (of_input,) = torch.autograd.grad(model(x).sum(), x)
        with if_sharded(sw.no_sync, model):
            model(x).square().mean().backward()
        model(x).mean().backward()
        return of_input

    model = check(lambda: Net(2, Mixture), step, expert_parallel=2)
    x = torch.randn(3, 6)
    expected = model(x)
    assert_same(copy.deepcopy(model)(x), expected)
    with sw.gathered(model):
        assert_same(model(x), expected)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_layer_of_experts_that_is_deleted():
    def step(model, rank, number):
        if number == 2:
            del model.blocks[1]
            gc.collect()
        model(torch.randn(3, 6)).square().mean().backward()

    check(lambda: Net(3, Mixture), step, expert_parallel=2, units=Mixture, steps=4)


class OnlyExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = sw.mark_experts(Experts())

    def forward(self, *routed):
        return self.experts(*routed)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_a_plain_router_around_sharded_experts(size):
    def build():
        model = Mixture()
        model.experts = OnlyExperts()
        return model

    def shard(model):
        model.experts = sw.shard(model.experts, expert_parallel=size)
        model(torch.ones(2, 6))  # The router is sharded at its first call.
        return model

    def step(model, rank, number):
        model(torch.randn(3, 6)).square().mean().backward()

    check(build, step, shard=shard)


@pytest.mark.skipif(not IS_SIMULATED or BACKEND == "gloo", reason="reads the simulator's counters")
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.ranks(4)
def test_a_layer_waits_for_the_device_at_most_once(size):
    model = sw.shard(built(lambda: Net(3, Mixture)), expert_parallel=size)
    x = torch.randn(8, 6)
    for _ in range(3):
        before = torch.sim.host_waits()
        loss = model(x).sum()
        between = torch.sim.host_waits()
        loss.backward()
    assert between - before <= 3
    assert torch.sim.host_waits() == between


@pytest.mark.parametrize("frozen", ["experts", "router"])
@pytest.mark.ranks(2)
def test_frozen_weights_and_backwards_in_other_orders(frozen):
    def step(model, rank, number):
        for name, each in model.named_parameters():
            each.requires_grad_(frozen not in name)
        losses = [model(torch.randn(3, 6)).square().mean() for _ in range(2)]
        losses[0].backward(retain_graph=True)
        for each in losses[:: 1 if (rank + number) % 2 else -1]:
            each.backward()

    check(lambda: Net(2, Mixture), step, expert_parallel=2)


@pytest.mark.ranks(2)
def test_no_gradient_goes_through_a_read_from_outside():
    """It would be one rank's gradient, and not the mean."""

    class Reader(Mixture):
        def forward(self, x):
            return super().forward(x) @ self.experts.weight.full_tensor()[0]

    loss = sw.shard(built(Reader), expert_parallel=2)(torch.randn(3, 6)).sum()
    with pytest.raises(RuntimeError, match="outside the experts' forward"):
        loss.backward()


@pytest.mark.ranks(2)
def test_one_ranks_error_in_its_experts_reaches_all():
    model = sw.shard(built(lambda: Net(2, Mixture)), expert_parallel=2)
    x, forward = torch.randn(8, 6), Experts.forward
    expected = model(x)
    Experts.forward = (lambda *_: 1 / 0) if rank() == 0 else forward
    try:
        with pytest.raises(ZeroDivisionError):
            model(x)
    finally:
        Experts.forward = forward
    assert_same(model(x), expected)


class Dropping(Experts):
    def forward(self, hidden, index, weights):
        return super().forward(nn.functional.dropout(hidden, 0.5, self.training), index, weights)


class BesideAnotherThread(Experts):
    def forward(self, hidden, index, weights):
        with ThreadPoolExecutor() as pool:
            pool.submit(torch.rand, 1).result()
        return super().forward(hidden, index, weights)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_experts_that_draw_random_numbers_are_refused():
    """A backward that recomputed them would draw other masks."""

    def sharded(kind):
        model = built(Mixture)
        model.experts.__class__ = kind
        return sw.shard(model, expert_parallel=2)

    x, model = torch.randn(8, 6), sharded(Dropping)
    with pytest.raises(RuntimeError, match=r"experts\.\w+ draw random numbers"):
        model(x)
    assert_same(model.eval()(x), built(Mixture)(x))
    assert_same(sharded(BesideAnotherThread)(x), built(Mixture)(x))


class Noisy(Experts):
    def forward(self, hidden, index, weights):
        return super().forward(hidden, index, weights) * (1 + random.random())


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_other_noise_is_refused_when_the_experts_run_again():
    model = built(lambda: Net(2, Mixture))
    for each in model.modules():
        each.__class__ = Noisy if type(each) is Experts else type(each)
    sw.shard(model, expert_parallel=2, units=Mixture)
    with pytest.raises(RuntimeError, match="or change between calls"):
        model(torch.randn(8, 6), [0, 1] if rank() else [0]).sum().backward()


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_lora_on_experts(is_late):
    import peft

    def adapt(model):
        names = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(
            r=2, target_modules=[], target_parameters=names, init_lora_weights=False
        )
        torch.manual_seed(1)
        return peft.inject_adapter_in_model(config, model)

    model, plain = built(family("Glm4Moe")), adapt(built(family("Glm4Moe")))
    model = (
        adapt(sw.shard(model, expert_parallel=2))
        if is_late
        else sw.shard(adapt(model), expert_parallel=2)
    )
    for each in (model, plain):
        torch.manual_seed(2)
        language_step(each, 0, 0)
    assert_same(*({k: v.grad for k, v in each.named_parameters()} for each in (model, plain)))


@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_files_and_generation(tmp_path):
    plain = built(family("Mixtral")).eval()
    model = sw.from_pretrained(publish(plain, tmp_path / "first"), expert_parallel=4)
    sw.export(tmp_path / "second", model)
    assert_equal(*(contents(tmp_path / each, ".safetensors") for each in ("first", "second")))
    options = {"max_new_tokens": 1 + rank(), "do_sample": False, "output_router_logits": False}
    prompt = torch.arange(3, 6 + rank())[None]
    assert_same(model.generate(prompt, **options), plain.generate(prompt, **options))

    optimizer = torch.optim.AdamW(model.parameters())
    language_step(model, rank(), 0)
    optimizer.step()
    sw.save(tmp_path / "run", model, optimizer)
    for size in (1, 2):
        other = sw.shard(family("Mixtral")(), expert_parallel=size)
        sw.load(tmp_path / "run", other, loaded := torch.optim.AdamW(other.parameters()))
        assert_equal(state(other, loaded), state(model, optimizer))


@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_bad_input():
    model = family("Mixtral")()
    with pytest.raises(ValueError, match=r"Use 1, 2 or 4"):
        sw.shard(model, expert_parallel=3)
    with pytest.raises(ValueError, match=r"Use 1 or 2"):
        sw.shard(model, mesh=mesh(2, 2), expert_parallel=4)
    with pytest.raises(ValueError, match="different values"):
        sw.shard(model, expert_parallel=2 if rank() else 4)
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
    with pytest.raises(ValueError, match="needs experts"):
        sw.shard(llama(), expert_parallel=2)
