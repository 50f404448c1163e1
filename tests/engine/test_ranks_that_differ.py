"""Ranks use other weights, in other orders, or have other amounts of work."""

import contextlib
import random

import pytest
import torch
from torch import nn

import shardwise as sw
from tests.harness.models import Block, Net, llama, net_with
from tests.harness.oracle import check, full, if_sharded, plain_step, rank

pytestmark = pytest.mark.ranks(2, 3, transports=("p2p", "collective", "strict"))


def run(model, order):
    output = model(torch.randn(3, 6), order)
    output.square().mean().backward()
    return output


@pytest.mark.parametrize("reshard", [True, False])
def test_other_units_and_orders_in_every_step(reshard):
    def program(model, rank, step):
        choose = random.Random(10 * step + rank)
        return run(model, choose.choices(range(4), k=choose.randrange(6)))

    check(Net, program, steps=8, reshard_after_forward=reshard)


def test_a_weight_that_no_rank_used_has_no_gradient():
    def program(model, rank, step):
        run(model, [0, 1, 2, 3] if step == 0 else [rank % 2])
        assert (model.blocks[3].up.weight.grad is None) == (step > 0)

    check(Net, program)


@pytest.mark.parametrize("units", ["auto", nn.Linear, ()])
def test_experts(units):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(6, 8)
            self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(8))

        def forward(self, x):
            weight, choice = self.gate(x).softmax(-1).max(-1)
            output = torch.zeros_like(x)
            for index in choice.unique().tolist():
                rows = choice == index
                output[rows] = self.experts[index](x[rows]) * weight[rows, None]
            return x + output

    check(lambda: Net(3, Experts), steps=4, units=units)


def test_one_rank_uses_no_weight_at_all():
    def forward(self, x, skip):
        return x * 2 if skip else Net.forward(self, x)

    def program(model, rank, step):
        x = torch.randn(3, 6, requires_grad=True)
        model(x, rank == step).sum().backward()
        return x.grad

    check(net_with(forward), program)


def test_ranks_call_different_children():
    def program(model, rank, step):
        model.blocks[(rank + step) % 4](torch.randn(3, 6)).square().mean().backward()

    check(Net, program)


def test_a_branch_that_only_unsynced_microbatches_of_one_rank_use():
    def program(model, rank, step):
        with if_sharded(sw.no_sync, model):
            run(model, [0, 3] if rank == step else [1])
        run(model, [1, 2] if rank else [])

    check(Net, program)


def test_join_with_a_last_batch_on_some_ranks():
    def program(model, rank, step):
        with if_sharded(sw.join, model):
            return [plain_step(model, rank, step) for _ in range((rank + step) % 3)]

    check(Net, program, steps=4)


def test_join_with_no_sync_and_uneven_microbatches():
    def program(model, rank, step):
        with if_sharded(sw.join, model):
            with if_sharded(sw.no_sync, model):
                for _ in range((rank + step) % 3):
                    plain_step(model, rank, step)
            if rank != step:
                plain_step(model, rank, step)

    def setup(self):
        self.scale = nn.Parameter(torch.tensor(0.5))

    check(net_with(lambda self, x: Net.forward(self, x) * self.scale, setup), program)


def test_join_with_evaluation_that_does_not_divide():
    def program(model, rank, step):
        with if_sharded(sw.join, model), torch.no_grad():
            scores = [model(torch.randn(3, 6)) for _ in range(2 * rank)]
        return scores, plain_step(model, rank, step)

    check(Net, program)


def test_join_where_one_rank_trains_while_another_evaluates():
    def program(model, rank, step):
        with if_sharded(sw.join, model):
            if rank == 0:
                return plain_step(model, rank, step)
            with torch.no_grad():
                return [model(torch.randn(3, 6)) for _ in range(3)]

    check(Net, program)


