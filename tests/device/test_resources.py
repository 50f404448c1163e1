"""What sharding and a step take of the device: memory, communicators, and the host's patience."""

import contextlib
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import shardwise as sw
from shardwise import _private
from tests.harness.devices import BACKEND, DEVICE, IS_SIMULATED
from tests.harness.models import Net
from tests.harness.oracle import mesh, rank, ranks

PLAN = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
WEIGHT = 256 * 256 * 4

simulated = pytest.mark.skipif(not IS_SIMULATED, reason="reads the simulator's counters")
like_nccl = pytest.mark.skipif(BACKEND == "gloo", reason="gloo waits on the host")


def tall():
    return nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(32)))


def growth_during(work):
    gc.collect()
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    work()
    return torch.accelerator.max_memory_allocated() - before


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("offload", [False, True])
def test_sharding_and_reading_hold_the_shards_and_a_few_weights(offload, tmp_path):
    model = tall()
    shards = 0 if offload else 32 * WEIGHT // ranks()
    assert growth_during(lambda: sw.shard(model, offload=offload)) <= shards + 3 * WEIGHT
    assert growth_during(lambda: sw.full_state_dict(model)) <= 3 * WEIGHT
    assert growth_during(lambda: sw.export(tmp_path / "export", model)) <= 3 * WEIGHT
    assert growth_during(lambda: sw.save(tmp_path / "run", model)) <= 3 * WEIGHT
    assert growth_during(lambda: sw.load(tmp_path / "run", model)) <= 3 * WEIGHT


@simulated
@pytest.mark.ranks(2, alone=True)
def test_a_save_in_the_background_pins_nothing(tmp_path):
    model, before = sw.shard(nn.Linear(257, 256)), torch.sim.pinned_bytes()
    sw.save(tmp_path, model, wait=False).result()
    assert torch.sim.pinned_bytes() == before


def step(model, optimizer, scaler=None):
    loss = model(torch.ones(4, 6)).square().mean()
    (scaler.scale(loss) if scaler else loss).backward()
    if scaler:
        scaler.unscale_(optimizer)
    sw.clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()


LAYOUTS = {
    "sharded": lambda: {},
    "bf16": lambda: {"precision": "bf16", "recompute": True},
    "8 bits": lambda: {"precision": sw.Precision(torch.bfloat16, gather_dtype=torch.int8)},
    "hybrid": lambda: {"mesh": mesh(2, 2, 1)},
    "neighbours": lambda: {"reshard_after_forward": 2},
    "tensor": lambda: {"mesh": mesh(1, 2, 2), "tensor_plan": PLAN},
}


@simulated
@like_nccl
@pytest.mark.ranks(4, exact=True)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_steady_step_never_makes_the_host_wait(layout):
    model = sw.shard(Net(), **LAYOUTS[layout]())
    optimizer = torch.optim.AdamW(model.parameters(), fused=layout != "sharded")
    bystander = sw.shard(Net(), offload=True)
    bystander(torch.ones(6))
    for _ in range(3):
        step(model, optimizer)
    before = torch.sim.host_waits()
    step(model, optimizer)
    assert torch.sim.host_waits() == before


@simulated
@like_nccl
@pytest.mark.ranks(4, alone=True)
@pytest.mark.parametrize(
    ("layout", "count"), [("sharded", 1), ("hybrid", 2), ("neighbours", 2), ("tensor", 2)]
)
def test_shard_connects_what_a_step_uses_and_nothing_else(layout, count):
    model = sw.shard(Net(), **LAYOUTS[layout]())
    connected = [each.group for each in torch.sim.communicators()]
    assert len(connected) == count
    step(model, torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(DEVICE))
    sw.full_state_dict(sw.shard(Net(), **LAYOUTS[layout]()))
    assert [each.group for each in torch.sim.communicators()] == connected


@simulated
@like_nccl
@pytest.mark.ranks(4, alone=True)
def test_our_groups_have_the_users_options_and_a_high_priority():
    options = {name: torch.sim.Options() for name in ("replicate", "shard")}
    options["replicate"].max_ctas, options["shard"].max_ctas = 3, 5
    given = init_device_mesh(
        DEVICE, (2, 2), mesh_dim_names=tuple(options), backend_override=dict(options)
    )
    sw.shard(Net(), mesh=given)
    found = [each.options for each in torch.sim.communicators()]
    assert [(each.max_ctas, each.is_high_priority_stream) for each in found] == [(5, 1), (3, 1)]
    assert not options["shard"].is_high_priority_stream


@pytest.mark.ranks(4, alone=True)
def test_a_random_dtensor_leaves_the_data_ranks_their_seeds():
    given = mesh(1, 2, 2)
    sw.shard(Net(), mesh=given, tensor_plan=PLAN)
    torch.manual_seed(rank() // 2)
    activations = DTensor.from_local(torch.ones(64, device=DEVICE), given["tensor"], [Shard(0)])
    drawn, draws = (nn.functional.dropout(activations), torch.rand(4, device=DEVICE)), [None] * 4
    dist.all_gather_object(draws, [drawn[0].to_local().tolist(), drawn[1].tolist()])
    assert draws[0][0] != draws[2][0] and draws[0][1] != draws[2][1]


@contextlib.contextmanager
def capturing():
    module = torch.get_device_module(DEVICE)
    with module.graph() if IS_SIMULATED else module.graph(module.CUDAGraph()):
        yield


@pytest.mark.ranks(2)
def test_a_cuda_graph_around_the_model_is_refused_and_training_goes_on():
    model, x = sw.shard(Net()), torch.ones(4, 6, device=DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(x).sum().backward()
    for work in (lambda: model(x), lambda: sw.clip_grad_norm_(model, 1.0), optimizer.step):
        with capturing(), pytest.raises(RuntimeError, match="CUDA graph is being captured"):
            work()
    step(model, optimizer)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "reduce-overhead"},
        {"options": {"triton.cudagraphs": True}},
        {"backend": "cudagraphs"},
    ],
    ids=str,
)
def test_compiling_with_cuda_graphs_is_refused(options):
    refused = lambda: pytest.raises(ValueError, match="cannot be compiled with CUDA graphs")  # noqa: E731
    with refused():
        sw.shard(Net(), compile=options)
    with refused():
        torch.compile(sw.shard(Net()), **options)(torch.ones(6))
    model = Net()
    model.blocks[0].compile(**options)
    with refused():
        sw.shard(model)(torch.ones(6))
    assert not _private.uses_cuda_graphs(torch.compile(step, mode="max-autotune-no-cudagraphs"))
