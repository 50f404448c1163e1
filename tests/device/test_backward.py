"""Backward on a device, where autograd would otherwise use threads of its own."""

import threading
import time

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise import _private
from tests.harness.devices import DEVICE
from tests.harness.models import Net, net_with, runtime_of
from tests.harness.oracle import assert_same, built, check, is_sharded, plain_step, rank

pytestmark = pytest.mark.ranks(2, 4)


def with_a_detour(self, x):
    """One block's output goes through the host, where backward is slow on the first rank."""
    x = self.stem(x)
    on_host = self.blocks[0](x).cpu().tanh()
    on_host.register_hook(lambda _: time.sleep(0.05 * (rank() == 0)))
    return self.head(self.blocks[1](x)) + on_host.to(x.device).mean()


def test_parameter_hooks_with_a_cpu_node_in_the_graph():
    def program(model, rank, step):
        handles = [each.register_hook(lambda grad: 2 * grad) for each in model.parameters()]
        plain_step(model, rank, step)
        for each in handles:
            each.remove()

    check(net_with(with_a_detour, depth=2), program)


def test_autograd_grad_with_a_cpu_node_in_the_graph():
    plain, x = built(net_with(with_a_detour, depth=2)), torch.ones(3, 6)
    model = sw.shard(built(net_with(with_a_detour, depth=2)))
    for _ in range(3):
        grads = [
            torch.autograd.grad(m(x).cpu().sum(), list(m.parameters())) for m in (model, plain)
        ]
        assert_same(*grads)


def test_a_failed_backward_is_closed_before_the_caller_sees_its_error():
    model, threads = sw.shard(Net()), set()
    runtime = runtime_of(model)

    def fail(_):
        if rank() == 0:
            raise torch.OutOfMemoryError("No room.")

    def watch(module, args, output):
        output.register_hook(fail)

    runtime.passes.collectives.observers.append(
        note := lambda _: threads.add(threading.current_thread())
    )
    with model.blocks[1].register_forward_hook(watch), pytest.raises(torch.OutOfMemoryError):
        plain_step(model, 0, 0)
    assert runtime.passes.current is None and threads == {threading.current_thread()}
    runtime.passes.collectives.observers.remove(note)
    model.zero_grad()
    plain_step(model, 0, 0)


@pytest.mark.parametrize("own", [False, True], ids=["recompute", "the model's checkpoints"])
def test_recomputing_walks_each_part_of_the_graph_once(own):
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if own else block(x)
        return self.head(x)

    def nodes_walked(depth):
        model, saved_by, seen = net_with(forward, depth=depth)(), _private.saved_by, []
        assert is_sharded(sw.shard(model, recompute=not own))
        loss = model(torch.ones(3, 6)).sum()
        _private.saved_by = lambda nodes: (seen.extend([None] * len(nodes)), saved_by(nodes))[1]
        try:
            loss.backward()
        finally:
            _private.saved_by = saved_by
        return len(seen)

    assert nodes_walked(16) <= 4.5 * nodes_walked(4)


def test_a_forward_on_a_side_stream():
    model, plain, x = sw.shard(built(Net)), built(Net), torch.ones(3, 6)
    side, own = torch.Stream(DEVICE), torch.accelerator.current_stream()
    for _ in range(3):
        side.wait_stream(own)
        with side:
            loss = model(x).sum()
        own.wait_stream(side)
        loss.backward()
        plain(x).sum().backward()
    assert_same(model.stem.weight.grad, plain.stem.weight.grad)
    torch.accelerator.synchronize()
