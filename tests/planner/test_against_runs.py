"""Plans against real steps. Torch's profiler counts the allocations, so nothing here is timed."""

import functools
import os
import sys

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import shardwise as sw
from shardwise._comm import transport
from shardwise._modules import module_state
from tests.harness.devices import DEVICE
from tests.harness.models import Net
from tests.harness.oracle import plain_step, rank, ranks
from tests.harness.published import tiny
from tests.harness.runs import ONE_TRANSPORT

SIZES = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 4}
BF16 = {"precision": "bf16"}
FUSED, CONTEXT = {"fused_loss": True}, {"mesh": "context"}


def step(model, optimizer, batch, microbatches=1):
    for _ in range(microbatches):
        model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def allocated_at_most(work):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [
        each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"
    ]
    sizes = torch.tensor([each.nbytes() for each in sorted(events, key=lambda e: e.start_ns())])
    return int(sizes.cumsum(0).max())


def frozen_but_last(model):
    model.requires_grad_(False).model.layers[-1].requires_grad_()
    return model


CASES = {
    "weights": (lambda: tiny("llama", **SIZES), (1, 8), {}),
    "activations": (lambda: tiny("llama", **SIZES), (4, 128), {}),
    "tied vocabulary": (lambda: tiny("llama", **SIZES, vocab_size=6001), (1, 64), {}),
    "recompute": (lambda: tiny("llama", **SIZES), (4, 128), {"recompute": 0.5}),
    "frozen": (lambda: frozen_but_last(tiny("llama", **SIZES)), (2, 64), {}),
    "microbatches": (lambda: tiny("gpt2", hidden_size=64), (8, 16), {"microbatches": 2}),
    "not resharded": (lambda: tiny("bert", **SIZES), (2, 16), {"reshard_after_forward": False}),
    "fused loss": (lambda: tiny("llama", **SIZES, vocab_size=2001), (2, 384), FUSED),
    "offloaded inputs": (lambda: tiny("llama", **SIZES), (4, 128), {"recompute": "offload"}),
    "context": (lambda: tiny("llama", **SIZES), (2, 256), CONTEXT),
    "all three": (
        lambda: tiny("llama", **SIZES),
        (2, 384),
        CONTEXT | FUSED | {"recompute": "offload"},
    ),
}


@pytest.mark.cpu("compares with the CPU's kernels and allocator")
@pytest.mark.ranks(2, 3, **ONE_TRANSPORT)
@pytest.mark.parametrize("case", CASES)
def test_the_peak_is_that_of_a_real_step(case):
    build, shape, options = CASES[case]
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(3, 50, shape))
    sizes = (1, 1, 1, ranks()) if (options := dict(options)).pop("mesh", None) else None
    planned = sw.plan(build(), ranks=ranks(), inputs=batch, mesh=sizes, **options)
    microbatches = options.pop("microbatches", 1)
    model = sw.shard(build(), mesh=sizes and sw.mesh(*sizes), **options)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    step(model, optimizer, batch)
    step(model, optimizer, batch)
    states = (each for state in optimizer.state.values() for each in state.values() if each.dim())
    held = sum(each.to_local().nbytes for each in (*model.parameters(), *states))
    peak = held + allocated_at_most(lambda: step(model, optimizer, batch, microbatches))
    assert peak < 1.05 * planned.peak_bytes and (rank() or peak > 0.95 * planned.peak_bytes), (
        peak,
        planned.peak_bytes,
    )


