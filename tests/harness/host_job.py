"""A job for several torchrun agents, whose result does not depend on the number of ranks."""

import contextlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import shardwise as sw
from tests.harness.models import Net

STEPS, PAUSE_AT = 6, 3


def start():
    torch.manual_seed(0)
    return Net()


def train(model, optimizer, step, rank, ranks):
    batch = torch.randn(6, 6, generator=torch.Generator().manual_seed(step))
    optimizer.zero_grad()
    model(batch[rank::ranks]).square().mean().backward()
    optimizer.step()


def main(shared):
    hosts = int(os.environ["GROUP_WORLD_SIZE"])
    if hosts == 1 and not (shared / "run").exists():
        time.sleep(200)  # The agent starts this again when the other host arrives.
    model = sw.shard(start(), mesh=sw.mesh(replicate=hosts))
    optimizer, first = torch.optim.AdamW(model.parameters()), 0
    rank, ranks = dist.get_rank(), dist.get_world_size()
    with contextlib.suppress(FileNotFoundError):
        first = sw.load(shared / "run", model, optimizer)["steps"]
    print(f"From step {first}, on {ranks} ranks of {hosts} hosts", flush=True)
    for step in range(first, STEPS):
        if step == PAUSE_AT and hosts > 1:
            (shared / f"paused-{rank}").touch()
            time.sleep(200 if Path.cwd().name == "doomed" else 0)
        train(model, optimizer, step, rank, ranks)
        sw.save(shared / "run", model, optimizer, extra={"steps": step + 1})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
