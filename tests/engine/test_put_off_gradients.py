"""Gradients whose reduction is put off, by `no_sync` or by `set_requires_all_reduce(False)`."""

import contextlib

import pytest
import torch

import shardwise as sw
from shardwise import fsdp
from tests.harness.models import Net
from tests.harness.oracle import (
    assert_same,
    assert_same_model,
    built,
    check,
    if_sharded,
    is_sharded,
    mesh,
    plain_step,
    rank,
)

pytestmark = pytest.mark.ranks(2, transports=("p2p",))
both_ways = pytest.mark.parametrize("way", ["no_sync", "no all-reduce"])


def shard(way, model):
    return sw.shard(model) if way == "no_sync" else fsdp.fully_shard(model, mesh=mesh(replicate=2))


@contextlib.contextmanager
def put_off(model, is_on=True):
    if not is_on or not is_sharded(model):
        yield
    elif isinstance(model, fsdp.FSDPModule):
        model.set_requires_all_reduce(False)
        yield
        model.set_requires_all_reduce(True)
    else:
        with sw.no_sync(model):
            yield


def by_blocks(way, model):
    for block in model.blocks if way != "no_sync" else ():
        shard(way, block)
    return shard(way, model)


@both_ways
@pytest.mark.ranks(2, 4)
def test_a_penalty_while_ranks_skip_different_blocks(way):
    def program(model, rank, step):
        for is_last in (False, False, True):
            with put_off(model, not is_last):
                output = model(torch.randn(3, 6), [each for each in range(4) if each != rank])
                penalty = sum(each.square().sum() for each in model.parameters())
                (output.square().mean() + 0.01 * penalty).backward()

    check(Net, program, shard=lambda model: by_blocks(way, model), steps=2)


@both_ways
def test_ranks_that_reach_their_last_microbatch_at_different_times(way):
    def program(model, rank, step):
        with if_sharded(sw.join, model):
            for index in range(2 * rank + 1):
                with put_off(model, index < 2 * rank):
                    plain_step(model, rank, step)

    check(Net, program, shard=lambda model: by_blocks(way, model), steps=2)


@both_ways
def test_a_hook_that_is_added_after_zeroing(way):
    def program(model, rank, step):
        with put_off(model):
            plain_step(model, rank, step)
        model.zero_grad(set_to_none=False)
        model.head.weight.register_hook(lambda grad: 2 * grad)
        plain_step(model, rank, step)

    check(Net, program, shard=lambda model: shard(way, model), steps=1)


@both_ways
def test_gradients_that_are_replaced_or_given_to_another_model(way):
    batches, results = torch.arange(36.0).view(2, 3, 6) / 36, []
    for prepare in (lambda model: model, lambda model: shard(way, model)):
        model, other = prepare(built(Net)), prepare(built(Net))
        x = batches[rank()] if is_sharded(model) else batches
        with put_off(model):
            model(x).mean().backward()
        for source, target in zip(model.parameters(), other.parameters(), strict=True):
            target.grad, source.grad = source.grad, source.grad / 2
        held = [each.grad for each in model.parameters()]
        model(x).mean().backward()
        if is_sharded(other):
            norm = sw.clip_grad_norm_(other, 0.1)
        else:
            norm = torch.nn.utils.clip_grad_norm_(other.parameters(), 0.1)
        results.append((other, [norm, *held]))
    assert_same_model(results[1][0], results[0][0], "after the clip")
    assert_same(results[1][1], results[0][1])


@pytest.mark.parametrize("held", ["grad", "data"])
@both_ways
def test_gradients_that_the_user_holds_follow_an_accumulation(way, held):
    plain, model = built(Net), shard(way, built(Net))
    batches, results = torch.arange(36.0).view(2, 3, 6) / 36, []
    for each in (plain, model):
        x = batches if each is plain else batches[rank()]
        each(x).mean().backward()
        grads = [p.grad if held == "grad" else p.grad.data for p in each.parameters()]
        for _ in range(2):
            for grad in grads:
                grad.zero_()
            with put_off(each):
                each(x).mean().backward()
            each(x).square().mean().backward()
            for grad in grads:
                grad.mul_(0.5)
        results.append([*grads, *(p.grad for p in each.parameters())])
    assert_same(results[1], results[0])


def test_what_would_miss_a_gradient_that_is_put_off_is_refused():
    model = sw.shard(Net())
    plain_step(model, 0, 0)
    alias, view = model.head.weight.grad.data, model.head.weight.grad.view(-1)
    with sw.no_sync(model):
        plain_step(model, 0, 0)
    with pytest.raises(RuntimeError, match="a new hook would act on those too"):
        model.head.weight.register_hook(lambda grad: 2 * grad)
    later = model.head.weight.grad.detach()
    for use in (alias.zero_, alias.norm, alias.to_local, view.sum):
        with pytest.raises(RuntimeError, match="no longer has its values"):
            use()
    plain_step(model, 0, 0)
    assert_same(view, model.head.weight.grad.full_tensor().view(-1))
    with pytest.raises(RuntimeError, match="no longer has its values"), torch.no_grad():
        torch._foreach_mul_([later], 0.5)
