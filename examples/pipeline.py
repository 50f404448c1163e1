"""Two stages, each on half of the ranks: torchrun --nproc-per-node 4 examples/pipeline.py"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import shardwise as sw

kind = sw.mesh().device_type  # This also starts the process group.
mesh = init_device_mesh(kind, (2, dist.get_world_size() // 2), mesh_dim_names=("pp", "dp"))
index = mesh.get_local_rank("pp")

torch.manual_seed(0)
layers = {str(i): nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for i in range(4)}
module = nn.Sequential()
for name in list(layers)[2 * index : 2 * index + 2]:
    module.add_module(name, layers[name])  # Under its name in the entire model.
sw.shard(module, mesh=mesh["dp"])

device = next(module.parameters()).device
stage = PipelineStage(module, index, 2, device, group=mesh.get_group("pp"))
schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
optimizer = torch.optim.AdamW(module.parameters(), lr=0.01)

torch.manual_seed(1 + mesh.get_local_rank("dp"))
x = torch.randn(16, 32).to(device)
for step in range(10):
    losses = []
    schedule.step(x) if stage.is_first else schedule.step(target=x.tanh(), losses=losses)
    norm = sw.clip_grad_norm_(module, 1.0)  # Of both stages.
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == dist.get_world_size() - 1:
        print(f"step {step}: loss {sum(losses).item() / 4:.4f}, norm {norm.item():.4f}")
sw.save("runs/pipeline", module, optimizer)  # One checkpoint of the entire model.
