"""Parameters and gradients that the user removes or replaces on a sharded model."""

import contextlib
import copy
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from shardwise import fsdp
from shardwise._weights.unit import weight_of
from tests.harness.models import Net, unit_names
from tests.harness.oracle import (
    assert_same,
    built,
    check,
    if_sharded,
    is_sharded,
    plain_step,
    rank,
    sgd,
)

pytestmark = pytest.mark.ranks(2, transports=("p2p",))


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4)))


def test_a_copy_lacks_a_parameter_that_was_set_to_none():
    model, x = sw.shard(built(layers)), torch.ones(2, 4)
    model[0].bias = None
    copied = copy.deepcopy(model)
    assert copied[0].bias is None
    with torch.no_grad():
        assert_same(copied(x), model(x))


@pytest.mark.parametrize("grows", [False, True])
@pytest.mark.parametrize("place", ["0", "1"])
def test_a_parameter_that_is_put_straight_into_the_table_is_refused(place, grows):
    model = sw.shard(built(layers))
    model.get_submodule(place)._parameters["bias"] = nn.Parameter(torch.ones(4))
    if grows:
        model.append(nn.Linear(4, 4))
    with pytest.raises(RuntimeError, match="not through `_parameters`"):
        model(torch.ones(2, 4)).sum().backward()
        sgd(model.parameters()).step()


@pytest.mark.parametrize("way", ["plain", "no_sync", "hook", "no all-reduce"])
def test_a_backward_adds_to_a_full_gradient_that_the_user_has_assigned(way):
    plain, model, x = built(layers), built(layers), torch.ones(2, 4)
    if way == "no all-reduce":
        fsdp.fully_shard(model, mesh=sw.mesh(replicate=2)).set_requires_all_reduce(False)
    else:
        sw.shard(model)
    for each in (plain, model):
        each[0].weight.grad = torch.arange(16.0).view(4, 4)
        if way == "hook":
            each[0].weight.register_hook(lambda grad: 2 * grad)
        with if_sharded(sw.no_sync, each) if way == "no_sync" else contextlib.nullcontext():
            each(x).sum().backward()
        if isinstance(each, fsdp.FSDPModule):
            each.set_requires_all_reduce(True)
        each(x).sum().backward()
    assert_same(model[0].weight.grad.full_tensor(), plain[0].weight.grad)


def test_a_flat_buffer_of_gradients_is_refused():
    model, flat = sw.shard(built(layers)), torch.zeros(20)
    model[0].weight.grad, model[0].bias.grad = flat[:16].view(4, 4), flat[16:]
    with pytest.raises(RuntimeError, match="whose memory is also in use elsewhere"):
        model(torch.ones(2, 4)).sum().backward()
    model.zero_grad()
    plain = built(layers)
    for each in (plain, model):
        each(torch.ones(2, 4)).sum().backward()
    assert_same(model[0].weight.grad, plain[0].weight.grad)


def test_a_small_head_that_is_replaced_is_freed():
    model, heads = sw.shard(built(layers), units=[]), []
    for _ in range(4):
        model[0] = nn.Linear(4, 4)
        model(torch.ones(2, 4)).sum().backward()
        heads.append(weakref.ref(weight_of(model[0].weight).unit))
    assert heads[0]() is None and heads[-1]() is not None


def test_a_graph_frees_its_units_in_the_same_order_on_all_ranks():
    """Otherwise each rank would wait for the others to free a different one."""
    model = sw.shard(nn.Sequential(*(nn.Linear(4, 4) for _ in range(8))), units=nn.Linear)
    output, freed = model(torch.ones(2, 4)), []
    for index, layer in enumerate(model):
        weakref.finalize(weight_of(layer.weight).unit, freed.append, index)
    del model, layer, output
    orders = [None, None]
    dist.all_gather_object(orders, freed)
    assert len(freed) == 8 and orders[0] == orders[1]


def test_a_block_that_is_deleted_is_freed():
    model = sw.shard(Net())
    plain_step(model, 0, 0)
    unit = weakref.ref(weight_of(model.blocks[1].up.weight).unit)
    del model.blocks[1]
    plain_step(model, 0, 1)
    assert unit() is None


def test_a_block_that_is_taken_out_and_put_back():
    removed = {}

    def program(model, rank, step):
        if step == 1:
            removed[model] = model.blocks.pop(1).requires_grad_(False)
        if step == 2:
            model.blocks.insert(1, removed.pop(model).requires_grad_(True))
        with if_sharded(sw.no_sync, model):
            plain_step(model, rank, step)
        plain_step(model, rank, step)

    assert len(unit_names(check(Net, program, steps=4, clip=0.1))) == 5


