"""What a step costs in things that can be counted, and so are the same on any hardware.

This runs as the first rank of torch's fake process group, on the code path that NCCL takes.
"""

import argparse
import collections
import dataclasses
import functools
import json
import math
import os

import torch
import torch.distributed as dist
from launches import FUSED_COPIES, counting
from peers import PEERS, Options
from torch.profiler import ProfilerActivity, profile
from torch.testing._internal.distributed.fake_pg import FakeStore
from workloads import WORKLOADS, batches_of, model_of

from shardwise._comm import packing

COUNTS = (
    "kernel launches",
    "launches that copy",
    "bytes copied",
    "collectives",
    "bytes on the wire",
    "allocations",
    "operator calls",
)


def calls_of(step):
    """Allocations, and the operators that Python or autograd call, views among them."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    counts, busy_until, fused_until = collections.Counter(), 0, 0
    for event in sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns()):
        kind, _, name = event.name().partition("::")
        if kind == "[memory]":
            counts["allocations"] += event.nbytes() > 0 and event.start_ns() >= fused_until
        elif kind == "c10d":
            busy_until = event.end_ns()
        elif kind == "aten" and event.start_ns() >= busy_until:  # Not those inside another.
            counts["operator calls"] += 1
            busy_until = event.end_ns()
            if name in FUSED_COPIES:
                # On CUDA these allocate a table of addresses, and none of the CPU's temporaries.
                counts["allocations"] += 1
                fused_until = busy_until
    return counts


def count(contender, workload):
    device = torch.device("cpu")
    train = PEERS[contender](model_of(workload), device, Options())
    step = functools.partial(train, batches_of(workload, 0, device))
    for _ in range(3):
        step()
    with counting() as mode:
        step()
    return {**mode.counts, **calls_of(step)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = [name for name, each in WORKLOADS.items() if each.tensor == 1]
    parser.add_argument("workload", nargs="?", default="small batch", choices=names)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 8, 512])
    for name in ("hidden", "layers", "tokens"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--json", action="store_true")
    settings = parser.parse_args()
    sizes = {k: v for k in ("hidden", "layers", "tokens") if (v := getattr(settings, k))}
    workload = dataclasses.replace(WORKLOADS[settings.workload], **sizes)
    torch.set_flush_denormal(True)  # The fake group leaves old bytes in its results.
    os.environ["SHARDWISE_TRANSPORT"] = "collective"
    packing.CPU_CHUNK_CAT_BYTES = math.inf  # As on a GPU.
    for ranks in settings.ranks:
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        theirs, ours = (count(name, workload) for name in ("FSDP2", "shardwise, collective"))
        dist.destroy_process_group()
        if settings.json:
            print(json.dumps({"ranks": ranks, "FSDP2": theirs, "shardwise": ours}))
            continue
        print(f"\n{f'{ranks} ranks':20}{'FSDP2':>15}{'shardwise':>15}{'ratio':>7}")
        for name in COUNTS:
            print(f"{name:20}{theirs[name]:15,}{ours[name]:15,}{ours[name] / theirs[name]:7.2f}")


if __name__ == "__main__":
    main()
