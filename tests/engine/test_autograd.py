"""Whatever autograd allows in one process, and what it refuses."""

import functools

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jacrev, jvp, vmap
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from tests.harness.devices import IS_SIMULATED
from tests.harness.models import Block, Net, language_step, llama, net_with
from tests.harness.oracle import (
    assert_same,
    built,
    check,
    full,
    if_sharded,
    plain_step,
    rank,
    ranks,
)

pytestmark = pytest.mark.ranks(2)


def batches():
    torch.manual_seed(1)
    return torch.randn(ranks(), 3, 6)


def mean_loss(model):
    return sum(model(x).square().mean() for x in batches()) / ranks()


def own_loss(model):
    return model(batches()[rank()]).square().mean()


@pytest.mark.parametrize("reshard", [True, False])
def test_several_forwards_before_one_backward(reshard):
    def program(model, rank, step):
        first, second = model(torch.randn(3, 6)), model(torch.randn(3, 6), [3, 1])
        model(torch.randn(3, 6))  # Its graph is dropped.
        (first * second).mean().backward()

    check(Net, program, reshard_after_forward=reshard)


def test_backwards_in_another_order_than_their_forwards():
    def program(model, rank, step):
        for loss in [model(torch.randn(3, 6)).square().mean() for _ in range(3)]:
            loss.backward()

    check(Net, program)


def test_retain_graph():
    def program(model, rank, step):
        output = model(torch.randn(3, 6))
        output.mean().backward(retain_graph=True)
        output.square().mean().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            output.sum().backward()

    check(Net, program)


def test_grad_to_inputs_leaves_weights_alone():
    def program(model, rank, step):
        x = torch.randn(3, 6, requires_grad=True)
        return torch.autograd.grad(model(x).square().sum(), x)

    check(Net, program)


def test_grad_to_parameters_is_the_mean_and_leaves_grad_alone():
    reference, model = built(Net), sw.shard(built(Net))
    for pick in (slice(None), slice(3, 9), slice(-1, None)):
        expected = torch.autograd.grad(mean_loss(reference), list(reference.parameters())[pick])
        assert_same(torch.autograd.grad(own_loss(model), list(model.parameters())[pick]), expected)
    assert all(each.grad is None for each in model.parameters())


def test_grad_to_a_weight_that_only_another_rank_used():
    reference, model = built(Net), sw.shard(built(Net))
    loss = sum(reference(x, [r]).sum() for r, x in enumerate(batches())) / ranks()
    expected = torch.autograd.grad(loss, list(reference.parameters()), allow_unused=True)
    loss = model(batches()[rank()], [rank()]).sum()
    assert_same(torch.autograd.grad(loss, list(model.parameters()), allow_unused=True), expected)


def test_backward_to_chosen_inputs():
    def program(model, rank, step):
        chosen = [model.blocks[1].up.weight, model.head.bias]
        model(torch.randn(3, 6)).square().mean().backward(inputs=chosen)

    check(Net, program)


def test_gradient_penalty():
    def program(model, rank, step):
        x = torch.randn(3, 6, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (slope.norm(dim=1) - 1).square().mean().backward()

    check(Net, program)


def test_derivative_inside_forward():
    def forward(self, x):
        x = x.requires_grad_()
        return torch.autograd.grad(Net.forward(self, x).sum(), x, create_graph=True)[0]

    check(net_with(forward))


def test_hessian_vector_product():
    def product(model, loss):
        parameters = list(model.parameters())
        grads = torch.autograd.grad(loss, parameters, create_graph=True)
        return torch.autograd.grad(sum(each.sin().sum() for each in full(grads)), parameters)

    reference, model = built(Net), sw.shard(built(Net))
    assert_same(product(model, own_loss(model)), product(reference, mean_loss(reference)))


def test_torch_func_over_inputs():
    def program(model, rank, step):
        x = torch.randn(3, 6)
        results = [vmap(model)(x), jvp(model, (x,), (x,)), vmap(jacrev(model))(x)]
        results += [grad(lambda x: model(x).sum())(x), torch.func.hessian(model)(x[0])]
        results.append(torch.autograd.functional.jacobian(model, x, vectorize=True))
        (results[0].mean() + results[2].square().mean()).backward()
        return results

    check(Net, program, steps=2)


def test_torch_func_over_parameters():
    def loss(parameters, model, x):
        return functional_call(model, parameters, (x,)).square().mean()

    reference, model = built(Net), sw.shard(built(Net))
    for transform in (grad(loss), vmap(grad(loss), in_dims=(None, None, 0))):
        each = [transform(dict(reference.named_parameters()), reference, x) for x in batches()]
        expected = {name: sum(one[name] for one in each) / ranks() for name in each[0]}
        detached = {name: value.detach() for name, value in model.named_parameters()}
        assert_same(transform(detached, model, batches()[rank()]), expected)


def test_functional_call_with_weights_made_from_the_shards():
    def program(model, rank, step):
        halves = {name: value / 2 for name, value in model.named_parameters()}
        functional_call(model, halves, (torch.randn(3, 6),)).square().mean().backward()
        plain_step(model, rank, step)

    check(Net, program)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, on_ctx):
        ctx.save_for_backward(x, None if on_ctx else weight)
        ctx.weight = weight.detach().t() if on_ctx else None
        return x @ weight.t()

    @staticmethod
    def backward(ctx, output):
        x, weight = ctx.saved_tensors
        return output @ (ctx.weight.t() if weight is None else weight), output.t() @ x, None