def shifted(model, x):
    """Uses the new parameter before the call that shards it."""
    return model(x * model.gain + model.gain).square().mean()


@pytest.mark.parametrize("way", ["plain", "no_sync", "hook", "on one rank", "outside only"])
def test_a_new_parameter_that_is_used_before_the_next_call(way):
    def program(model, rank, step):
        x = torch.randn(3, 6)
        if step == 0:
            model.gain = nn.Parameter(torch.arange(6.0) / 4)
            if way == "hook":
                model.gain.register_hook(lambda grad: 2 * grad)
        if way == "no_sync":
            with if_sharded(sw.no_sync, model):
                shifted(model, x).backward()
        if way == "on one rank" and rank and step == 0:
            model(x).sum().backward()
        elif way == "outside only":
            (model.gain.square().sum() + model(x).sum()).backward()
        else:
            shifted(model, x).backward()

    assert is_sharded(check(Net, program, steps=1))


def test_the_gradient_of_such_a_parameter_is_not_taken_in_part():
    model = sw.shard(Net())
    model.gain = nn.Parameter(torch.ones(6))
    loss = shifted(model, torch.ones(3, 6))
    with pytest.raises(RuntimeError, match="used before the call that sharded it"):
        torch.autograd.grad(loss, model.gain)


def test_such_a_parameter_runs_its_hook_once():
    model, seen = sw.shard(Net()), []
    model.gain = nn.Parameter(torch.ones(6))
    model.gain.register_post_accumulate_grad_hook(lambda each: seen.append(each.grad.clone()))
    shifted(model, torch.ones(3, 6) * rank()).backward()
    assert_same(seen, [model.gain.grad.full_tensor()])


def test_such_a_parameter_is_refused_if_it_differs_between_the_ranks():
    model = sw.shard(Net())
    model.gain = nn.Parameter(torch.full([6], 1.0 + rank()))
    with pytest.raises(RuntimeError, match="with different values on the ranks"):
        shifted(model, torch.ones(3, 6)).backward()
    model.zero_grad()
    shifted(model, torch.ones(3, 6)).backward()
    assert_same(model.gain, torch.ones(6))


def test_a_new_head_that_trains_on_earlier_features():
    def program(model, rank, step):
        model.head = built(lambda: nn.Linear(6, 2))
        model.head(torch.arange(6.0) * (rank + 1)).square().mean().backward()
        assert is_sharded(model.head) == is_sharded(model.stem)

    check(Net, program, steps=1, clip=0.1)


def test_fp32_values_are_not_rounded_into_a_new_16_bit_head():
    model, values = sw.shard(Net().bfloat16(), precision="bf16"), built(Net).state_dict()
    model.head = nn.Linear(6, 5, dtype=torch.bfloat16)
    model.load_state_dict({"stem.bias": values["stem.bias"]}, strict=False)
    assert not is_sharded(model.head)  # So one rank may still initialise it.
    model.load_state_dict(values)
    assert_same(model.state_dict(), values, rtol=0, atol=0)


def test_a_new_head_that_first_runs_in_inference_mode():
    def program(model, rank, step):
        if step == 0:
            model.head = built(lambda: nn.Linear(6, 2))
            with torch.inference_mode():
                model(torch.ones(3, 6))
        for _ in range(2):
            model.zero_grad()
            model(torch.ones(3, 6)).square().mean().backward()
            sgd(model.parameters()).step()

    check(Net, program, steps=1)


def test_a_new_head_is_not_sharded_inside_join():
    model = sw.shard(Net())
    with pytest.raises(RuntimeError, match="cannot be done inside"), sw.join(model):
        model.head = nn.Linear(6, 2)
        plain_step(model, 0, 0)
    plain_step(model, 0, 0)
    assert is_sharded(model.head)


def test_gradients_that_are_slices_of_their_concatenation():
    flat = {}

    def program(model, rank, step):
        for order in (None, [0], None):
            model(torch.ones(3, 6), order).square().mean().backward()
            if order == [0] and is_sharded(model):
                with pytest.raises(RuntimeError, match="no longer has its values"):
                    flat[model].norm()
            flat[model] = torch.cat([each.grad.flatten() for each in model.parameters()]) / 2
            parts = flat[model].split([each.numel() for each in model.parameters()])
            for parameter, part in zip(model.parameters(), parts, strict=True):
                parameter.grad = part.view(parameter.shape)

    check(Net, program, steps=2)


def test_a_penalty_alone_adds_to_a_full_gradient():
    plain, model = built(layers), sw.shard(built(layers))
    for each in (plain, model):
        each[0].weight.grad = torch.arange(16.0).view(4, 4)
        each[0].weight.square().sum().backward()
    assert_same(model[0].weight.grad, plain[0].weight.grad)
