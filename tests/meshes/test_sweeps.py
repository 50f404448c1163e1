"""Many models in one process take no more threads, files or process groups than one does."""

import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import shardwise as sw
from shardwise import hf
from tests.harness.models import Net, llama
from tests.harness.oracle import plain_step, rank, ranks

PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}


def resources():
    process = psutil.Process()
    return process.num_threads(), process.num_fds(), len(c10d._world.pg_map)


def assert_no_growth(once):
    for index in range(2):
        once(index)
    before = resources()
    for index in range(2, 5):
        once(index)
    deadline = time.monotonic() + 5  # A watchdog's thread ends when it next wakes.
    while any(now > then for now, then in zip(resources(), before, strict=True)):
        assert time.monotonic() < deadline, (before, resources())
        time.sleep(0.05)


def train_on_each_mesh(index):
    torch.manual_seed(index)
    plain_step(sw.shard(Net(1)), 0, 0)
    plain_step(sw.shard(Net(1), mesh=sw.mesh(replicate=2), offload=True), 0, 0)
    plain_step(sw.shard(Net(1), mesh=sw.mesh(tensor=2), tensor_plan=PLAN), 0, 0)


@pytest.mark.ranks(2, transports=("p2p",), exact=True)
def test_meshes_and_pretrained_models(tmp_path):
    if rank() == 0:
        llama(num_hidden_layers=1).save_pretrained(tmp_path)
    dist.barrier()

    def once(index):
        train_on_each_mesh(index)
        sw.from_pretrained(tmp_path, mesh=sw.mesh())

    assert_no_growth(once)


@pytest.mark.cpu("Starts its own gloo groups.")
@pytest.mark.ranks(2, transports=("p2p",), alone=True)
def test_new_worlds_and_accelerators(tmp_path):
    from accelerate import ParallelismConfig

    own, size = rank(), ranks()

    def in_a_new_world(index):
        dist.barrier()
        dist.destroy_process_group()
        store = dist.FileStore(str(tmp_path / str(index)), size)
        dist.init_process_group("gloo", store=store, rank=own, world_size=size)
        train_on_each_mesh(index)

    def with_an_accelerator(_):
        config = ParallelismConfig(dp_replicate_size=2, dp_shard_size=1)
        plain_step(hf.Accelerator(cpu=True, parallelism_config=config).prepare(Net(1)), 0, 0)

    assert_no_growth(in_a_new_world)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            patch.setenv(name, str(own if name.endswith("RANK") else size))
        patch.setenv("MASTER_ADDR", "127.0.0.1")
        assert_no_growth(with_an_accelerator)
