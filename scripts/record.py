"""Record what training does, to show that a refactoring has changed nothing.

    make record            # before: writes build/record.json
    make record-check      # after: fails at the first difference

Each configuration trains for three steps on four CPU ranks. The record has every rank's collectives
in order with their sizes, the losses, a hash of the final weights, and some of the planner's
answers. Losses depend on the processor, so compare only records from one machine.
"""

import functools
import hashlib
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

RECORD = Path("build/record.json")
events = []


def log_calls(owner, name, describe):
    function = getattr(owner, name)

    @functools.wraps(function)
    def logged(*args, **kwargs):
        events.append(f"{name} {describe(*args)}")
        return function(*args, **kwargs)

    setattr(owner, name, logged)


def sizes(*args):
    return [f"{each.numel()} {each.dtype}" for each in args if isinstance(each, torch.Tensor)]


for each in dir(dist):
    if each.startswith(
        ("all_gather_", "reduce_scatter_", "all_to_all_", "all_reduce", "broadcast")
    ):
        log_calls(dist, each, sizes)
log_calls(dist, "batch_isend_irecv", lambda ops: sizes(*(op.tensor for op in ops)))
log_calls(dist.ProcessGroupGloo, "send", lambda *_: "a vote")

# Imported only now, since shardwise looks up some collectives at import.
import shardwise as sw  # noqa: E402
from shardwise import fsdp  # noqa: E402


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(64), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(64, 130), nn.Linear(130, 64)

    def forward(self, x):
        return x + self.down(self.drop(self.up(self.norm(x)).tanh()))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(51, 64), nn.Linear(64, 51)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.positions = nn.Parameter(torch.randn(1, 100, 64))
        self.blocks = nn.ModuleList(Block() for _ in range(5))

    def forward(self, tokens, skip=None):
        x = self.embed(tokens) * self.scale + self.positions[:, : tokens.shape[1]]
        for index, block in enumerate(self.blocks):
            x = x if index == skip else block(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1).float(), tokens.flatten())


def backward(model, **options):
    loss = model(torch.randint(51, (2, 7)), **options)
    loss.backward()
    events.append(f"loss {loss.item().hex()}")


def accumulating(model):
    with sw.no_sync(model):
        backward(model)
    backward(model)


def uneven(model):
    with sw.join(model):
        for _ in range(dist.get_rank() % 3):
            backward(model, skip=dist.get_rank())


def editing(model):
    with sw.gathered(model.blocks[1], writeback=True), torch.no_grad():
        model.blocks[1].up.weight.mul_(0.9)
    backward(model)


def unsharding(model):
    model.unshard()
    model.blocks[0].unshard(async_op=True)
    model.set_requires_all_reduce(False)
    backward(model)
    model.set_requires_all_reduce(True)
    backward(model)


def fully_shard(model, mesh):
    for each in (*model.blocks, model):
        fsdp.fully_shard(each, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))
    return model


PLAN = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
INT8 = sw.Precision(torch.bfloat16, gather_dtype=torch.int8)
CONFIGURATIONS = {
    "default": {},
    "bf16 on the collective transport": {"precision": "bf16", "transport": "collective"},
    "bf16 on the all-to-all transport": {"precision": "bf16", "transport": "all-to-all"},
    "large buckets": {"pack_below": 131072, "precision": "bf16"},
    "8 bits": {"precision": INT8, "transport": "collective"},
    "no reshard": {"reshard_after_forward": False},
    "reshard to two": {"reshard_after_forward": 2, "transport": "collective"},
    "replicas, no_sync": {"mesh": {"replicate": 2}, "step": accumulating},
    "tensor parallelism": {"mesh": {"tensor": 2}, "tensor_plan": PLAN, "step": editing},
    "recompute, offload": {"recompute": True, "offload": True},
    "ranks that differ": {"step": uneven, "pack_below": 16384},
    "gathered": {"step": editing, "precision": "bf16"},
    "fully_shard": {"mesh": {"replicate": 2}, "shard": fully_shard, "step": unsharding},
}


def train(shard=sw.shard, step=backward, mesh=None, transport="p2p", pack_below=1024, **options):
    os.environ.update(SHARDWISE_TRANSPORT=transport, SHARDWISE_PACK_BELOW=str(pack_below))
    torch.manual_seed(0)
    model = shard(Model(), mesh=sw.mesh(**mesh or {}), **options)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + dist.get_rank() // (mesh or {}).get("tensor", 1))
    for _ in range(3):
        step(model)
        events.append(f"norm {sw.clip_grad_norm_(model, 1.0).item().hex()}")
        optimizer.step()
        optimizer.zero_grad()
    weights = b"".join(each.numpy().tobytes() for each in sw.full_state_dict(model).values())
    events.append(f"weights {hashlib.sha256(weights).hexdigest()}")


def plan(shard=None, step=None, transport=None, pack_below=None, **options):
    with torch.device("meta"):
        model = Model()
    answer = sw.plan(model, inputs=torch.randint(51, (2, 7)), ranks=4, device="cpu", **options)
    events.extend(json.dumps(answer.to_dict(), indent=0).splitlines())


def main():
    if "--check" in sys.argv and not RECORD.exists():
        sys.exit(f"There is no {RECORD}. Run `make record` before your change.")
    record = {}
    for name, options in CONFIGURATIONS.items():
        train(**options)
        if dist.get_rank() == 0:
            plan(**options)
        record[name], events[:] = list(events), []
    records = [None] * dist.get_world_size()
    dist.all_gather_object(records, record)
    if dist.get_rank() != 0:
        return
    if "--check" not in sys.argv:
        RECORD.parent.mkdir(exist_ok=True)
        RECORD.write_text(json.dumps(records, indent=1))
        return
    for rank, (before, now) in enumerate(zip(json.loads(RECORD.read_text()), records, strict=True)):
        for name in CONFIGURATIONS:
            for index, (old, new) in enumerate(zip(before[name], now[name], strict=True)):
                if old != new:
                    sys.exit(f"{name}: event {index} on rank {rank} was {old}, and is now {new}.")
    print(f"All {len(CONFIGURATIONS)} configurations are as recorded.")


if __name__ == "__main__":
    main()
