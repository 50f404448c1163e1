"""python examples/xla.py: one process drives all of XLA's devices. See docs/guides/xla.md."""

import torch
import torch_xla
from torch import nn

import shardwise as sw
import shardwise.xla

torch_xla.runtime.use_spmd()
blocks = (nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(3))
model = sw.xla.shard(nn.Sequential(*blocks, nn.Linear(64, 1)), precision="bf16")
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for step in range(60):
    x = torch.randn(128, 64).to("xla")  # The whole batch.
    loss = (model(x) - x[:, :1]).square().mean()
    loss.backward()
    sw.clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    torch_xla.sync()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

sw.save("runs/xla", model, optimizer)