@pytest.mark.parametrize("on_ctx", [True, False])
def test_custom_function(on_ctx):
    class Custom(Block):
        def forward(self, x):
            return x + self.down(Product.apply(x, self.up.weight, on_ctx).tanh())

    check(lambda: Net(block=Custom))


def test_custom_function_given_a_parameter_from_a_list():
    class Custom(Block):
        def forward(self, x):
            return x + self.down(Product.apply(x, next(self.up.parameters()), False).tanh())

    check(lambda: Net(block=Custom))


def test_hand_written_recomputation_with_grad_inside_backward():
    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, block, x, *parameters):
            ctx.block, ctx.x, ctx.parameters = block, x, parameters
            return block(x)

        @staticmethod
        def backward(ctx, output):
            x = ctx.x.detach().requires_grad_()
            with torch.enable_grad():
                again = ctx.block(x)
            return None, *torch.autograd.grad(again, (x, *ctx.parameters), output)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = Recompute.apply(block, x, *block.parameters())
        return x

    check(net_with(forward))


def test_module_hooks():
    def build():
        model = Net()
        model.seen = []
        block = model.blocks[1]
        block.register_forward_pre_hook(lambda m, args: args[0] * m.norm.weight)
        block.register_forward_hook(lambda m, args, output: output + m.down.bias)
        block.up.register_full_backward_hook(lambda m, ins, outs: (ins[0] * 2,))
        block.register_full_backward_pre_hook(lambda m, _: model.seen.append(m.up.weight.sum()))
        return model

    def program(model, rank, step):
        plain_step(model, rank, step)
        return model.seen

    check(build, program)


@pytest.mark.parametrize("before_sharding", [True, False])
def test_parameter_hooks_fire_on_ranks_that_skipped_the_unit(before_sharding):
    mask = torch.arange(66.0).view(11, 6) % 2
    seen = []

    def hook_up(model):
        model.blocks[0].up.weight.register_hook(lambda grad: grad * mask)
        model.blocks[3].up.weight.register_hook(lambda grad: grad * 3)
        model.blocks[0].up.bias.register_post_accumulate_grad_hook(seen.append)
        return model

    def program(model, rank, step):
        if step == 0 and not before_sharding:
            hook_up(model)
        seen.clear()
        model(torch.randn(3, 6), [0, 1] if rank == 0 else [2]).square().mean().backward()
        assert len(seen) == (rank == 0 or hasattr(model, "_shardwise"))

    check(lambda: hook_up(Net()) if before_sharding else Net(), program)


def test_optimizer_in_backward():
    def train(model, loss):
        for parameter in model.parameters():
            optimizer = torch.optim.Adam([parameter], lr=0.01, eps=1e-3)
            parameter.register_post_accumulate_grad_hook(
                lambda _, optimizer=optimizer: (optimizer.step(), optimizer.zero_grad())[0]
            )
        for _ in range(3):
            loss(model).backward()
        return dict(model.named_parameters())

    assert_same(train(sw.shard(built(Net)), own_loss), train(built(Net), mean_loss))


def test_autocast():
    def program(model, rank, step):
        with torch.autocast(torch.get_default_device().type, torch.bfloat16):
            output = model(torch.randn(3, 6))
        output.float().square().mean().backward()
        return output

    check(Net, program, tolerance={"rtol": 0.02, "atol": 2e-3})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("reshard", [True, False])
