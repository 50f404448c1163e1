"""Trainable parameters beside a sharded model: they are averaged, or all ranks raise."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise._hooks import unaveraged
from shardwise._hooks.optimizers import rebind
from tests.harness import published
from tests.harness.models import Net
from tests.harness.oracle import (
    assert_same,
    assert_same_model,
    average_gradients,
    built,
    is_sharded,
    mesh,
    plain_step,
    rank,
    ranks,
    sgd,
)
from tests.harness.runs import ONE_TRANSPORT, assert_equal, state, train

pytestmark = pytest.mark.ranks(2, **ONE_TRANSPORT)
REFUSED = "would not be averaged"


class Headed(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.head = nn.Linear(5, 5)
        self.shift = nn.Parameter(torch.randn(6))
        self.frozen = nn.Linear(5, 5).requires_grad_(False)

    def forward(self, x):
        return self.frozen(self.head(self.body(x + self.shift)))


def check_around(build, wrap, program=plain_step, tolerance=None, **options):
    """As the oracle's `check`, for `wrap(shard(build()))`. The optimizer is made at once."""
    replicas = [built(lambda: wrap(built(build))) for _ in range(ranks())]
    inner = sw.shard(built(build), **options)
    built(build)  # The wrapper draws the same numbers as the replicas' did.
    model = wrap(inner)
    optimizers = [sgd(each.parameters()) for each in (model, *replicas)]
    for step in range(3):
        for index, each in (*enumerate(replicas), (rank(), model)):
            torch.manual_seed(1000 * step + index)
            program(each, index, step)
        average_gradients(replicas)
        assert_same_model(model, replicas[rank()], f"in step {step}", **tolerance or {})
        for each in optimizers:
            each.step()
            each.zero_grad()
    assert_same_model(model, replicas[rank()], "at the end", **tolerance or {})
    return model


WRAPPERS = {
    "head": Headed,
    "two deep": lambda inner: Headed(nn.Sequential(nn.Identity(), Headed(inner))),
    "frozen body": lambda inner: Headed(inner.requires_grad_(False)),
    "copied": lambda inner: copy.deepcopy(Headed(inner)),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_trains_as_in_one_process(name):
    model = check_around(Net, WRAPPERS[name])
    assert is_sharded(model.head) and not is_sharded(model.frozen)


@pytest.mark.parametrize("options", [{"offload": True}, {"on": (2, 1, 1)}], ids=str)
def test_a_wrapper_follows_the_inner_model(options):
    check_around(Net, Headed, **{"mesh": mesh(*options["on"])} if "on" in options else options)


def test_a_wrapper_that_is_unfrozen_later():
    def program(model, rank, step):
        model.frozen.requires_grad_(step > 0)
        plain_step(model, rank, step)

    assert is_sharded(check_around(Net, Headed, program).frozen)


def test_a_wrappers_frozen_parameters_are_those_of_rank_0():
    inner = sw.shard(Net())
    torch.manual_seed(rank())
    model = Headed(inner)
    plain_step(model, 0, 0)
    assert_same(model.frozen.weight, built(lambda: Headed(nn.Identity())).frozen.weight)
    model = Headed(sw.shard(Net()))
    model.unused = nn.Linear(2, 2 + rank()).requires_grad_(False)
    with pytest.raises(RuntimeError, match="different frozen parameters"):
        plain_step(model, 0, 0)


def test_a_wrapper_that_is_never_called_is_refused_at_its_step():
    model = Headed(sw.shard(Net()))
    with torch.no_grad():
        features = model.body(torch.randn(3, 6))
    model.head(features).sum().backward()
    with pytest.raises(RuntimeError, match=rf"head\.weight of a Headed .* {REFUSED}"):
        sgd(model.head.parameters()).step()
    sw.shard(model.head)
    model.head(features).sum().backward()
    sgd(model.head.parameters()).step()


def test_a_probe_whose_frozen_body_is_sharded_later_is_refused_at_its_step():
    model = nn.Sequential(Net().requires_grad_(False), nn.Linear(5, 2))
    sw.shard(model[0])
    plain_step(model, 0, 0)
    with pytest.raises(RuntimeError, match=rf"1\.weight of a Sequential .* {REFUSED}"):
        sgd(model[1].parameters()).step()


def test_a_wrapper_under_torch_compile():
    model = check_around(Net, lambda inner: torch.compile(Headed(inner), backend="eager"))
    assert is_sharded(model.head)


def test_a_wrapper_keeps_its_precision():
    precision = sw.Precision(torch.bfloat16, output_dtype=torch.float32)
    model = Headed(sw.shard(Net(), precision=precision))
    assert {plain_step(model, 0, step).dtype for step in range(2)} == {torch.float32}


@pytest.mark.needs("peft")
@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_prompts_after_sharding(kind, tmp_path):
    import peft

    def wrap(inner):
        config = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=3)
        return peft.get_peft_model(inner, config)

    def program(model, rank, step):
        tokens = torch.randint(30, (2, 5))
        model(input_ids=tokens, labels=tokens).loss.backward()

    model = check_around(lambda: published.tiny("llama"), wrap, program)
    sw.export(tmp_path, model)
    (saved,) = published.contents(tmp_path)["adapter_model.safetensors"].values()
    assert_same(model.prompt_encoder.default.embedding.weight, saved)


