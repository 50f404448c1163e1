"""Sharding with tensor parallelism: torchrun --nproc-per-node 4 examples/two_axes.py"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import shardwise as sw

mesh = sw.mesh(tensor=2)
sizes = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=101, num_attention_heads=4, **sizes))
sw.shard(model, mesh=mesh, tensor_plan="auto", recompute=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

# The ranks along the tensor axis take the same batch.
data = torch.Generator().manual_seed(mesh["shard"].get_local_rank())
for step in range(20):
    tokens = ((torch.randint(101, (8, 1), generator=data) + torch.arange(16)) % 101).to(
        model.device
    )
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    sw.clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if mesh.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")
