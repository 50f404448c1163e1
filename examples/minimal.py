"""torchrun --nproc-per-node 2 examples/minimal.py"""

import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw

layers = [nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(4)]
model = sw.shard(nn.Sequential(nn.Embedding(100, 64), *layers, nn.Linear(64, 100)))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
device = next(model.parameters()).device

torch.manual_seed(dist.get_rank())  # Each rank draws batches of its own.
for step in range(31):
    tokens = torch.randint(100, (8, 16), device=device)
    loss = nn.functional.cross_entropy(model(tokens).mT, (tokens + 1) % 100)
    loss.backward()
    sw.clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")
dist.destroy_process_group()