def test_evaluation_before_and_between_forward_and_backward(mode, reshard):
    def program(model, rank, step):
        with mode():
            before = model(torch.randn(3, 6))
        loss = model(torch.randn(3, 6)).square().mean()
        with mode():
            between = model(torch.randn(3, 6))
        loss.backward()
        return before, between

    check(Net, program, reshard_after_forward=reshard)


def test_grad_mode_changes_inside_forward():
    def forward(self, x):
        with torch.no_grad():
            target = self.blocks[0](self.stem(x))
        return self.blocks[0](self.stem(x * 2)) - target

    check(net_with(forward))


def _selective():
    return checkpointing.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


FORMS = {
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "non-reentrant": functools.partial(checkpoint, use_reentrant=False),
    "selective": functools.partial(checkpoint, use_reentrant=False, context_fn=_selective),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("around", ["block", "inside", "two blocks", "model", "nested"])
def test_checkpointing(form, around):
    wrap = FORMS[form]

    class Inside(Block):
        def forward(self, x):
            return x + wrap(lambda x: self.down(self.up(x * self.norm.weight).relu()), x)

    class Model(Net):
        def forward(self, x, order):
            x = torch.dropout(self.stem(x), 0.2, True)
            for block in (self.blocks[index] for index in order):
                if around == "two blocks":
                    x = wrap(lambda x, block=block: self.blocks[0](block(x)), x)
                else:
                    x = wrap(block, x) if around in ("block", "nested") else block(x)
            return self.head(x)

    def program(model, rank, step):
        x, order = torch.randn(3, 6, requires_grad=True), [1, 2, 3] if step < 2 else [3 - rank, 1]
        output = wrap(model, x, order) if around == "model" else model(x, order)
        output.square().mean().backward()
        return output, x.grad

    check(lambda: Model(block=Inside if around in ("inside", "nested") else Block), program)


@pytest.mark.parametrize("reentrant", [True, False])
def test_hugging_face_checkpointing_with_no_sync(reentrant):
    def build():
        model = llama(use_cache=False, tie_word_embeddings=True)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    def program(model, rank, step):
        with if_sharded(sw.no_sync, model):
            language_step(model, rank, step)
        return language_step(model, rank, step)

    check(build, program, steps=2)


def test_the_users_saved_tensor_hooks():
    def program(model, rank, step):
        with torch.autograd.graph.save_on_cpu():
            loss = model(torch.randn(3, 6)).square().mean()
        loss.backward()

    check(Net, program)


def test_anomaly_mode_and_flop_counter():
    from torch.utils.flop_counter import FlopCounterMode

    def program(model, rank, step):
        counter = FlopCounterMode(display=False)
        with counter if step else torch.autograd.set_detect_anomaly(True):
            plain_step(model, rank, step)
        return counter.get_total_flops()

    check(Net, program, steps=2)


def test_editing_a_saved_activation_is_still_refused():
    def forward(self, x):
        hidden = self.blocks[0](x).sigmoid()
        return self.head(hidden.mul_(2))

    model = sw.shard(net_with(forward)())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(torch.randn(3, 6)).sum().backward()


@pytest.mark.parametrize("edit", ["step", "fused step", "mul_"])
@pytest.mark.parametrize("reshard", [True, False])
def test_changing_a_weight_between_forward_and_backward_is_still_refused(edit, reshard):
    model = sw.shard(Net(), reshard_after_forward=reshard)
    optimizer = torch.optim.AdamW(model.parameters(), fused=edit == "fused step")
    plain_step(model, 0, 0)
    loss = model(torch.randn(3, 6)).sum()
    with torch.no_grad():
        model.blocks[2].up.weight.mul_(2) if edit == "mul_" else optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_editing_a_weight_with_gradients_on_is_still_refused():
    def forward(self, x):
        self.head.weight.mul_(2)
        return self.head(x)

    model = sw.shard(net_with(forward)())
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        model(torch.randn(3, 6))


@pytest.mark.skipif(IS_SIMULATED, reason="the simulated device has no sparse tensors")
def test_sparse_embedding_gradients_arrive_dense():
    def program(model, rank, step):
        model(torch.randint(9, (4,))).square().mean().backward()

    check(lambda: nn.Sequential(nn.Embedding(9, 6, sparse=True), Net()), program)
