"""One rank of a job on two hosts, which uses each kind of gloo group with no GLOO_SOCKET_IFNAME."""

import os
import sys
from unittest import mock

import torch
import torch.distributed as dist

import shardwise as sw


def main(starter, interface):
    before = dict(os.environ)
    if starter == "user":
        # Like an NCCL group, this one tells gloo nothing about the network afterwards.
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=interface):
            dist.init_process_group("gloo")
        mesh = None
    else:
        mesh = sw.mesh()
        for group in (None, *mesh.get_all_groups()):
            dist.all_reduce(count := torch.ones(1), group=group)
            assert count == dist.get_world_size(group)
    model = sw.shard(torch.nn.Linear(4, 4), mesh=mesh)
    model(torch.full((1, 4), float(dist.get_rank()))).sum().backward()
    assert (model.weight.grad.to_local() == 0.5).all()
    assert {k: v for k, v in os.environ.items() if "GLOO" in k} == {
        k: v for k, v in before.items() if "GLOO" in k
    }
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
