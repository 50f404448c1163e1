"""The options of `shard`, and what bad ones get."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

import shardwise as sw
from tests.harness.devices import DEVICE
from tests.harness.models import Block, Net, runtime_of, unit_names
from tests.harness.oracle import assert_same, assert_same_model, built, check, plain_step, rank

pytestmark = pytest.mark.ranks(2, transports=("p2p",), exact=True)


def refused(model, kind, message, **options):
    """The error comes on every rank, the model is as it was, and the ranks are still in step."""
    before = dict(model.named_parameters())
    keys = [set(vars(each)) for each in model.modules()]
    with pytest.raises(kind, match=message):
        sw.shard(model, **options)
    assert all(each is before[name] for name, each in model.named_parameters())
    assert [set(vars(each)) for each in model.modules()] == keys
    check(Net, steps=1)


def test_the_first_ranks_weights_and_buffers_win():
    def build(seed):
        torch.manual_seed(seed)
        model = Net()
        model.register_buffer("table", torch.randn(3, 2).t(), persistent=False)
        return model

    assert_same_model(sw.shard(build(rank())), build(0), "")


def test_other_ranks_may_bring_a_meta_model():
    with torch.device(DEVICE if rank() == 0 else "meta"):
        model = built(Net)
    assert_same_model(sw.shard(model), built(Net), "")


@pytest.mark.parametrize(
    ("units", "count"),
    [("auto", 5), (Block, 5), ("Block", 5), ([nn.Linear, "Block"], 14), (100, 5), ((), 1)],
)
def test_units(units, count):
    assert len(unit_names(check(Net, units=units))) == count


def test_units_from_a_predicate():
    model = check(Net, units=lambda module: getattr(module, "out_features", 0) == 5)
    assert unit_names(model) == ["the root unit (Net)", "unit head"]


def test_ignored_modules_and_parameters_are_untouched():
    model = Net()
    kept = [*model.blocks[1].parameters(), model.head.bias]
    sw.shard(model, ignore=[model.blocks[1], model.head.bias])
    plain_step(model, 0, 0)
    plain = [each for each in model.parameters() if not isinstance(each, DTensor)]
    assert [id(each) for each in plain] == [id(each) for each in kept]
    assert all(type(each) is nn.Parameter and each.grad is not None for each in plain)


def test_inner_choices_are_kept():
    model = Net()
    sw.shard(model.blocks[0], precision="bf16")
    sw.shard(model)
    seen = []
    for block in model.blocks[:2]:
        block.register_forward_hook(lambda m, _, out: seen.append(m.up.weight.dtype) or out.float())
    plain_step(model, 0, 0)
    assert seen == [torch.bfloat16, torch.float32]


@pytest.mark.parametrize("kind", ["mesh", "named", "group"])
def test_meshes_of_all_ranks(kind):
    meshes = {"mesh": init_device_mesh(DEVICE, (2,)), "named": sw.mesh(), "group": dist.group.WORLD}
    check(Net, mesh=meshes[kind])


@pytest.mark.ranks(3, exact=True)
def test_a_group_of_some_ranks():
    group = dist.new_group([0, 2])
    if rank() == 1:
        with pytest.raises(ValueError, match="rank 1 is not in this process group"):
            sw.shard(Net(), mesh=group)
        return
    reference, model = built(Net), sw.shard(built(Net), mesh=group)
    model(torch.full((1, 6), rank() + 1.0)).sum().backward()
    sum(reference(torch.full((1, 6), each)).sum() / 2 for each in (1.0, 3.0)).backward()
    assert_same_model(model, reference, "")
    assert bool(sw.full_state_dict(model)) == (rank() == 0)


@pytest.mark.ranks(2)
def test_a_steady_step_needs_four_rounds_and_buffers_for_a_few_units():
    allocations = []
    for depth in (16, 32):
        model = sw.shard(Net(depth), precision="bf16", units=Block)
        link, rounds = runtime_of(model).comm, []
        for _ in range(2):
            plain_step(model, 0, 0)
        before, agree = link.pool.allocations, link.agree
        link.agree = lambda *args, rounds=rounds, agree=agree: rounds.append(args) or agree(*args)
        try:
            plain_step(model, 0, 0)
        finally:
            del link.agree
        allocations.append(link.pool.allocations - before)
        assert len(rounds) == 4 and not link.pool._free
    assert allocations[0] == allocations[1] <= 16


DIFFERENCES = {
    r"head\.weight of shape \[5, 6\].*rank 1 has.*\[4, 6\]": lambda m: m.add_module(
        "head", nn.Linear(6, 4)
    ),
    r"blocks\.1\.norm\.weight.*float32.*float64": lambda m: m.blocks[1].double(),
    r"frozen parameter stem\.weight": lambda m: m.stem.requires_grad_(False),
    r"no further tensor.*rank 1 has parameter more": lambda m: m.add_module("more", Block()),
}


@pytest.mark.parametrize("message", DIFFERENCES)
def test_models_that_differ(message):
    model = Net()
    if rank() == 1:
        DIFFERENCES[message](model)
    refused(model, ValueError, f"models differ between ranks: .*{message}")


def test_options_that_differ():
    refused(Net(), ValueError, "differ.*bfloat16", precision="bf16" if rank() else None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"units": "Blok"}, "no module of class 'Blok'.*Block, LayerNorm, Linear"),
        ({"units": [Block, nn.Conv1d]}, "no module of class 'Conv1d'"),
        ({"units": 0}, "not understood"),
        ({"units": True}, "not understood"),
        ({"precision": "bf61"}, "Unknown precision 'bf61'.*'bf16', 'fp16'"),
        ({"reshard_after_forward": "no"}, "Use True"),
        ({"ignore": ["head"]}, "not a module or a parameter"),
        ({"init": print}, "for a model on the meta device"),
        ({"mesh": 2}, "not a mesh"),
    ],
)
def test_bad_options(options, message):
    refused(Net(), ValueError, message, **options)


def test_a_bad_option_on_one_rank_stops_all():
    refused(Net(), ValueError, "Unknown precision 'int4'", precision="int4" if rank() else None)


@pytest.mark.parametrize("name", ["SHARDWISE_TRANSPORT", "SHARDWISE_TIMEOUT"])
def test_bad_variables(name):
    os.environ[name] = "soon"
    with pytest.raises(ValueError, match=f"{name}='soon'"):
        sw.shard(Net())


def test_meshes_that_do_not_fit():
    with pytest.raises(ValueError, match="does not fit the 2 ranks"):
        sw.mesh(shard=3)
    refused(Net(), ValueError, "nothing says how", mesh=sw.mesh(tensor=2))
    too_large = DeviceMesh(DEVICE, [0, 1, 2], _init_backend=False)
    refused(Net(), ValueError, "does not fit the ranks", mesh=too_large)


def test_sharding_twice_or_inner_after_outer():
    model = sw.shard(built(Net))
    refused(model, RuntimeError, "sharded already. Shard each module only once")
    refused(model.blocks[0], RuntimeError, "inner modules first")
    assert_same(model(torch.ones(1, 6)), built(Net)(torch.ones(1, 6)))


def test_a_lazy_module():
    refused(nn.LazyLinear(3), ValueError, "Run one forward before sharding")