@pytest.mark.parametrize("in_join", [True, False])
def test_generate_with_different_lengths(in_join):
    def program(model, rank, step):
        def generate():
            prompt = torch.randint(3, 50, (1, 4))
            length = {"min_new_tokens": 1 + 3 * rank, "max_new_tokens": 1 + 3 * rank}
            return model.generate(prompt, do_sample=False, pad_token_id=0, **length)

        if not in_join:
            return generate()
        with if_sharded(sw.join, model):
            return [generate() for _ in range(1 + rank)]

    check(llama, program, steps=2)


def test_several_models_in_different_orders():
    def shard(pair):
        sw.shard(pair[0])
        sw.shard(pair[1])

    def program(pair, rank, step):
        x = torch.randn(3, 6)
        for index in (0, 1) if (rank + step) % 2 else (1, 0):
            x = pair[index](x)
        x.square().mean().backward()
        return x

    def stack():
        return nn.Sequential(Block(), Block())

    check(lambda: nn.ModuleList([stack(), stack()]), program, shard=shard)


def test_the_users_own_collectives_between_units():
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
            count = torch.ones(1)
            if hasattr(self, "_shardwise"):
                torch.distributed.all_reduce(count)
                assert count == torch.distributed.get_world_size()
        return x

    check(net_with(forward))


OUTSIDE = {
    "a penalty": lambda model, x: x * sum(p.square().sum() for p in model.parameters()) / 100,
    "a norm": lambda model, x: x * model.blocks[1].up.weight.norm(),
    "a product": lambda model, x: x @ model.stem.weight,
    "a full tensor": lambda model, x: x @ full(model.stem.weight),
}


@pytest.mark.parametrize("name", OUTSIDE)
@pytest.mark.parametrize("way", ["plain", "no_sync", "hook"])
@pytest.mark.ranks(2, 3)
def test_a_use_of_shards_before_and_between_calls(name, way):
    """Its backward is a collective, which comes while the other ranks still run their layers."""

    def program(model, rank, step):
        if way == "hook" and step == 0:
            model.stem.weight.register_hook(lambda grad: 2 * grad)
        x = torch.randn(3, 6)
        with if_sharded(sw.no_sync, model) if way == "no_sync" else contextlib.nullcontext():
            for call in range(2):
                x = model(OUTSIDE[name](model, x), range((rank + step + call) % 3))
            x.square().mean().backward()

    def forward(self, x, order):
        for index in order:
            x = self.blocks[index](x)
        return x.tanh()

    check(net_with(forward), program)


@pytest.mark.parametrize("dropped", range(3))
def test_a_rank_that_drops_one_calls_loss_between_penalties(dropped):
    def program(model, rank, step):
        losses = []
        for call in range(3):
            loss = model(torch.randn(3, 6)).square().mean()
            losses += [loss] * (rank == 0 or call != dropped) + [model.head.weight.square().sum()]
        sum(losses).backward()

    check(Net, program, steps=2)


@pytest.mark.parametrize("case", ["another head", "on one rank", "first", "a failure"])
def test_a_use_of_shards_that_only_some_backwards_reach_is_refused(case):
    def fail(*_):
        raise torch.OutOfMemoryError("No room.")

    model = sw.shard(Net())
    early = model.stem.weight.square().sum()
    hidden = model.blocks[0](torch.ones(3, 6))
    heads = [(hidden @ block.up.weight.T).sum() for block in model.blocks[1:3]]
    if case == "a failure" and rank():
        hidden.grad_fn.register_hook(fail)
    loss = {
        "another head": lambda: heads[rank() % 2],
        "on one rank": lambda: hidden.sum() if rank() else heads[0],
        "first": lambda: hidden.sum() if rank() else hidden.sum() + early,
        "a failure": lambda: hidden.sum() + early,
    }[case]()
    error = torch.OutOfMemoryError if case == "a failure" else RuntimeError
    with pytest.raises(error, match=r"another rank's does not|failed during|No room"):
        loss.backward()
    model.zero_grad()
    plain_step(model, 0, 0)
