"""Every way to reach a weight, and several models in one loop."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardwise as sw
from tests.harness.models import Block, Net, llama, net_with
from tests.harness.oracle import BF16, check, plain_step, rank

pytestmark = pytest.mark.ranks(2)


class Coder(Net):
    def encode(self, x):
        return self.blocks[0](x) @ self.stem.weight

    def decode(self, batch):
        return self.head(self.blocks[1](batch["code"])) * self.blocks[2].norm.weight[0]

    def penalty(self):
        return sum(each.square().sum() for each in self.parameters())

    def describe(self, x):
        return x.shape, self.stem.weight.shape, next(self.parameters()).device.type

    def training_step(self, batch, optimizer):
        loss = self(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return self(batch).detach()


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_custom_methods(precision):
    def program(model, rank, step):
        output = model.decode({"code": model.encode(torch.randn(3, 6))}).float()
        (output.square().mean() + 0.01 * model.penalty()).backward()
        return output

    check(Coder, program, precision=precision, tolerance=precision and BF16)


def test_a_method_that_needs_no_weight_may_run_on_one_rank():
    model = sw.shard(Coder())
    if rank() == 0:
        assert model.describe(torch.ones(2))[:2] == ((2,), (6, 6))
    plain_step(model, 0, 0)


def test_a_method_that_trains():
    def program(model, rank, step):
        torch.manual_seed(step)  # One batch for all, since the replicas step on their own.
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return model.training_step(torch.randn(3, 6), optimizer)

    check(Coder, program)


def test_children_and_forward_called_directly():
    def program(model, rank, step):
        x = model.blocks[2].up(model.blocks[1].forward(torch.randn(3, 6)))
        model.head(model.blocks[3].down(x)).square().mean().backward()

    check(Net, program)


def test_a_parent_reads_its_childrens_weights():
    def forward(self, x):
        for block in self.blocks:
            x = block(functional.linear(x, block.up.weight[:6], block.down.bias))
        return x

    check(net_with(forward))


def test_weights_from_a_list_a_closure_and_an_argument():
    def setup(self):
        self.listed = [self.blocks[1].up.weight]
        bias = self.blocks[2].down.bias
        self.shift = lambda x: x + bias

    def forward(self, x, extra):
        return self.shift(x) @ self.listed[0].T + extra

    def program(model, rank, step):
        model(torch.randn(3, 6), model.blocks[0].up.bias).square().mean().backward()

    check(net_with(forward, setup), program)


def test_a_unit_called_twice_and_one_block_in_every_layer():
    def build():
        model = Net()
        model.blocks[2] = model.blocks[3] = model.blocks[0]
        return model

    check(build)


@pytest.mark.parametrize("inner_first", [True, False])
def test_weights_tied_across_units(inner_first):
    def build():
        model = Net()
        model.blocks[3].up.weight = model.blocks[0].up.weight
        model.blocks[2].norm = model.blocks[1].norm
        return model

    def shard(model):
        for block in model.blocks if inner_first else ():
            sw.shard(block)
        sw.shard(model)

    model = check(build, shard=shard)
    assert model.blocks[3].up.weight is model.blocks[0].up.weight


def test_signatures_survive():
    model = llama()
    before = [inspect.signature(each) for each in (model.forward, model.generate)]
    sw.shard(model)
    assert [inspect.signature(each) for each in (model.forward, model.generate)] == before


def test_a_forward_that_was_replaced_on_the_instance():
    def build():
        model = Net()
        original = model.blocks[1].forward
        model.blocks[1].forward = lambda x: original(x) * 2
        return model

    check(build)


def shard_each(models):
    for model in models:
        sw.shard(model)


def test_student_and_teacher():
    def program(pair, rank, step):
        x = torch.randn(3, 6)
        output = pair[0](x)
        with torch.no_grad():
            target = pair[1](x)
            for own, followed in zip(pair[1].parameters(), pair[0].parameters(), strict=True):
                own.lerp_(followed, 0.1)
        functional.mse_loss(output, target).backward()

    check(lambda: nn.ModuleList([Net(), Net()]), program, shard=shard_each)


def test_generator_and_discriminator():
    def program(pair, rank, step):
        generator, critic = pair
        fake = generator(torch.randn(3, 6))
        loss = critic(fake).mean() - critic(torch.randn(3, 6)).mean()
        loss.backward(inputs=list(critic.parameters()))
        critic.requires_grad_(False)
        critic(fake).square().mean().backward()
        critic.requires_grad_(True)

    def build():
        return nn.ModuleList([nn.Sequential(Block(), Block()), Net()])

    check(build, program, shard=shard_each)


def test_policy_and_frozen_reference():
    references = {}

    def program(model, rank, step):
        if step == 0:
            references[model] = copy.deepcopy(model).requires_grad_(False)
        x = torch.randn(3, 6)
        gap = model(x) - references[model](x)
        (gap - 1).square().mean().backward()
        return gap

    check(Net, program)


def test_a_sharded_model_inside_a_plain_one():
    check(lambda: nn.Sequential(Net(), nn.Tanh()), shard=lambda model: sw.shard(model[0]))


@pytest.mark.ranks(2, transports=("p2p",))
def test_a_compiled_function_that_is_given_weights():
    compiled = torch.compile(lambda *args: functional.linear(*args).tanh(), backend="aot_eager")

    class Custom(Block):
        def forward(self, x):
            return x + self.down(compiled(x, self.up.weight, self.up.bias))

    check(lambda: Net(block=Custom))