def test_resuming_before_the_wrappers_first_call(tmp_path):
    runs = [
        (model := built(lambda: Headed(sw.shard(Net()))), torch.optim.AdamW(model.parameters()))
        for _ in range(2)
    ]
    train(*runs[0])
    sw.save(tmp_path, *runs[0])
    train(*runs[0])
    sw.load(tmp_path, *runs[1])
    train(*runs[1])
    assert_equal(state(*runs[1]), state(*runs[0]))


def test_a_wrapper_is_left_alone_without_gradients_and_inside_gathered():
    model = Headed(sw.shard(Net()))
    with torch.no_grad():
        model(torch.randn(3, 6))
    with sw.gathered(model.body):
        plain_step(model, 0, 0)
    assert not is_sharded(model.head)
    sw.shard(model)
    plain_step(model, 0, 0)


def data():
    return torch.randn(3, 6, requires_grad=True)


USES = {
    "after": lambda model, stray: stray(model(data())[:, :1].expand(3, 6)),
    "before": lambda model, stray: model(stray(data())),
    "as the argument": lambda model, stray: model(stray.weight),
    "between": lambda model, stray: model(model(stray(data()))[:, :1].expand(3, 6)),
    "on one rank": lambda model, stray: model(stray(data()) if rank() else data()),
    "recomputed": lambda model, stray: model(checkpoint(stray, data(), use_reentrant=True)),
    "around recomputed": lambda model, stray: checkpoint(model, stray(data()), use_reentrant=True),
}


def test_a_loose_module_is_refused_on_all_ranks():
    for is_frozen in (False, True):
        model = sw.shard(Net().requires_grad_(not is_frozen))
        for name, use in USES.items():
            stray = nn.Sequential(nn.Linear(6, 6))
            with pytest.raises(RuntimeError, match=rf"0\.\w+ of a Sequential .* {REFUSED}"):
                use(model, stray[0]).sum().backward()
            assert stray[0].weight.grad is None, name
            model.zero_grad()


def test_the_cures():
    model = sw.shard(Net())
    wrapper = Headed(Net())
    sw.shard(wrapper.body)
    with pytest.raises(RuntimeError, match=REFUSED):
        plain_step(wrapper, 0, 0)
    plain_step(sw.shard(wrapper), 0, 0)
    own = nn.Linear(6, 6)
    for head in (sw.shard(nn.Linear(6, 6)), sw.shard(own, ignore=own), copy.deepcopy(own)):
        model(head(data())).sum().backward()
    scale = nn.Parameter(torch.ones(()))
    with pytest.raises(RuntimeError, match=r"of shape \[\]"):
        (scale * model(data())).sum().backward()
    kept = sw.shard(nn.ParameterList([scale]))
    (scale * (rank() + 0 * model(data()).sum())).backward()
    assert_same(kept[0].grad, torch.tensor((ranks() - 1) / 2))


@pytest.mark.cpu("DDP and FSDP2 are torch's own")
def test_what_torch_averages_is_left_alone():
    from torch.distributed._composable.replicate import replicate
    from torch.distributed.fsdp import fully_shard

    model = sw.shard(Net())
    for spread in (nn.parallel.DistributedDataParallel, replicate, fully_shard):
        head = spread(nn.Linear(6, 6))
        kinds = list(map(type, head.parameters()))
        plain_step(nn.Sequential(head, model), 0, 0)
        assert list(map(type, head.parameters())) == kinds


def test_a_backward_that_gives_them_no_gradient():
    class Two(Net):
        def forward(self, x, other):
            return super().forward(x), 2 * other

    model, plain = sw.shard(Two()), nn.Linear(6, 6)
    model(data(), plain(data()))[0].sum().backward()
    model(plain(data()), data())[0].sum().backward(inputs=list(model.parameters()))
    torch.autograd.grad(model(plain(data()), data())[0].sum(), plain.weight)
    assert plain.weight.grad is None
    if rank() == 0:
        plain(data()).sum().backward()


def test_a_plain_parameter_in_the_models_optimizer():
    model, plain = sw.shard(Net()), nn.Linear(6, 6)
    optimizer = sgd([*model.parameters(), *plain.parameters()])
    with pytest.raises(RuntimeError, match="in the same optimizer"):
        unaveraged.check_optimizer(*rebind(optimizer))
    sw.shard(plain, ignore=plain)
    unaveraged.check_optimizer(*rebind(optimizer))
