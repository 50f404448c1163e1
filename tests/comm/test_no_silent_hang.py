"""Where ranks cannot agree, those that wait get an error that says for whom and for what."""

import copy
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise._comm.transport import CollectiveTransport
from tests.harness.models import Net, net_with
from tests.harness.oracle import check, plain_step, rank

ONE = {"transports": ("p2p",), "exact": True}
ALONE = {"transports": ("p2p", "collective"), "alone": True}
in_a_collective = pytest.mark.cpu("a simulated collective blocks the host until its peers arrive")


def warmed_up(build=Net):
    """The first steps, which connect the ranks, get the usual patience."""
    model = sw.shard(build())
    plain_step(model, 0, 0)
    os.environ["SHARDWISE_TIMEOUT"] = "3"
    sw.shard(torch.nn.Linear(1, 1))
    return model


def stay_away(flag):
    while not flag.exists():
        time.sleep(0.05)


@pytest.mark.ranks(3, **ONE)
def test_one_rank_skips_backward():
    model = sw.shard(Net())
    loss = model(torch.randn(3, 6)).sum()
    message = r"rank 0 is at a backward, while rank 2 is at a forward.*shardwise\.join"
    with pytest.raises(RuntimeError, match=message):
        model(torch.randn(3, 6)) if rank() == 2 else loss.backward()
    check(Net, steps=1)


@pytest.mark.ranks(2, **ONE)
def test_one_rank_has_a_batch_more():
    model = sw.shard(Net())
    with pytest.raises(RuntimeError, match=r"rank 0 is at a forward, while rank 1 is at full_st"):
        sw.full_state_dict(model) if rank() else model(torch.randn(3, 6))


@pytest.mark.ranks(2, **ONE)
def test_only_one_rank_asks_for_gradients_to_be_returned():
    model = sw.shard(Net())
    loss = model(torch.randn(3, 6)).sum()
    with pytest.raises(RuntimeError, match=r"Some ranks called autograd\.grad"):
        loss.backward() if rank() else torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.ranks(2, **ONE)
def test_a_copy_that_only_one_rank_made_is_never_mixed_with_another():
    model = sw.shard(Net())
    copies = [copy.deepcopy(model) for _ in range(1 + rank())]
    with pytest.raises(RuntimeError, match="does not exist on all ranks"):
        copies[-1](torch.randn(3, 6))
    check(Net, steps=1)


@pytest.mark.ranks(3, **ONE)
def test_an_error_in_one_ranks_forward_is_raised_on_all():
    def forward(self, x):
        x = self.blocks[0](x)
        if rank() == 1:
            raise ValueError("bad batch")
        return self.blocks[1](x)

    model = sw.shard(net_with(forward)())
    message = "^bad batch" if rank() == 1 else "Rank 1 failed during a forward.*bad batch"
    with pytest.raises(ValueError, match=message):
        model(torch.randn(3, 6))


@pytest.mark.ranks(3, **ALONE)
def test_a_rank_that_never_calls_backward(tmp_path):
    loss = warmed_up()(torch.randn(3, 6)).sum()
    if rank() == 1:
        return stay_away(tmp_path / "done")
    message = "Rank 1 did not arrive: ranks 0, 2 waited for .*a backward, in unit blocks.3"
    with pytest.raises(RuntimeError, match=message):
        loss.backward()
    (tmp_path / "done").touch()


@pytest.mark.ranks(3, **ALONE)
@in_a_collective
def test_a_rank_that_is_stuck_inside_forward(tmp_path):
    model = warmed_up()
    if rank() == 2:
        model.blocks[1].register_forward_hook(lambda *_: stay_away(tmp_path / "done") or 1 / 0)
    message = r"Rank 2 did not arrive: .*waited for the all-gather of unit blocks\.[23]"
    with pytest.raises(Exception, match=None if rank() == 2 else message):
        model(torch.randn(3, 6))
    (tmp_path / "done").touch()
    with pytest.raises(RuntimeError, match="must be restarted"):
        model(torch.randn(3, 6))


@pytest.mark.ranks(3, **ALONE)
def test_a_rank_that_comes_after_another_gave_up_is_named_on_all(tmp_path):
    loss = warmed_up()(torch.randn(3, 6)).sum()
    if rank() == 2:
        stay_away(tmp_path / "done")
    with pytest.raises(RuntimeError, match=r"2 did not arrive: .*raise SHARDWISE_TIMEOUT"):
        loss.backward()
    (tmp_path / "done").touch()


@pytest.mark.ranks(3, **ALONE, dies=[1])
def test_a_rank_that_dies_in_backward():
    model = warmed_up()
    if rank() == 1:
        model.blocks[2].register_full_backward_hook(lambda *_: os._exit(1))
    with pytest.raises(RuntimeError, match=r"Rank 1 did not arrive: .* of unit blocks\.\d"):
        plain_step(model, 0, 0)


@pytest.mark.ranks(2, **ALONE)
@in_a_collective
def test_the_users_collective_on_one_rank_only(tmp_path):
    model = warmed_up()
    if rank() == 1:
        dist.all_reduce(torch.ones(1), async_op=True)
        return stay_away(tmp_path / "done")
    with pytest.raises(RuntimeError, match="Rank 1 did not arrive"):
        model(torch.randn(3, 6))
    (tmp_path / "done").touch()


@pytest.mark.parametrize("operation", ["all_gather", "reduce_scatter"])
@pytest.mark.ranks(2, transports=("collective",), alone=True)
@in_a_collective
def test_a_rank_whose_collective_runs_out_of_memory(operation, tmp_path):
    model = warmed_up()
    if rank() == 0:
        with pytest.raises(RuntimeError, match="Rank 1 did not arrive"):
            plain_step(model, 0, 0)
        return (tmp_path / "done").touch()
    failing = mock.patch.object(
        CollectiveTransport, operation, side_effect=torch.OutOfMemoryError("Full.")
    )
    with failing, pytest.raises(torch.OutOfMemoryError, match=r"^Full\."):
        plain_step(model, 0, 0)
    with pytest.raises(RuntimeError, match=r"must be restarted.*OutOfMemoryError on rank 1"):
        plain_step(model, 0, 0)
    stay_away(tmp_path / "done")
