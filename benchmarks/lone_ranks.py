"""What it costs a step that one rank may read alone. Run it under torchrun.

Steps with and without that ability take turns in the same processes, so both see the same noise.
"""

import gc
import statistics
import sys
import time

import torch
import torch.distributed as dist
from workloads import WORKLOADS, batches_of, model_of

import shardwise

PAIRS = 20


def main(name="many layers"):
    model = shardwise.shard(model_of(WORKLOADS[name]), precision="bf16")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    (tokens, *_) = batches_of(WORKLOADS[name], dist.get_rank(), model.device)
    lone = model._shardwise.runtime.lone
    standby, seconds = lone._standby, {True: [], False: []}
    gc.freeze()
    for number in range(2 * PAIRS + 2):
        is_on = number % 4 in (0, 3)
        lone._standby = standby if is_on else None
        gc.collect()  # A full collection takes as long as a step, and would fall on either side.
        dist.barrier()
        start = time.perf_counter()
        model(input_ids=tokens, labels=tokens).loss.backward()
        shardwise.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds[is_on].append(time.perf_counter() - start)
    lone._standby = standby
    if dist.get_rank() == 0:
        for label, pick in (("best", min), ("median", statistics.median)):
            on, off = (1000 * pick(seconds[each][1:]) for each in (True, False))
            print(f"{label}: {on:.0f} ms with, {off:.0f} ms without, a ratio of {on / off:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
