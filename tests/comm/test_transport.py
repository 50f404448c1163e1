"""The transports by themselves. With one rank, the engine would not call them at all."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

import shardwise as sw
from shardwise import _private
from tests.harness.models import runtime_of
from tests.harness.oracle import assert_same, rank, ranks


@pytest.mark.ranks(1, 3, transports=("collective", "all-to-all", "p2p"))
def test_gather_and_reduce():
    model = sw.shard(torch.nn.Linear(1, 1))
    comm, transport = runtime_of(model).comm, model._shardwise.units[0].transports.all_gather
    expected = [torch.arange(ranks() * n, dtype=torch.uint8).view(ranks(), n) for n in (5, 16)]
    blocks = [each * (torch.arange(ranks()) == rank())[:, None] for each in expected]
    comm.wait(transport.all_gather(blocks), "a test")
    assert_same(blocks, expected)

    for narrow in (False, True):
        block = expected[1].float() * (rank() + 1)
        works, rows = transport.reduce_scatter(
            block, torch.empty(transport.inbox_rows(ranks(), is_narrow=narrow), 16)
        )
        comm.wait(works, "a test")
        assert_same(sum(rows), expected[1][rank()].float() * sum(range(ranks() + 1)))


@pytest.mark.ranks(2, 3, transports=("strict",))
@pytest.mark.parametrize("name", ["collective", "all-to-all", "strict"])
def test_which_collective_sums_bf16_gradients_in_fp32(name):
    os.environ["SHARDWISE_TRANSPORT"] = name
    model = sw.shard(torch.nn.Linear(1, 7, bias=False), precision="bf16")
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        # In bf16, 256 + 1 is 256.
        model(torch.full((1, 1), 1.0 if rank() else 256.0)).sum().backward()
    expected = torch.full((7, 1), 255.0 + ranks()) / ranks()
    assert torch.equal(model.weight.grad.full_tensor(), expected)
    names = " ".join(each.name for each in profiler.events() if each.name.startswith("c10d::"))
    is_all_to_all = name == "all-to-all" or (name == "strict" and ranks() % 2 == 1)
    is_all_to_all &= ranks() > 1
    assert ("alltoall" in names, "reduce_scatter" in names) == (is_all_to_all, not is_all_to_all)


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a torch that was built with NCCL")
def test_nccls_options_are_copied_with_a_high_priority():
    theirs = dist.ProcessGroupNCCL.Options()
    theirs.config.max_ctas, theirs.group_name = 3, "theirs"
    ours = _private.options_like(theirs)
    assert (ours.config.max_ctas, ours.is_high_priority_stream, ours.group_name) == (3, True, "")
    assert not theirs.is_high_priority_stream
