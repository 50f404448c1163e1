"""A step on XLA: shardwise against torch_xla's own wrapper, in turns in one process."""

import argparse
import functools
import statistics
import time

import torch
import torch_xla
import transformers
from torch_xla.core import xla_model
from torch_xla.distributed import spmd
from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

import shardwise.xla

WARM_UP_STEPS = 3


def with_torch_xla(model, mesh):
    def shard_output(output, mesh):
        spmd.mark_sharding(getattr(output, "logits", output), mesh, ("fsdp", None, None))

    layers = {type(model.model.layers[0])}
    policy = functools.partial(transformer_auto_wrap_policy, transformer_layer_cls=layers)
    return SpmdFullyShardedDataParallel(
        model, mesh=mesh, shard_output=shard_output, auto_wrap_policy=policy
    )


def with_shardwise(model, mesh):
    return shardwise.xla.shard(model, mesh=mesh)


def job(shard, settings):
    mesh = spmd.get_1d_mesh("fsdp")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=2048,
        hidden_size=settings.hidden,
        intermediate_size=3 * settings.hidden,
        num_hidden_layers=settings.layers,
        num_attention_heads=8,
        use_cache=False,
    )
    model = shard(transformers.LlamaForCausalLM(config), mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    batch = torch.randint(2048, (2 * mesh.size(), settings.tokens))
    while True:
        start = time.perf_counter()
        tokens = batch.to("xla")
        spmd.mark_sharding(tokens, mesh, ("fsdp", None))
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        xla_model.wait_device_ops()
        yield time.perf_counter() - start, loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"hidden": 256, "layers": 4, "tokens": 64, "steps": 30}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    settings = parser.parse_args()
    torch_xla.runtime.use_spmd()
    jobs = {"torch_xla": job(with_torch_xla, settings), "shardwise": job(with_shardwise, settings)}
    steps = [list(map(next, jobs.values())) for _ in range(WARM_UP_STEPS + settings.steps)]
    medians = []
    for name, own in zip(jobs, zip(*steps[WARM_UP_STEPS:], strict=True), strict=True):
        medians.append(statistics.median(seconds for seconds, _ in own))
        ratio = medians[-1] / medians[0]
        print(
            f"{name:10} median step {medians[-1] * 1e3:6.1f} ms, {ratio:.2f}; loss {own[-1][1]:.4f}"
        )


if __name__ == "__main__":
    main()
