"""A 16-bit weight gets an fp32 shard when it first trains."""

import copy
import functools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shardwise as sw
from shardwise import fsdp
from tests.harness.models import Net
from tests.harness.oracle import (
    BF16,
    assert_same,
    average_gradients,
    built,
    full,
    plain_step,
    rank,
    ranks,
)

pytestmark = pytest.mark.ranks(2, transports=("p2p",))
EXACT = {"rtol": 0, "atol": 0}
adamw = functools.partial(torch.optim.AdamW, lr=1e-5)
adagrad = functools.partial(torch.optim.Adagrad, lr=1e-3, foreach=True)


def half(build=Net, dtype=torch.bfloat16, **options):
    return sw.shard(built(build).to(dtype), **{"precision": "bf16", **options})


def dtypes(module):
    return {dtype for each in module.parameters() for dtype in (each.dtype, each.to_local().dtype)}


def train(model, optimizer, steps):
    for step in steps:
        torch.manual_seed(10 * step + rank())
        plain_step(model, rank(), step)
        optimizer.step()
        optimizer.zero_grad()


def values(model):
    return {name: full(each).clone() for name, each in model.state_dict().items()}


@pytest.mark.parametrize(
    ("make", "dtype", "options"),
    [
        (adamw, torch.bfloat16, {}),
        (torch.optim.Adagrad, torch.bfloat16, {"offload": True}),
        (adagrad, torch.float16, {"precision": "fp16", "recompute": True}),
    ],
    ids=["adamw", "offload", "fp16"],
)
def test_it_trains_as_an_fp32_model_with_those_values(make, dtype, options):
    model = built(Net).to(dtype)
    expected = sw.shard(copy.deepcopy(model).float(), **{"precision": "bf16", **options})
    optimizer = make(model.parameters())
    sw.shard(model, **{"precision": "bf16", **options})
    shards = list(model.parameters())
    train(model, optimizer, range(3))
    train(expected, make(expected.parameters()), range(3))
    assert_same(values(model), values(expected), **EXACT)
    assert all(a is b for a, b in zip(shards, model.parameters(), strict=True))


def test_small_updates_add_up_as_in_one_process():
    model, replicas = half(), [built(Net).bfloat16().float() for _ in range(ranks())]
    before = values(replicas[0])
    train(model, torch.optim.SGD(model.parameters(), 1e-3), [0])
    for index, replica in enumerate(replicas):
        torch.manual_seed(index)
        plain_step(replica, index, 0)
    average_gradients(replicas)
    for name, each in replicas[0].named_parameters():
        assert_same((before[name] - values(model)[name]) * 1e3, each.grad, name, **BF16)


def test_only_what_trains_is_promoted():
    model = half()
    twin = copy.deepcopy(model)
    with torch.no_grad():
        model(torch.randn(3, 6))
    assert dtypes(model) == {torch.bfloat16}
    model.blocks.requires_grad_(False)
    optimizer = adagrad(model.parameters())
    train(model, optimizer, [0])
    assert dtypes(model.head) == {torch.float32} and dtypes(model.blocks) == {torch.bfloat16}
    model.blocks[0].requires_grad_()
    model.head = nn.Linear(6, 5).bfloat16()
    train(model, optimizer, [1])
    assert dtypes(model.blocks[0]) == dtypes(model.head) == {torch.float32}
    assert optimizer.state[model.blocks[0].up.weight]["sum"].dtype == torch.float32
    assert dtypes(model.blocks[1]) == dtypes(twin) == {torch.bfloat16}
    plain_step(twin, 0, 0)
    assert dtypes(twin) == {torch.float32}


def test_an_earlier_gradient_is_kept():
    model, expected = half(), half()
    model.head.bias.grad = torch.ones_like(model.head.bias)
    for each in (model, expected):
        torch.manual_seed(rank())
        plain_step(each, 0, 0)
    assert_same(model.head.bias.grad, full(expected.head.bias.grad) + 1)


