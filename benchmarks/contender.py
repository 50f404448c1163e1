"""One contender's training steps, under torchrun. `compare.py` starts this."""

import argparse
import json
import os
import re
import resource
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import shardwise

WARM_UP_STEPS = 2


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=1e-4, fused=True)


def with_shardwise(model, device, settings):
    shardwise.shard(
        model,
        mesh=shardwise.mesh(settings.replicate, tensor=settings.tensor),
        precision="bf16",
        tensor_plan="auto" if settings.tensor > 1 else None,
        recompute=settings.recompute,
        compile=settings.compile,
    )
    return model, adamw(model.parameters())


def with_fsdp2(model, device, settings):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    mesh, layers = shardwise.mesh(settings.replicate, tensor=settings.tensor), model.model.layers
    if settings.tensor > 1:
        plan = {  # The model's own, which shardwise reads.
            "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
            "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
            "model.layers.*.self_attn.o_proj": RowwiseParallel(),
            "model.layers.*.mlp.[gu]*_proj": ColwiseParallel(),
            "model.layers.*.mlp.down_proj": RowwiseParallel(),
            "lm_head": ColwiseParallel(output_layouts=Replicate()),
        }
        parallelize_module(model, mesh["tensor"], plan)
    for index, layer in enumerate(layers):
        if settings.compile:
            layer.compile()
        layers[index] = checkpoint_wrapper(layer) if settings.recompute else layer
    data = mesh["replicate", "shard"] if settings.replicate > 1 else mesh["shard"]
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    # The same units that shardwise chooses.
    for module in (model.model.embed_tokens, *layers, model.lm_head, model):
        fully_shard(module, mesh=data, mp_policy=policy)
    # Torch cannot fuse a step over parameters on different meshes, as the norms are.
    meshes = dict.fromkeys(each.device_mesh for each in model.parameters())
    groups = [{"params": [p for p in model.parameters() if p.device_mesh == m]} for m in meshes]
    return model, adamw(groups)


def with_ddp(model, device, settings):
    wrapped = torch.nn.parallel.DistributedDataParallel(
        model.to(device), gradient_as_bucket_view=True
    )
    return torch.autocast(device.type, torch.bfloat16)(wrapped), adamw(model.parameters())


class FloorOptimizer:
    """Steps an fp32 copy of one rank's rows, as a sharded optimizer would."""

    def __init__(self, model):
        self.weights = list(model.parameters())
        self.shards = [self.rows(each).float() for each in self.weights]
        for shard in self.shards:
            shard.grad = torch.zeros_like(shard)
        self.optimizer = adamw(self.shards)

    def rows(self, tensor):
        return tensor.detach().chunk(dist.get_world_size())[dist.get_rank()]

    def step(self):
        for weight, shard in zip(self.weights, self.shards, strict=True):
            shard.grad.copy_(self.rows(weight.grad))
        self.optimizer.step()
        for weight, shard in zip(self.weights, self.shards, strict=True):
            self.rows(weight).copy_(shard)

    def zero_grad(self):
        for weight in self.weights:
            weight.grad = None


def with_floor(model, device, settings):
    for weight in model.to(device).parameters():
        weight.data = weight.data.bfloat16()
    return model, FloorOptimizer(model)


CONTENDERS = {
    "shardwise": with_shardwise,
    "fsdp2": with_fsdp2,
    "ddp": with_ddp,
    "floor": with_floor,
}


def multiply_bf16_in_fp32():
    """For CPUs without bf16 instructions, on which torch's bf16 product is up to 100x slower.

    Operands and results stay bf16, and sums are fp32, as with the instructions.
    """
    scratch = [torch.empty(0) for _ in range(3)]

    def wide(index, shape):
        return scratch[index].resize_(shape)

    def widened(index, tensor):
        if tensor.t().is_contiguous():
            return wide(index, tensor.t().shape).copy_(tensor.t()).t()
        return wide(index, tensor.shape).copy_(tensor)

    def mm(left, right):
        shape = (left.shape[0], right.shape[1])
        if left.dtype != torch.bfloat16:
            return torch.mm(left, right, out=left.new_empty(shape))
        return torch.mm(widened(0, left), widened(1, right), out=wide(2, shape)).bfloat16()

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is overridden.
        library.impl("mm", mm, "CPU")
    return library


def reset_peak(device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    elif sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    if sys.platform == "linux":
        return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def clock(device):
    """The time, once all ranks and their devices are idle."""
    dist.all_reduce(torch.zeros(1, device=device))
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("settings", type=json.loads)
    parser.add_argument("result", type=Path)
    arguments = parser.parse_args()
    settings = argparse.Namespace(**arguments.settings)

    torch.set_num_threads(1)
    device = torch.device("cpu")
    if settings.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    _kernels = multiply_bf16_in_fp32() if settings.matmul == "fp32" else None

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=8192,
        hidden_size=settings.hidden,
        intermediate_size=settings.hidden * 8 // 3,
        num_hidden_layers=settings.layers,
        num_attention_heads=12,
        num_key_value_heads=4,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    parameters = model.num_parameters()
    model, optimizer = CONTENDERS[arguments.contender](model, device, settings)
    torch.manual_seed(1 + dist.get_rank() // settings.tensor)
    tokens = torch.randint(8192, (1, settings.tokens)).to(device)

    seconds, losses = [], []
    for step in range(WARM_UP_STEPS + settings.steps):
        if step == WARM_UP_STEPS:
            reset_peak(device)
        start = clock(device)
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(clock(device) - start)
        losses.append(loss.item())

    peak = torch.tensor(peak_bytes(device), device=device)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        result = {"seconds": seconds[WARM_UP_STEPS:], "losses": losses, "peak": peak.item()}
        arguments.result.write_text(json.dumps({**result, "parameters": parameters}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