@pytest.mark.ranks(4, transports=("p2p", "collective", "all-to-all"))
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((1, 4, 1), BF16),
        ((1, 4, 1), {"precision": sw.Precision(torch.bfloat16, gather_dtype=torch.int8)}),
        ((1, 4, 1), {"reshard_after_forward": 2, "units": 1500}),
        ((2, 2, 1), {**BF16, "recompute": True}),
        ((1, 2, 2), {"tensor_plan": "auto"}),
        ((1, 2, 1, 2), FUSED),
    ],
    ids=str,
)
def test_buffers_and_traffic_are_the_engines(sizes, options):
    batch = dict.fromkeys(("input_ids", "labels"), torch.ones(2, 7, dtype=torch.long))
    planned = sw.plan(tiny("llama"), ranks=4, inputs=batch, mesh=sizes, **options)
    model = sw.shard(tiny("llama"), mesh=sw.mesh(*sizes), **options)
    for _ in range(2):
        model(**batch).loss.backward()
    runtime, kind = (
        module_state.of(model).runtime,
        transport.TRANSPORTS[os.environ["SHARDWISE_TRANSPORT"]],
    )
    sent, pooled, before = {"gathers": 0, "reduces": 0}, [], (kind.all_gather, kind.reduce_scatter)

    def counting(lane, function, self, blocks, *rest):
        own = blocks if lane == "gathers" else [blocks]
        sent[lane] += sum(each[1:].nbytes for each in own)
        return function(self, blocks, *rest)

    pool = runtime.comm.pool
    kept, take = pool.nbytes, pool.take
    pool.take = lambda *args: (take(*args), pooled.append(pool.nbytes - kept))[0]
    kind.all_gather, kind.reduce_scatter = (
        functools.partialmethod(lambda self, *a, pair=pair: counting(*pair, self, *a))
        for pair in zip(sent, before, strict=True)
    )
    try:
        model(**batch).loss.backward()
    finally:
        kind.all_gather, kind.reduce_scatter = before
        del pool.take
    if rank():  # It may have a smaller part of the vocabulary.
        return
    assert {lane: planned.to_dict()["wire_bytes"][lane] for lane in sent} == sent
    parts = (each.parts for each in planned._step.moments)
    most = max(each.gathered_weights + each.communication_buffers for each in parts)
    assert most <= max(pooled) <= most * 1.1, pooled  # With padding.


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_running_job_has_the_same_parts():
    model = sw.shard(nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4))))
    optimizer, nbytes = torch.optim.AdamW(model.parameters()), 4 * 64 * 64 * 4 // 2
    before, seen = sw.memory(model).parts, []
    model[2].register_forward_hook(lambda *_: seen.append(sw.memory(model).parts))
    with sw.memory(model) as measured:
        model(torch.randn(40_000, 64)).sum().backward()
        optimizer.step()
    after = sw.memory(model).parts
    steps = 4 * 4 if DEVICE == "cpu" else 0  # AdamW counts them on the host.
    assert after["gradients"] - before["gradients"] == nbytes
    assert after["optimizer_state"] - before["optimizer_state"] == 2 * nbytes + steps
    assert seen[0]["gathered_weights"] - before["gathered_weights"] == 64 * 64 * 4
    assert measured.parts.keys() == sw.plan(Net(), ranks=2).parts.keys()
    assert measured.peak_bytes == sum(measured.parts.values()) >= nbytes
    assert "as measured" in str(measured) and "communication buffers" in str(measured)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
@pytest.mark.parametrize("during", ["forward", "backward", "the optimizer's step"])
def test_running_out_of_memory_says_where_it_is(during):
    def too_much(*_):
        torch.empty(2**60, dtype=torch.uint8)

    def in_backward(module, args, output):
        output.register_hook(too_much)

    model = sw.shard(Net())
    optimizer = torch.optim.SGD(model.parameters())
    if "step" not in during:
        model.blocks[1].register_forward_hook(too_much if during == "forward" else in_backward)
    with pytest.raises(RuntimeError, match="allocate") as caught:
        plain_step(model, 0, 0)
        optimizer.step(too_much)
    (note,) = caught.value.__notes__ if sys.version_info >= (3, 11) else caught.value.args
    assert f"rank {rank()} ran out in {during}" in note and "gathered weights" in note
    del caught
    with pytest.raises(RuntimeError) as other:
        model(torch.ones(1))
    assert not hasattr(other.value, "__notes__") and "ran out" not in str(other.value)


@pytest.mark.ranks(2)
def test_the_profiler_shows_units():
    model = sw.shard(Net())
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        plain_step(model, 0, 0)
    names = {each.name for each in profiler.events()}
    kinds = [
        "all_gather",
        "all_gather_wait",
        "reduce_scatter_copy_in",
        "reduce_scatter",
        "reduce_scatter_wait",
    ]
    assert {f"shardwise::{kind} (unit blocks.1)" for kind in kinds} <= names
