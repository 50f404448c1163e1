"""Runs torchtitan's Trainer, and writes down what it logs. compare.py starts this on four ranks.

    train.py FOLDER ENGINE [train:CASE | resume:CASE]...

Nothing here imports shardwise: the launcher decides which fully_shard torchtitan gets.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import on_cpu  # Before the rest of torchtitan.
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from cases import CASES, SAVED_AT, STEPS
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.config import Configurable, ParallelismConfig
from torchtitan.distributed import fsdp
from torchtitan.models import qwen3
from torchtitan.models.llama3.config_registry import llama3_debugmodel
from torchtitan.models.qwen3.config_registry import qwen3_moe_debug

OTHER = {"torch": "shardwise", "shardwise": "torch"}


class NoTokenizer(Configurable):
    @dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        pass

    def __init__(self, config, tokenizer_path):
        pass


class Tokens(BaseDataLoader):
    """Random tokens, which differ between steps and between data-parallel ranks."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_rank, seq_len, local_batch_size, **unused):
        self.rank, self.shape, self.served = dp_rank, (local_batch_size, seq_len + 1), 0

    def __iter__(self):
        while True:
            generator = torch.Generator().manual_seed(1000 * self.served + self.rank)
            tokens = torch.randint(64, self.shape, generator=generator)
            self.served += 1
            yield {"input": tokens[:, :-1].contiguous()}, tokens[:, 1:].contiguous()

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


def small_moe():
    """torchtitan's debug Qwen3 mixture of experts, with fewer and smaller layers."""
    config = qwen3_moe_debug()
    model = config.model_spec.model
    model.layers = qwen3._build_qwen3_moe_layers(
        fuse_qkv=True,
        n_layers=2,
        dim=model.dim,
        n_heads=8,
        n_kv_heads=4,
        head_dim=16,
        moe_hidden_dim=32,
        num_experts=8,
        top_k=2,
        attn_backend="flex",
        rope=qwen3.CosSinRoPE.Config(dim=16, max_seq_len=4096, theta=1e6),
        moe_comm_backend="standard",
    )
    return config


def configure(model, degrees):
    config = small_moe() if model == "moe" else llama3_debugmodel()
    on_cpu.use_sdpa(config.model_spec.model)
    config.parallelism = ParallelismConfig(spmd_backend="partial_dtensor", **degrees)
    config.tokenizer, config.dataloader = NoTokenizer.Config(), Tokens.Config()
    config.training.steps = STEPS
    config.training.local_batch_size, config.training.seq_len = 2, 16
    config.training.mixed_precision_param = "bfloat16" if model == "llama-bf16" else "float32"
    config.training.disable_cuda_graphs = True
    config.loss.num_chunks = 2
    config.debug.seed = 0
    config.checkpoint.enable = True
    config.checkpoint.interval = SAVED_AT
    config.checkpoint.keep_latest_k = 0
    return config


def seed_checkpoint(folder, model):
    """The weights that all runs start from. On a CPU, FSDP2's ranks would draw equal shards."""
    path = folder / f"seed-{model}"
    if dist.get_rank() == 0 and not (path / ".metadata").exists():
        torch.manual_seed(0)
        with torch.device("meta"):
            whole = configure(model, {}).model_spec.model.build()
        whole.to_empty(device="cpu")
        with torch.no_grad():
            whole.init_weights(buffer_device=None)
        dcp.save(whole.state_dict(), checkpoint_id=path, no_dist=True)
    dist.barrier()
    return path


def run(folder, engine, action, case):
    model, degrees = CASES[case]
    config = configure(model, degrees)
    output = folder / engine / f"{action}-{case}"
    config.dump_folder = str(output)
    if action == "train":
        start = seed_checkpoint(folder, model)
    else:
        start = folder / OTHER[engine] / f"train-{case}" / "checkpoint" / f"step-{SAVED_AT}"
        config.checkpoint.initial_load_model_only = False
        config.checkpoint.load_only = True
    config.checkpoint.initial_load_path = str(start)

    trainer = config.build()
    logged = {}
    trainer.metrics_processor.log = lambda step, loss, max_loss, norm, **extra: logged.update(
        {step: (loss, norm)}
    )
    trainer.train()
    trainer.close()
    if dist.get_rank() == 0:
        output.mkdir(parents=True, exist_ok=True)
        (output / "steps.json").write_text(json.dumps(logged))
        print(f"{engine}: {action} {case} done", flush=True)


def main(folder, engine, *runs):
    if fsdp.fully_shard.__module__.partition(".")[0] != engine:
        sys.exit(f"torchtitan got {fsdp.fully_shard.__module__}, and not {engine}'s fully_shard.")
    dist.init_process_group("gloo")  # torchtitan starts it only for its first Trainer.
    for name in runs:
        run(Path(folder).resolve(), engine, *name.split(":"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
