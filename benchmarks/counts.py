"""What a step costs in things that can be counted, and so are the same on any hardware.

This runs as the first rank of torch's fake process group, on the code path that NCCL takes.
"""

import argparse
import collections
import dataclasses
import functools
import json

import torch
import torch.distributed as dist
from peers import PEERS, Options
from torch.profiler import ProfilerActivity, profile
from torch.testing._internal.distributed.fake_pg import FakeStore
from workloads import WORKLOADS, batches_of, model_of

COUNTS = ("bytes on the wire", "bytes copied", "collectives", "allocations", "operator calls")
_SENT_TO_EACH = {
    "_allgather_base_": lambda whole, piece, *_: piece.nbytes,
    "allgather_into_tensor_coalesced_": lambda wholes, pieces, *_: sum(e.nbytes for e in pieces),
    "_reduce_scatter_base_": lambda piece, *_: piece.nbytes,
    "alltoall_base_": lambda whole, *_: whole.nbytes // dist.get_world_size(),
}
_COPIED = {
    "copy_": lambda target, *_: target.nbytes,
    "cat": lambda parts, *_: sum(each.nbytes for each in parts),
    "cat.out": lambda parts, *_: sum(each.nbytes for each in parts),
}


def tap(library, name, note, running):
    """Show `note` the arguments of each call of an operator, except inside another tapped one."""
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(getattr(torch.ops, library.ns), packet), overload or "default")

    def tapped(keys, *args, **kwargs):
        if not running:
            note(*args)
        if name == "copy_":  # Python gets a number where the source was made from one.
            args = (args[0], torch.as_tensor(args[1]), *args[2:])
        running.append(name)
        result = operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)
        running.pop()
        return result

    library.impl(name, tapped, "BackendSelect", with_keyset=True)


def bytes_of(step):
    counts, others, running = collections.Counter(), dist.get_world_size() - 1, []

    def add(key, size, factor, *args):
        counts[key] += size(*args) * factor

    c10d, aten = (torch.library.Library(name, "IMPL") for name in ("c10d", "aten"))
    for name, size in _SENT_TO_EACH.items():
        tap(c10d, name, functools.partial(add, "bytes on the wire", size, others), running)
    for name, size in _COPIED.items():
        tap(aten, name, functools.partial(add, "bytes copied", size, 1), running)
    step()
    c10d._destroy()
    aten._destroy()
    return counts


def calls_of(step):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    counts, busy_until = collections.Counter(), 0
    for event in sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns()):
        kind, _, name = event.name().partition("::")
        if kind == "[memory]":
            counts["allocations"] += event.nbytes() > 0
        elif kind == "c10d":
            assert name in _SENT_TO_EACH, f"the bytes of {name} are not counted"
            counts["collectives"] += 1
            busy_until = event.end_ns()
        elif kind == "aten" and event.start_ns() >= busy_until:  # Not those inside another.
            counts["operator calls"] += 1
            busy_until = event.end_ns()
    return counts


def count(contender, workload):
    device = torch.device("cpu")
    train = PEERS[contender](model_of(workload), device, Options())
    step = functools.partial(train, batches_of(workload, 0, device))
    for _ in range(3):
        step()
    return {**bytes_of(step), **calls_of(step)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="small batch", choices=WORKLOADS)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 8, 512])
    for name in ("hidden", "layers", "tokens"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--json", action="store_true")
    settings = parser.parse_args()
    sizes = {k: v for k in ("hidden", "layers", "tokens") if (v := getattr(settings, k))}
    workload = dataclasses.replace(WORKLOADS[settings.workload], **sizes)
    torch.set_flush_denormal(True)  # The fake group leaves old bytes in its results.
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
