"""One route from files to shards, under torchrun. `loading.py` starts this."""

import functools
import importlib
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils.fsdp_utils import fsdp2_prepare_model
from machine import clock, peak_bytes, reset_peak
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM
from transformers.distributed import DistributedConfig

import shardwise


def with_shardwise(folder, device):
    return shardwise.from_pretrained(folder).parameters()


def streamed(folder, device):
    return with_shardwise(folder if dist.get_rank() == 0 else folder / "absent", device)


def with_accelerate(folder, device):
    """As `accelerate launch` sets it up for FSDP2 with RAM-efficient loading."""
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true")
    model = AutoModelForCausalLM.from_pretrained(folder)
    os.environ.update(ACCELERATE_USE_FSDP="false")
    accelerator = Accelerator(cpu=device.type == "cpu")
    # Without a GPU, `prepare` would not shard at all, so this calls what it would call.
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=True
    )
    accelerator.state.device_mesh = None
    return fsdp2_prepare_model(accelerator, model).parameters()


def with_our_accelerator(folder, device, **options):
    """An unmodified script under the same settings."""
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true")
    model = AutoModelForCausalLM.from_pretrained(folder, **options)
    return shardwise.hf.Accelerator().prepare(model).parameters()


def ours_prepared(folder, device):
    return shardwise.hf.Accelerator().prepare(shardwise.from_pretrained(folder)).parameters()


def with_transformers(folder, device):
    layout = DistributedConfig(fsdp_size=dist.get_world_size())
    return AutoModelForCausalLM.from_pretrained(folder, distributed_config=layout).parameters()


def with_torchs_reader(folder, device):
    with torch.device("meta"):
        model = LlamaForCausalLM._from_config(AutoConfig.from_pretrained(folder))
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device=device)
    dcp.load(model.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    return model.parameters()


def bare_read(folder, device):
    """This rank's share of the bytes, into new memory, with no model."""
    parts = []
    for path in sorted(folder.glob("*.safetensors")):
        part = torch.empty(path.stat().st_size // dist.get_world_size(), dtype=torch.uint8)
        with path.open("rb", buffering=0) as file:
            file.seek(part.numel() * dist.get_rank())
            file.readinto(part.numpy())
        parts.append(part.to(device))
    return parts


ROUTES = {
    "Accelerate": with_accelerate,
    "transformers": with_transformers,
    "torch's reader": with_torchs_reader,
    "shardwise": with_shardwise,
    "shardwise, streamed": streamed,
    "shardwise, prepared": ours_prepared,
    "shardwise.hf": with_our_accelerator,
    "shardwise.hf, to fp32": functools.partial(with_our_accelerator, dtype=torch.float32),
    "bare read": bare_read,
}


def main():
    route, folder, result = sys.argv[1], *map(Path, sys.argv[2:])
    if "hf" in route or "prepared" in route:  # It would change how the stock routes load.
        importlib.import_module("shardwise.hf")
    host = device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    clock(device)
    reset_peak(host)
    before, start = peak_bytes(host), clock(device)
    weights = list(ROUTES[route](folder, device))
    # A route that only maps the files has not read them yet.
    parts = [each.to_local() if hasattr(each, "to_local") else each for each in weights]
    for part in parts:
        part.detach().view(-1)[:: 4096 // part.itemsize].clone()
    seconds = clock(device) - start
    peak = peak_bytes(host) - before + (peak_bytes(device) if device != host else 0)
    # Nor has it any memory of its own, until the first step writes to the weights.
    for part in parts:
        part.detach().view(-1)[:: 4096 // part.itemsize].mul_(1)
    times = {"seconds": seconds, "written": clock(device) - start}

    facts = torch.tensor([peak, 0])
    dist.all_reduce(facts[:1], dist.ReduceOp.MAX)
    if route != "bare read":
        facts[1] = sum(each.detach().bfloat16().view(torch.int16).sum().item() for each in parts)
    dist.all_reduce(facts[1:])
    if dist.get_rank() == 0:
        peak, total = facts.tolist()
        result.write_text(json.dumps({**times, "peak": peak, "sum": total}))
    clock(device)
    os._exit(0)  # On Accelerate's route, gloo's threads sometimes abort a normal exit.


if __name__ == "__main__":
    main()