def test_earlier_aliases_follow_and_earlier_views_are_refused():
    model = half()
    state, data, view = model.state_dict(), model.head.bias.data, model.head.weight.data.view(-1)
    train(model, adamw(model.parameters()), [0])
    data.fill_(1 / 3)
    assert_same(model.head.bias, torch.full((5,), 1 / 3), **EXACT)
    assert_same(state, values(model), **EXACT)
    for mode in (torch.enable_grad, torch.no_grad):
        with pytest.raises(RuntimeError, match="Take the view again"), mode():
            view.clamp_(-0.1, 0.1)


def test_a_norm_takes_its_running_statistics_along():
    def build():
        return nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))

    model = copy.deepcopy(half(build))
    model[1].bias.requires_grad_(False)
    train(model, adamw(model.parameters()), range(2))
    assert dtypes(model) == {model[1].running_var.dtype} == {torch.float32}


def test_shards_keep_their_dtype_on_request_and_as_in_fsdp2():
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16)
    for model in (
        half(precision=sw.Precision(torch.bfloat16, master_weights=False)),
        fsdp.fully_shard(built(Net).bfloat16(), mp_policy=policy),
    ):
        train(model, adamw(model.parameters()), [0])
        assert dtypes(model) == {torch.bfloat16}


def test_a_rank_without_work_follows():
    models = half(), sw.shard(built(Net).bfloat16().float(), precision="bf16")
    for model in models:
        torch.manual_seed(0)
        with sw.join(model):
            if rank() == 0:
                plain_step(model, 0, 0)
    assert_same(*([full(each.grad) for each in m.parameters()] for m in models), **EXACT)


@pytest.mark.parametrize("way", ["load", "model first", "optimizer first", "dcp"])
def test_a_run_resumes_bit_for_bit(way, tmp_path):
    model, fresh = half(), half()
    optimizer, other = adamw(model.parameters()), adamw(fresh.parameters())
    model.stem.requires_grad_(False)
    train(model, optimizer, range(2))
    if way == "load":
        sw.save(tmp_path / "run", model, optimizer)
        fresh.head.requires_grad_(False)  # As where a schedule unfreezes it after loading.
        sw.load(tmp_path / "run", fresh, other)
        fresh.head.requires_grad_()
    elif way == "dcp":
        dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=tmp_path)
        fresh.stem.requires_grad_(False)
        dcp.load(states := dict(enumerate(get_state_dict(fresh, other))), checkpoint_id=tmp_path)
        set_state_dict(fresh, other, model_state_dict=states[0], optim_state_dict=states[1])
    else:
        loads = [(fresh, values(model)), (other, copy.deepcopy(optimizer.state_dict()))]
        for target, state in loads[:: 1 if way == "model first" else -1]:
            target.load_state_dict(state)
    fresh.stem.requires_grad_(False)
    assert dtypes(fresh.stem) == {torch.bfloat16}
    train(model, optimizer, range(2, 4))
    train(fresh, other, range(2, 4))
    assert_same(values(fresh), values(model), **EXACT)


def test_a_frozen_base_stays_narrow_whatever_it_loads():
    model = half().requires_grad_(False)
    model.load_state_dict(built(Net).state_dict())
    assert dtypes(model) == {torch.bfloat16}


def test_a_load_inside_gathered_does_not_round():
    model = half()
    with pytest.raises(RuntimeError, match="would round"), sw.gathered(model, writeback=True):
        model.load_state_dict(built(Net).state_dict())


def test_the_plan_counts_master_weights():
    def parts(model, precision="bf16"):
        return sw.plan(model, ranks=2, precision=precision).to_dict()["parts"]

    assert parts(Net().bfloat16()) == parts(Net())
    narrow = parts(Net().bfloat16(), sw.Precision(torch.bfloat16, master_weights=False))
    frozen = Net().bfloat16()
    frozen.blocks.requires_grad_(False)
    assert narrow["shards"] < parts(frozen)["shards"] < parts(Net())["shards"]
