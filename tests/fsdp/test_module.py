"""The methods of `FSDPModule`."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from shardwise import _private, fsdp
from shardwise._spec.buckets import ALL_GATHER
from tests.fsdp.test_fully_shard import by_blocks
from tests.harness.devices import DEVICE
from tests.harness.models import Net, runtime_of
from tests.harness.oracle import (
    assert_same,
    built,
    check,
    full,
    is_sharded,
    mesh,
    plain_step,
    ranks,
)

pytestmark = pytest.mark.ranks(2)


def check_with(prepare, program=plain_step):
    return check(Net, program, shard=lambda model: prepare(by_blocks(model)))


def issued(model, action):
    """The operations that an action puts on the wire."""
    collectives, ops = runtime_of(model).passes.collectives, []
    gather, reduce = collectives.start_all_gather, collectives.start_reduce_scatter
    collectives.start_all_gather = lambda own: ops.extend(own) or gather(own)
    collectives.start_reduce_scatter = lambda own, *rest: ops.extend(own) or reduce(own, *rest)
    try:
        action()
    finally:
        del collectives.start_all_gather, collectives.start_reduce_scatter
    return ops


def gathers_in_a_steady_step(model):
    for _ in range(3):
        ops = issued(model, lambda: plain_step(model, 0, 0))
    return sum(op.kind == ALL_GATHER for op in ops)


@pytest.mark.parametrize("async_op", [False, True])
def test_unshard_and_reshard(async_op):
    model = by_blocks(built(Net), mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))
    handle = model.unshard(async_op)
    assert isinstance(handle, fsdp.UnshardHandle) == async_op
    if async_op:
        handle.wait()
    assert isinstance(model.head.weight, nn.Parameter) and not is_sharded(model.head)
    assert_same(model.head.weight, built(Net).head.weight.bfloat16())
    assert isinstance(model.blocks[0].up.weight, DTensor)
    model.reshard()
    assert isinstance(model.head.weight, DTensor)


def test_training_with_unshard_before_and_during_forward():
    def prepare(model):
        model.blocks[0].register_forward_hook(lambda *_: model.blocks[3].unshard())

    def program(model, rank, step):
        if is_sharded(model):
            model.unshard(async_op=step == 1)
            model.blocks[2].unshard(async_op=True)
        return plain_step(model, rank, step)

    check_with(prepare, program)


def test_an_unsharded_weight_used_outside_forward_gets_its_gradient():
    def program(model, rank, step):
        hidden = model.blocks[0](torch.randn(3, 6))
        if is_sharded(model):
            model.unshard()
        (hidden @ model.head.weight.T).square().mean().backward()
        if isinstance(model, fsdp.FSDPModule):
            model.reshard()

    check(Net, program, shard=by_blocks)


def test_microbatches_without_communication():
    def program(model, rank, step):
        for last in (False, False, True):
            if is_sharded(model):
                model.set_requires_gradient_sync(last)
                model.set_requires_all_reduce(last)
                model.set_is_last_backward(last)
                model.set_reshard_after_backward(last)
            plain_step(model, rank, step)

    check(Net, program, shard=by_blocks)


def test_gradient_sync_without_recursion():
    model = by_blocks(Net())
    model.set_requires_gradient_sync(False, recurse=False)
    plain_step(model, 0, 0)
    assert model.head.weight.grad.placements[0].is_partial()
    assert model.blocks[0].up.weight.grad.placements[0].is_shard()
    model.reset_iter_state()
    assert model.head.weight.grad is None


@pytest.mark.ranks(2, transports=("p2p",))
def test_keeping_weights_saves_gathers():
    model = by_blocks(Net())
    assert gathers_in_a_steady_step(model) == 5 + 2  # The root and the last two blocks stay.
    model.set_reshard_after_forward(False)
    assert gathers_in_a_steady_step(model) == 5
    model.set_reshard_after_backward(False)
    assert gathers_in_a_steady_step(model) == 0


def test_kept_weights_are_not_used_after_a_step():
    check_with(lambda model: model.set_reshard_after_backward(False))


@pytest.mark.ranks(2, transports=("p2p",))
def test_deeper_prefetch():
    model, seen = by_blocks(Net(depth=6)), []
    plain_step(model, 0, 0)
    plain_step(model, 0, 0)
    ahead = runtime_of(model).passes.collectives.schedule
    model.blocks[0].register_forward_hook(lambda *_: seen.append(len(ahead._unclaimed)))
    model.blocks[2].up.register_full_backward_hook(lambda *_: seen.append(len(ahead._unclaimed)))
    plain_step(model, 0, 0)
    model.blocks[0].set_modules_to_forward_prefetch(list(model.blocks[1:4]))
    model.blocks[2].set_modules_to_backward_prefetch([model.blocks[2]])
    plain_step(model, 0, 0)
    model.blocks[2].set_modules_to_backward_prefetch([model.blocks[1], model.blocks[0]])
    plain_step(model, 0, 0)
    assert seen == [1, 1, 3, 0, 3, 2]
    with pytest.raises(ValueError, match="modules from fully_shard"):
        model.set_modules_to_forward_prefetch([model.head])


class Comm:
    def __init__(self):
        self.allocated = self.calls = 0

    def allocate(self, size, *, dtype, device):
        self.allocated += 1
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, op=None, async_op=False):
        self.calls += 1
        if op is None:
            return _private.all_gather(output_tensor, input_tensor, group)
        return _private.reduce_scatter(output_tensor, input_tensor, op, group, async_op=False)


def test_custom_collectives():
    gather, reduce = Comm(), Comm()

    def prepare(model):
        model.blocks[1].set_custom_all_gather(gather)
        model.blocks[2].set_custom_reduce_scatter(reduce)

    model = check_with(prepare)
    assert gather.allocated and reduce.allocated
    assert (gather.calls > 0, reduce.calls) == ((True, 3) if ranks() > 1 else (False, 0))
    with pytest.raises(RuntimeError, match="cannot be combined"):
        model.blocks[1].set_allocate_memory_from_process_group_for_comm(True)


def test_finalizing_by_hand_reduces_what_was_accumulated():
    model, plain = by_blocks(built(Net)), built(Net)
    model.set_manual_backward_finalization(True)
    model.set_unshard_in_current_stream(True)
    model.set_requires_gradient_sync(False)
    for each in (model, model, plain, plain):
        each(torch.ones(2, 6)).sum().backward()
    model.set_requires_gradient_sync(True)
    model.finalize_backward(async_op=True).wait()
    assert model.head.weight.grad.placements == model.head.weight.placements
    assert_same(model.head.weight.grad, plain.head.weight.grad)
    device = torch.get_device_module(model.head.weight.device)
    assert model.get_all_gather_copy_in_stream() == device.current_stream()


def test_setters_that_cannot_be_honoured():
    model = by_blocks(Net())
    for name in ("keep_unsharded_storage", "reduce_scatter_input_fn", "custom_all_reduce"):
        with pytest.raises(ValueError, match=name):
            getattr(model, f"set_{name}")(print)


@pytest.mark.ranks(4)
def test_a_custom_all_reduce():
    calls = []

    def all_reduce(**arguments):
        calls.append(arguments["group"].size())
        return dist.all_reduce(**arguments)

    def shard(model):
        by_blocks(model, mesh=mesh(2, 2, 1)).blocks[1].set_custom_all_reduce(all_reduce)

    check(Net, shard=shard)
    assert calls == [2] * 3


def head_gradient(prepare):
    model = by_blocks(built(Net))
    prepare(model)
    model(torch.ones(2, 6)).sum().backward()
    return full(model.head.weight.grad)


def test_divide_factor_and_all_reduce_hook():
    mean = head_gradient(lambda _: None)
    assert_same(head_gradient(lambda m: m.set_gradient_divide_factor(8)), mean * ranks() / 8)
    assert_same(head_gradient(lambda m: m.set_reduce_scatter_divide_factor(1)), mean * ranks())
    assert_same(head_gradient(lambda m: m.set_all_reduce_hook(lambda t: t.mul_(3))), mean * 3)


def test_unused_parameters_get_zeros_on_request():
    model = by_blocks(Net())
    model.set_reduce_scatter_unused_params(True)
    model.head(torch.ones(2, 6)).sum().backward()
    assert_same(model.stem.weight.grad, torch.zeros(6, 6))


SETTINGS = {
    "buffers": lambda m: m.set_reduce_scatter_max_input_buffers(3),
    "group": lambda m: m.set_separate_reduce_scatter_group(),
    "sum": lambda m: m.set_force_sum_reduction_for_comms(True),
    "backward": lambda m: m.set_unshard_in_backward(False),
    "memory": lambda m: m.set_allocate_memory_from_process_group_for_comm(True),
    "context": lambda m: fsdp.share_comm_ctx([m, m.blocks[0]]),
    "event": lambda m: m.set_post_optim_event(torch.get_device_module(DEVICE).Event()),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_that_change_no_result(name):
    check_with(SETTINGS[name])


class Recorder(Comm):
    """Records its process groups, and how many of its collectives were unawaited at once."""

    def __init__(self):
        super().__init__()
        self.groups, self.unawaited, self.most_unawaited = set(), set(), 0

    def __call__(self, output_tensor, input_tensor, group, op=None, async_op=False):
        if (work := super().__call__(output_tensor, input_tensor, group, op)) is not None:
            work.wait()
        call = self.calls
        self.groups.add(group)
        self.unawaited.add(call)
        self.most_unawaited = max(self.most_unawaited, len(self.unawaited))
        return mock.Mock(wait=lambda *_: self.unawaited.discard(call), is_completed=lambda: False)


def recorded_with(setting):
    """The all-gathers and the reduce-scatters of a run with this setting."""
    all_gather, reduce_scatter = Recorder(), Recorder()

    def prepare(model):
        for block in model.blocks:
            block.set_custom_all_gather(all_gather)
            block.set_custom_reduce_scatter(reduce_scatter)
        setting(model)

    check_with(prepare)
    return all_gather, reduce_scatter


@pytest.mark.parametrize("buffers", [1, 3])
def test_max_input_buffers_is_the_number_of_reduce_scatters_in_flight(buffers):
    _, reduce_scatter = recorded_with(lambda m: m.set_reduce_scatter_max_input_buffers(buffers))
    assert reduce_scatter.most_unawaited == (buffers if ranks() > 1 else 0)


@pytest.mark.parametrize("enable", [False, True])
def test_reduce_scatters_run_on_a_separate_group_on_request(enable):
    all_gather, reduce_scatter = recorded_with(
        lambda m: m.set_separate_reduce_scatter_group(enable)
    )
    if ranks() > 1:
        assert len(all_gather.groups) == len(reduce_scatter.groups) == 1
        assert (all_gather.groups != reduce_scatter.groups) == enable


@pytest.mark.parametrize("enable", [False, True])
def test_buffers_come_from_the_backends_allocator_on_request(enable):
    backend = mock.Mock()  # Gloo has no allocator of its own.
    backend.allocate_tensor.side_effect = torch.empty

    def prepare(model):
        with mock.patch.object(_private, "backend_of", return_value=backend):
            model.set_allocate_memory_from_process_group_for_comm(enable)

    check_with(prepare)
    assert backend.allocate_tensor.called == enable or ranks() == 1


def test_the_post_optim_event_is_waited_for():
    model, event = by_blocks(Net()), mock.Mock()
    model.set_post_optim_event(event)
    model(torch.ones(2, 6))
    event.wait.assert_called_once_with()


@pytest.mark.skipif(DEVICE != "cpu", reason="NCCL has symmetric memory")
def test_symmetric_memory_is_refused_on_gloo():
    with pytest.raises(RuntimeError, match=f"needs the NCCL backend.*{dist.get_backend()}"):
        by_blocks(Net()).set_symm_mem_for_comm()
