"""The step of `sw.Muon` on the 88M Llama, against that of `torch.optim.Muon` in one process.

    torchrun --nproc-per-node 2 benchmarks/muon.py

Each rank has one thread. While the first times the unsharded model, the others are idle.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from workloads import Workload, model_of

import shardwise as sw


def seconds(kind, model, steps, meet=lambda: None):
    matrices = [each for each in model.model.layers.parameters() if each.dim() == 2]
    for each in matrices:
        each.grad = each.detach().clone()
    # A first step without iterations makes the state, and connects the ranks.
    optimizer = kind(matrices, ns_steps=0)
    times = []
    for _ in range(1 + steps):
        meet()
        start = time.perf_counter()
        optimizer.step()
        if not matrices[0].is_cpu:
            torch.accelerator.synchronize()
        meet()
        times.append(time.perf_counter() - start)
        optimizer.param_groups[0]["ns_steps"] = 5
    return statistics.median(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--layers", type=int, default=12)
    options = parser.parse_args()
    torch.set_num_threads(1)
    workload = Workload(layers=options.layers)
    model = sw.shard(model_of(workload))
    ours = seconds(sw.Muon, model, options.steps, dist.barrier)
    if dist.get_rank() == 0:
        plain = model_of(workload).to(model.device)
        theirs = seconds(torch.optim.Muon, plain, options.steps)
        print(f"{plain.num_parameters() / 1e6:.0f}M parameters, {dist.get_world_size()} ranks")
        print(f"torch.optim.Muon, unsharded  {theirs:.2f} s")
        print(f"shardwise.Muon               {ours:.2f} s  ({ours / theirs:.2f} of that)")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
