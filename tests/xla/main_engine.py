"""The second of three steps, on two ranks of the main engine."""

import sys
from pathlib import Path

import torch

import shardwise as sw
from tests.harness.published import tiny

folder = Path(sys.argv[1])
model = sw.shard(tiny("llama", vocab_size=52))
optimizer = torch.optim.AdamW(model.parameters())
sw.load(folder / "xla", model, optimizer)
tokens = torch.randint(50, (8, 6), generator=torch.Generator().manual_seed(10))
own = tokens.chunk(2)[torch.distributed.get_rank()]
loss = model(input_ids=own, labels=own).loss
loss.backward()
sw.clip_grad_norm_(model, 0.5)
optimizer.step()
sw.save(folder / "main", model, optimizer)
torch.distributed.all_reduce(total := loss.detach())
(folder / "loss").write_text(str(total.item() / 2))
