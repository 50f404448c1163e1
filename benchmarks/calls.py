"""The Python calls inside shardwise in a step with clipping, and what `stats` costs.

Run it under torchrun. `--by-file` lists the calls.
"""

import collections
import cProfile
import gc
import pstats
import sys
import time
import timeit
from pathlib import Path

import torch
import torch.distributed as dist

import shardwise


def calls_by_file(step):
    package, profile = Path(shardwise.__file__).parent, cProfile.Profile()
    gc.disable()  # A collection would add the finalizers of models that were dropped earlier.
    try:
        profile.runcall(step)
    finally:
        gc.enable()
    counts = collections.Counter()
    for (file, *_), (_, calls, *_) in pstats.Stats(profile).stats.items():
        if Path(file).is_relative_to(package):
            counts[str(Path(file).relative_to(package))] += calls
    return counts


def stepping(model, tokens):
    """A function for one step, after the two in which the schedule is learnt."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step():
        model(input_ids=tokens, labels=tokens).loss.backward()
        shardwise.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step()
    step()
    return step


def main():
    from workloads import WORKLOADS, batches_of, model_of

    workload = WORKLOADS["many layers"]
    model = shardwise.shard(model_of(workload), precision="bf16")
    step = stepping(model, batches_of(workload, dist.get_rank(), model.device)[0])
    counts = calls_by_file(step)
    seconds = min(timeit.repeat(step, number=1, repeat=8))
    shardwise.stats(model)
    start = time.perf_counter()
    shardwise.stats(model)
    asking = time.perf_counter() - start
    if dist.get_rank() == 0:
        for file, count in counts.most_common() if "--by-file" in sys.argv else ():
            print(f"{count:8,} {file}")
        print(f"{counts.total():,} calls in a step of {seconds * 1000:.0f} ms")
        print(f"A call of stats takes {asking * 1000:.1f} ms")


if __name__ == "__main__":
    main()
