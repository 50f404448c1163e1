"""The simulated device finds what it is there to find."""

import sys

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise._comm.watchdog import Watchdog
from tests.harness import commands
from tests.harness.devices import BACKEND, IS_SIMULATED
from tests.harness.models import Net

pytestmark = pytest.mark.skipif(not IS_SIMULATED, reason="these test the simulator itself")


@pytest.mark.parametrize("left_out", ["the all-gather of", "the gradients of"])
@pytest.mark.ranks(2, alone=True)
def test_without_one_of_the_engines_waits_the_detector_fires(left_out):
    model, wait = sw.shard(Net()), Watchdog.wait
    model(torch.randn(3, 6)).sum().backward()
    assert not torch.sim.races()
    Watchdog.wait = lambda self, works, what, **how: (
        None if what.startswith(left_out) else wait(self, works, what, **how)
    )
    model(torch.randn(3, 6)).sum().backward()
    collective = "an all-gather" if "gather" in left_out else "a reduce-scatter"
    assert any(f"races with {collective}" in each for each in torch.sim.races())


def test_streams_race_unless_one_waits():
    values, side = torch.ones(4, device="sim"), torch.Stream()
    side.wait_stream(torch.sim.current_stream())
    with side:
        values.add_(1)
    assert not torch.sim.races()
    values.sum()
    assert "races with aten::add" in torch.sim.races()[0]
    del values
    assert "memory is freed" in torch.sim.races()[0]


def test_a_download_lands_only_when_the_host_has_waited():
    copy, before = torch.ones(4, device="sim").to("cpu", non_blocking=True), torch.sim.host_waits()
    assert copy.isnan().all()
    torch.sim.synchronize()
    assert copy.tolist() == [1] * 4 and torch.sim.host_waits() == before + 1


def test_pinned_memory_may_not_change_during_its_upload():
    source = torch.ones(4).pin_memory()
    source.to("sim", non_blocking=True)
    source.zero_()
    torch.sim.synchronize()
    assert torch.sim.races() == ["the host changed pinned memory during its upload"]


def test_the_device_has_random_numbers_of_its_own():
    torch.manual_seed(0)
    on_host, first = torch.get_rng_state(), torch.rand(4, device="sim")
    assert torch.equal(on_host, torch.get_rng_state())
    assert not torch.equal(first, torch.rand(4, device="sim"))
    torch.sim.manual_seed(0)
    assert torch.equal(first, torch.rand(4, device="sim"))


@pytest.mark.skipif(BACKEND == "gloo", reason="gloo takes CPU tensors")
@pytest.mark.ranks(2)
def test_the_backend_refuses_cpu_tensors():
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1), group=dist.new_group(backend="simccl"))


def test_a_program_with_a_race_fails(tmp_path):
    code = "import torch\nx = torch.ones(4, device='sim')\nwith torch.Stream(): x.add_(1)"
    with pytest.raises(AssertionError, match="Races on the simulated device"):
        commands.run([sys.executable, "-c", code], tmp_path)


def test_batch_norm_keeps_running_statistics():
    x, norms = torch.randn(4, 5), [torch.nn.BatchNorm1d(5).to(each) for each in ("cpu", "sim")]
    for norm in norms:
        norm(x.to(norm.weight.device)).sum().backward()
    torch.testing.assert_close(norms[1].running_var.cpu(), norms[0].running_var)
