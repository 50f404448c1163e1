"""Train LoRA on a diffusion transformer, and export it for diffusers.

torchrun --nproc-per-node 2 examples/diffusion_lora.py [FOLDER_OF_A_FLUX_PIPELINE]

Without a folder, it makes a tiny Flux with random weights. Random tensors stand in for the latents
and the prompts' embeddings, which a real job computes with the pipeline's VAE and text encoders.
"""

import sys

import torch
import torch.distributed as dist
from diffusers import FluxTransformer2DModel
from peft import LoraConfig

import shardwise as sw

pipeline = sys.argv[1] if len(sys.argv) > 1 else "runs/tiny-flux"
if len(sys.argv) == 1:
    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1}
    tiny = FluxTransformer2DModel(**sizes, joint_attention_dim=32, pooled_projection_dim=32)
    sw.export(f"{pipeline}/transformer", sw.shard(tiny))

model = sw.from_pretrained(pipeline, subfolder="transformer", precision="bf16", recompute=True)
model.add_adapter(LoraConfig(r=8, lora_alpha=16, target_modules=["to_q", "to_k", "to_v"]))
model.train()
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=3e-3)

torch.manual_seed(dist.get_rank())  # Each rank has a batch of its own.
config = model.config
with torch.device(model.device):
    latents, noise = torch.randn(2, 2, 16, config.in_channels)
    time = torch.rand(2)
    conditions = {
        "encoder_hidden_states": torch.randn(2, 8, config.joint_attention_dim),
        "pooled_projections": torch.randn(2, config.pooled_projection_dim),
        "img_ids": torch.zeros(16, 3),
        "txt_ids": torch.zeros(8, 3),
        "guidance": torch.ones(2) if config.guidance_embeds else None,
    }

for step in range(11):
    noisy = torch.lerp(latents, noise, time.view(-1, 1, 1))
    velocity = model(noisy, timestep=time, **conditions).sample
    loss = torch.nn.functional.mse_loss(velocity.float(), noise - latents)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 5 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")

sw.export("runs/flux-lora", model)  # For pipe.load_lora_weights("runs/flux-lora").
dist.destroy_process_group()
