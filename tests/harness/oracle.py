"""The same model in one process, run on each rank's batch, with the gradients averaged."""

import contextlib
import functools
import math

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map

import shardwise as sw
from shardwise._weights.shard_tensor import ShardTensor
from tests.harness.devices import DEVICE

BF16 = {"rtol": 0.05, "atol": 0.03}


def rank():
    return dist.get_rank()


def ranks():
    return dist.get_world_size()


mesh = functools.cache(sw.mesh)


def full(value):
    return tree_map(lambda x: x.full_tensor() if isinstance(x, DTensor) else x, value)


def _plainly_close(a, b, tolerance):
    """The usual case, in a fifth of the time of `assert_close`."""
    return (
        all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in (a, b))
        and (a.shape, a.device) == (b.shape, b.device)
        and (a.dtype, a.layout) == (b.dtype, b.layout) == (torch.float32, torch.strided)
        and torch.allclose(a, b, **tolerance)
    )


def assert_same(actual, expected, what="", **tolerance):
    tolerance = tolerance or {"rtol": 1e-4, "atol": 1e-5}
    if _plainly_close(actual, expected, tolerance):
        return
    torch.testing.assert_close(
        full(actual), expected, check_device=False, msg=lambda text: f"{what}: {text}", **tolerance
    )


def assert_same_part(actual, expected, what, **tolerance):
    """`assert_same` without communication where it can be: each rank checks its own shard."""
    is_plain = isinstance(actual, DTensor) and not any(e.is_partial() for e in actual.placements)
    if is_plain and expected is not None:
        assert actual.shape == expected.shape, what
        grid = actual.device_mesh
        for axis, placement in enumerate(actual.placements):
            if placement.is_shard():
                size, dim = grid.size(axis), placement.dim
                parts = [*expected.chunk(size, dim), *[expected.narrow(dim, 0, 0)] * size]
                expected = parts[grid.get_local_rank(axis)]
        actual = actual.to_local()
    assert_same(actual, expected, what, **tolerance)


def is_sharded(model):
    return any(isinstance(parameter, DTensor) for parameter in model.parameters())


def if_sharded(context, model, *args, **kwargs):
    """One of shardwise's contexts, which the one-process run has no need of."""
    return context(model, *args, **kwargs) if is_sharded(model) else contextlib.nullcontext()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.5, weight_decay=0.01)


def plain_step(model, rank, step):
    output = model(torch.randn(3, 6))
    output.square().mean().backward()
    return output


def _seed(number):
    """`torch.manual_seed` formats a traceback for each kind of device that is not in use."""
    torch.default_generator.manual_seed(number)
    if DEVICE != "cpu":
        torch.get_device_module(DEVICE).manual_seed(number)


def built(build):
    _seed(0)
    return build()


def average_gradients(replicas):
    for copies in zip(*(replica.parameters() for replica in replicas), strict=True):
        grads = [each.grad.detach().to_dense() for each in copies if each.grad is not None]
        for each in copies if grads else ():
            each.grad = sum(grads) / len(replicas)


@torch.no_grad()
def assert_same_model(model, replica, what, **tolerance):
    expected = dict(replica.named_parameters())
    assert [name for name, _ in model.named_parameters()] == list(expected)
    for name, parameter in model.named_parameters():
        assert_same_part(parameter, expected[name], f"{name} {what}", **tolerance)
        assert_same_part(parameter.grad, expected[name].grad, f"{name}.grad {what}", **tolerance)
    assert_same(dict(model.named_buffers()), dict(replica.named_buffers()), what, **tolerance)


def check(
    build,
    program=plain_step,
    *,
    steps=3,
    optimizer=sgd,
    shard=sw.shard,
    tolerance=None,
    on=None,
    clip=None,
    **options,
):
    """Train with `program(model, rank, step)`, sharded and in one process, and compare.

    The program runs forward and backward, and may return results to compare. Each simulated rank
    has a replica, so that buffers and random numbers are its own. `on` has the sizes of a mesh.
    """
    tolerance = tolerance or {}
    if on is not None:
        options["mesh"] = mesh(*on)
    tensor = math.prod(on[2:]) if on else 1
    own = rank() // tensor
    replicas = [built(build) for _ in range(ranks() // tensor)]
    model = built(build)
    shard(model, **options)
    optimizers = [optimizer(each.parameters()) for each in (model, *replicas)]

    def run(target, rank, step):
        _seed(1000 * step + rank)
        return program(target, rank, step)

    for step in range(steps):
        expected = [run(replica, index, step) for index, replica in enumerate(replicas)]
        average_gradients(replicas)
        assert_same(run(model, own, step), expected[own], f"step {step}", **tolerance)
        if clip is not None:
            norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), clip) for each in replicas]
            assert_same(sw.clip_grad_norm_(model, clip), norms[0], "the norm", **tolerance)
        assert_same_model(model, replicas[own], f"in step {step}", **tolerance)
        for each in optimizers:
            each.step()
            each.zero_grad()
    assert_same_model(model, replicas[own], "at the end", **tolerance)
    assert all(type(each) in (ShardTensor, torch.nn.Parameter) for each in model.parameters())
    return model
