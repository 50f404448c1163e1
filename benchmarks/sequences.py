"""The resident memory that a long sequence adds to a short one, and its step time, against FSDP2.

The model is a Llama of hidden size 256, MLP size 1,024 and 4 layers, in fp32, on CPU ranks.
"""

import argparse
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

from launching import FREES_AT_ONCE, run_ranks

SHORT = 64
CONTENDERS = ("FSDP2", "shardwise")


@dataclass(frozen=True)
class Case:
    vocabulary: int
    tokens: int
    ranks: int
    recompute: bool = False
    """For both contenders."""
    options: dict = field(default_factory=dict)
    """For `shard`."""
    mesh: dict = field(default_factory=dict)
    """For `shardwise.mesh`."""


CASES = {
    "fused_loss": Case(32768, 4096, ranks=2, recompute=True, options={"fused_loss": True}),
    "context": Case(2048, 8192, ranks=4, mesh={"context": 4}),
}


def sharded(contender, case):
    import torch
    import transformers
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    import shardwise

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=case.vocabulary,
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=case.tokens,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    if contender == "shardwise":
        mesh = shardwise.mesh(**case.mesh)
        return shardwise.shard(model, mesh=mesh, recompute=case.recompute, **case.options)
    layers, mesh = model.model.layers, init_device_mesh("cpu", (case.ranks,))
    for index, layer in enumerate(layers if case.recompute else ()):
        layers[index] = checkpoint_wrapper(layer)
    for module in (model.model.embed_tokens, *layers, model.lm_head, model):
        fully_shard(module, mesh=mesh)
    return model


def one_rank(name, contender, steps, result):
    import torch
    import torch.distributed as dist
    from machine import peak_bytes, reset_peak, timed_step

    case, device = CASES[name], torch.device("cpu")
    dist.init_process_group("gloo")
    model = sharded(contender, case)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step(length):
        # All ranks have the same batch, so that the losses are comparable on any mesh.
        generator = torch.Generator().manual_seed(length)
        tokens = torch.randint(case.vocabulary, (1, length), generator=generator)
        return timed_step(model, optimizer, tokens)

    for _ in range(2):  # The optimizer's state and the order of collectives settle.
        step(SHORT)
    reset_peak(device)
    step(SHORT)
    short = peak_bytes(device)
    seconds, cpu, losses = zip(*(step(case.tokens) for _ in range(steps)), strict=True)
    added = torch.tensor(peak_bytes(device) - short)
    dist.all_reduce(added, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        found = {
            "added": added.item(),
            "seconds": min(seconds),
            "cpu": min(cpu),
            "loss": losses[-1],
        }
        Path(result).write_text(json.dumps(found))
    dist.destroy_process_group()


def measure(name, contender, steps):
    job = {"name": name, "contender": contender, "steps": steps}
    variables = {"CUDA_VISIBLE_DEVICES": "", **FREES_AT_ONCE}
    return run_ranks([__file__, "--job"], job, CASES[name].ranks, variables)


def report(name, steps):
    case, figures = CASES[name], {each: measure(name, each, steps) for each in CONTENDERS}
    base = figures["FSDP2"]
    print(
        f"{name}: vocabulary {case.vocabulary}, {case.tokens} tokens against {SHORT}, "
        f"{case.ranks} CPU ranks, best of {steps} steps."
    )
    titles = "".join(f"{each:>10}{'of FSDP2':>10}" for each in ("added MiB", "step s", "CPU s"))
    print(f"{'':12}{titles}{'loss':>10}")
    for contender, own in figures.items():
        memory = f"{own['added'] / 2**20:10.0f}{own['added'] / base['added']:10.3f}"
        seconds = "".join(f"{own[k]:10.2f}{own[k] / base[k]:10.2f}" for k in ("seconds", "cpu"))
        print(f"{contender:12}{memory}{seconds}{own['loss']:10.4f}", flush=True)
    if not abs(figures["shardwise"]["loss"] - base["loss"]) <= 1e-3:
        sys.exit("The loss disagrees with FSDP2's.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--steps", type=int, default=3, help="with the long sequence")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.job:
        return one_rank(**json.loads(settings.job))
    if not set(settings.cases) <= set(CASES):
        parser.error(f"the cases are: {', '.join(CASES)}")
    for name in settings.cases:
        report(name, settings.steps)


if __name__ == "__main__":
    main()
