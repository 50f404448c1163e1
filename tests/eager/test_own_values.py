"""Values and gradients of one rank's own, where they meet a shard outside the model."""

import pytest
import torch
from torch.autograd import Function
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from tests.harness.devices import DEVICE
from tests.harness.models import Net, net_with
from tests.harness.oracle import BF16, assert_same, built, check, full, if_sharded, rank, ranks

pytestmark = pytest.mark.ranks(3, transports=("p2p",))


class Head(Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(hidden, weight)
        return hidden @ weight.to(hidden.dtype).T

    @staticmethod
    def backward(ctx, grad):
        hidden, weight = ctx.saved_tensors
        total = torch.zeros_like(weight)
        total += grad.T @ hidden
        return grad @ weight.to(grad.dtype), total


class FusedLoss(Function):
    """As a fused cross-entropy, it makes its gradients in forward."""

    @staticmethod
    def forward(ctx, hidden, weight):
        logits, total = hidden @ weight.T, torch.zeros_like(weight)
        total += logits.T @ hidden
        ctx.save_for_backward(logits @ weight, total)
        return logits.square().sum() / 2

    @staticmethod
    def backward(ctx, grad):
        return tuple(each * grad for each in ctx.saved_tensors)


class InnerLoss(Function):
    """It gets its gradients from autograd, and scales them afterwards."""

    @staticmethod
    def forward(ctx, hidden, weight, leaf_of, accumulates):
        with torch.enable_grad():
            leaves = hidden.detach().requires_grad_(), leaf_of(weight)
            loss = (leaves[0] @ leaves[1].T).square().mean() + leaves[1].norm()
        if accumulates:
            loss.backward()
            ctx.save_for_backward(*(each.grad for each in leaves))
        else:
            ctx.save_for_backward(*torch.autograd.grad(loss, leaves))
        return loss.detach()

    @staticmethod
    def backward(ctx, grad):
        return *(each * grad for each in ctx.saved_tensors), None, None


class Recomputed(Function):
    """A checkpoint, whose function uses a weight that is no argument."""

    @staticmethod
    def forward(ctx, function, *inputs):
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(ctx, grad):
        leaves = [each.detach() for each in ctx.saved_tensors]
        for each in leaves:
            each.requires_grad = True
        with torch.enable_grad():
            ctx.function(*leaves).backward(grad)
        return None, *(each.grad for each in leaves)


class Lasso(Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return weight.abs().sum()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sign()


class Sign(Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.sign()

    @staticmethod
    def backward(ctx, grad):
        return grad


def _hooked(hidden, weight):
    squares, factor = weight.pow(2), torch.rand(5, 1)
    squares.register_hook(lambda grad: grad * factor)
    return hidden.mean() + squares.sum()


def _given_gradient(hidden, weight):
    weight.clone().backward(torch.randn(5, 6))
    weight.norm().backward(torch.rand(()))
    return hidden.mean()


def _logged_first(hidden, weight):
    if rank() == 0:
        with torch.no_grad():
            weight.norm().item()
    return hidden.mean() + weight.norm()


def _checkpointed(function, **options):
    return lambda h, w: checkpoint(lambda x: function(x, w).mean() / 20, h, **options)


def _inner(leaf_of, accumulates):
    return lambda h, w: InnerLoss.apply(h, w, leaf_of, accumulates) * torch.rand(())


LOSSES = {
    "a Function": lambda h, w: Head.apply(h, w).square().mean(),
    "a fused Function": lambda h, w: FusedLoss.apply(h, w) / 20,
    "a Function and a penalty": lambda h, w: Head.apply(h, w).mean() + w.pow(2).sum(),
    "a Function of a shard": lambda h, w: Head.apply(h, w.tanh().clone()).square().mean(),
    "a Function of a full value": lambda h, w: Head.apply(h, w * 2).square().mean(),
    "a Function with its own factor": lambda h, w: h.mean() * Lasso.apply(w),
    "two Functions": lambda h, w: Head.apply(h, Sign.apply(w)).square().mean(),
    "an inner grad": _inner(lambda w: w.detach().requires_grad_(), accumulates=False),
    "an inner grad of the weight": _inner(lambda w: w, accumulates=False),
    "an inner backward": _inner(lambda w: w.detach().requires_grad_(), accumulates=True),
    "an inner backward to a copy": _inner(
        lambda w: w.clone().detach().requires_grad_(), accumulates=True
    ),
    "a Function that recomputes": lambda h, w: (
        torch.rand(()) * Recomputed.apply(lambda x, v: (x @ (v * w).T).mean(), h, w)
    ),
    "a hook": _hooked,
    "given gradients": _given_gradient,
    "noise": lambda h, w: (h @ (w + torch.randn_like(w)).T).square().mean(),
    "a norm that one rank logs": _logged_first,
    "a checkpoint": lambda h, w: checkpoint(lambda x: x.mean() + w.norm(), h, use_reentrant=True),
    "a Function in a checkpoint": _checkpointed(Head.apply, use_reentrant=True),
    "a fused Function in a checkpoint": _checkpointed(FusedLoss.apply, use_reentrant=True),
    "a Function that is recomputed": _checkpointed(Head.apply, use_reentrant=False),
    "a fused Function that is recomputed": _checkpointed(FusedLoss.apply, use_reentrant=False),
}


def _body():
    def forward(self, x, depth=2):
        for block in self.blocks[:depth]:
            x = block(x)
        return self.stem(x)

    return net_with(forward, depth=2)()


def _program(loss):
    def program(model, rank, step):
        for is_last in (False, True):
            with if_sharded(sw.no_sync, model) if step and not is_last else torch.enable_grad():
                hidden = model(torch.randn(3, 6), depth=(rank + step) % 3)
                loss(hidden, model.head.weight).backward()

    return program


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_with_a_gradient_of_each_ranks_own(loss):
    check(_body, _program(LOSSES[loss]))


@pytest.mark.parametrize("function", [Head, FusedLoss])
def test_a_checkpoint_around_the_model_and_a_function(function):
    def program(model, rank, step):
        def loss(x):
            return function.apply(model(x), model.head.weight).mean() / 20

        checkpoint(loss, torch.randn(3, 6, requires_grad=True), use_reentrant=True).backward()

    check(_body, program)


def test_a_function_in_mixed_precision():
    check(_body, _program(LOSSES["a Function"]), precision="bf16", tolerance=BF16)


def test_autograd_grad_through_a_function():
    model, plain = sw.shard(built(Net)), built(Net)
    batches = torch.arange(ranks() * 18.0, device=DEVICE).view(-1, 3, 6) / 50
    loss = Head.apply(batches[rank()], model.head.weight).square().mean()
    expected = Head.apply(batches.view(-1, 6), plain.head.weight).square().mean()
    assert_same(
        torch.autograd.grad(loss, model.head.weight),
        torch.autograd.grad(expected, plain.head.weight),
    )


def test_the_full_tensor_of_a_scalar_parameter():
    def setup(self):
        self.scale = torch.nn.Parameter(torch.tensor(0.7))

    def program(model, rank, step):
        (model(torch.randn(3, 6)).mean() * full(model.scale)).backward()

    check(net_with(Net.forward, setup, depth=1), program)


def _head_and_penalty(hidden, weight):
    return (hidden @ weight.T + hidden @ full(weight).T).mean() + weight.pow(2).sum()


@pytest.mark.parametrize("name", [None, "a Function", "a fused Function"])
def test_a_compiled_loss(name):
    loss = LOSSES.get(name, _head_and_penalty)
    compiled = torch.compile(loss, backend="aot_eager")
    model = check(
        _body, _program(lambda h, w: (compiled if isinstance(w, DTensor) else loss)(h, w))
    )
    hidden, weight = torch.full((3, 6), rank() / 2, device=DEVICE), model.head.weight
    with torch.no_grad():
        assert_same(compiled(hidden, weight), loss(hidden, full(weight)))


def test_a_given_sharded_gradient_needs_the_same_numbers_on_all_ranks():
    model = sw.shard(built(Net))
    weight, hidden = model.head.weight, torch.full((3, 6), float(rank()), device=DEVICE)
    leaf = weight.detach().requires_grad_()
    (hidden @ leaf.T).sum().backward()
    with pytest.raises(RuntimeError, match=r"a backward with a gradient .* computed or edited"):
        weight.backward(leaf.grad / (1 + rank()))
    weight.backward(leaf.grad / 3)
    assert_same(weight.grad, torch.full((5, 6), (ranks() - 1) / 2, device=DEVICE))


def _mask(weight, number):
    mask = torch.zeros_like(weight)
    mask[torch.tensor([number])] = 1
    return mask


def _assigned(weight, number):
    copy = torch.zeros_like(weight)
    copy.data = torch.full((5, 6), float(number))
    return copy


COPIES = {
    "rows": _mask,
    "sums": lambda w, n: torch.zeros_like(w).index_add_(0, torch.tensor([n]), torch.ones(1, 6)),
    "in place": lambda w, n: w.clone().add_(torch.full((5, 6), float(n))),
    "data": _assigned,
    "filled": lambda w, n: torch.full_like(w, n),
    "scaled": lambda w, n: w.detach() * torch.tensor(float(n)),
    "scaled by a Parameter": lambda w, n: (
        w.detach() * torch.nn.Parameter(torch.tensor(float(n)), requires_grad=False)
    ),
    "detached": lambda w, n: w.detach().abs() if n == 1 else w.abs(),
}


@pytest.mark.parametrize("copy", COPIES)
def test_a_sharded_copy_takes_only_values_that_all_ranks_have(copy):
    def loss(number):
        return lambda hidden, weight: hidden.mean() + (COPIES[copy](weight, number) * weight).sum()

    model = check(_body, _program(loss(1)), steps=1)
    with pytest.raises(RuntimeError, match=r"start from `\.full_tensor"):
        loss(rank())(torch.ones(()), model.head.weight).backward()
    model(torch.ones(3, 6)).sum().backward()  # Here a rank that has its error serves the others.


def test_a_plain_gradient_that_nothing_averages_is_refused():
    model = sw.shard(built(Net))
    copy = model.head.weight.clone()
    copy.grad_fn.register_hook(lambda *_: (torch.rand(5, 6, device=DEVICE),))
    loss = copy.sum()
    with pytest.raises(RuntimeError, match=r"gives head\.weight a plain gradient"):
        loss.backward()
    assert model.head.weight.grad is None
