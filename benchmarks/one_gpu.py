"""Kernel launches, peak memory and step time of shardwise and FSDP2, on a single accelerator.

Each contender runs in a fresh process, as rank 0 of torch's fake process group, with real tensors
on the device. So this measures all that a rank does except the communication itself.
"""

import argparse
import functools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from absent_ranks import AbsentRanks
from peers import adamw
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.profiler import profile

import shardwise

_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_FIELDS += ("num_key_value_heads", "vocab_size")
SIZES = {  # 1B has the shapes of TinyLlama, and 8B those of Llama 3.
    "tiny": (64, 192, 3, 4, 2, 512),
    "1B": (2048, 5632, 22, 32, 4, 32000),
    "8B": (4096, 14336, 32, 32, 8, 128256),
}
WARM_UP_STEPS = 3
SECONDS_FOR_EACH = 220
LOSS_TOLERANCE = 0.02
"""Of the first loss."""


def model_on_meta(size):
    config = transformers.LlamaConfig(
        **dict(zip(_FIELDS, SIZES[size], strict=True)), use_cache=False, tie_word_embeddings=False
    )
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config)


def units_of(model):
    return [model.model.embed_tokens, *model.model.layers, model.lm_head]


def rotary_of(model, device):
    """Its tables are the model's only buffers."""
    return type(model.model.rotary_emb)(model.config).to(device)


def with_fsdp2(model, mesh, device):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*units_of(model), model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    model.to_empty(device=device)
    model.model.rotary_emb = rotary_of(model, device)


def with_shardwise(model, mesh, device):
    os.environ["SHARDWISE_TRANSPORT"] = "collective"
    model.model.rotary_emb = rotary_of(model, device)
    units, precision = set(units_of(model)), shardwise.Precision(torch.bfloat16, torch.float32)
    shardwise.shard(model, mesh=mesh, precision=precision, units=units.__contains__)


CONTENDERS = {"FSDP2": with_fsdp2, "shardwise": with_shardwise}


@torch.no_grad()
def initialise(model):
    """Both contenders get the same shards, so their losses can be compared."""
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.to_local().normal_(mean=float(weight.dim() == 1), std=0.02)


def train_step(model, optimizer, tokens):
    """Returns once the device is idle."""
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    torch.accelerator.synchronize()
    optimizer.zero_grad()
    return loss


def launches_of(step):
    """Kernels, copies and fills on the device. `None` if the profiler shows none of them."""
    with profile() as profiler:
        step()
    events, cpu = profiler.profiler.kineto_results.events(), torch.autograd.DeviceType.CPU
    if others := {each.name() for each in events if each.name().startswith("c10d::")}:
        sys.exit(f"The fake group itself ran {others}, which absent_ranks.py must replace.")
    # The ranges that either library names appear on the device's timeline too.
    return sum(e.device_type() != cpu and not e.is_user_annotation() for e in events) or None


def measure(contender, settings):
    device = torch.device(torch.accelerator.current_accelerator().type, 0)
    torch.accelerator.set_device_index(0)
    others = AbsentRanks(settings.ranks, device)
    model = model_on_meta(settings.size)
    found = {"parameters": model.num_parameters()}
    CONTENDERS[contender](model, init_device_mesh(device.type, (settings.ranks,)), device)
    initialise(model)
    train = functools.partial(train_step, model, adamw(model.parameters()))
    shape = (WARM_UP_STEPS + settings.steps, 1, settings.tokens)
    batches = torch.randint(model.config.vocab_size, shape).to(device)
    torch.accelerator.empty_cache()

    seconds, losses = [], []
    for number, batch in enumerate(batches):
        torch.accelerator.synchronize()
        if number == WARM_UP_STEPS:
            torch.accelerator.reset_peak_memory_stats()
        start = time.perf_counter()
        loss = train(batch)
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    found |= {
        "seconds": statistics.median(seconds[WARM_UP_STEPS:]),
        "allocated": torch.accelerator.max_memory_allocated(),
        "reserved": torch.accelerator.max_memory_reserved(),
        "losses": losses,
    }

    # The copies that stand in for collectives must not count as launches. Without them the weights
    # are garbage, which changes no launch, and so this step comes last.
    others.writes, before = False, sum(others.calls.values())
    found["launches"] = launches_of(lambda: train(batches[0]))
    found["collectives"] = sum(others.calls.values()) - before
    return found


def in_fresh_process(contender):
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, __file__, *sys.argv[1:], "--only", contender, result]
        try:
            run = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS_FOR_EACH)
        except subprocess.TimeoutExpired:
            sys.exit(f"{contender} did not end in {SECONDS_FOR_EACH} s.")
        if run.returncode:
            sys.exit(f"{contender} failed:\n{run.stdout}{run.stderr}")
        return json.loads(result.read_text())


def report(theirs, ours, settings):
    module = torch.get_device_module(torch.accelerator.current_accelerator())
    print(
        f"A Llama of {ours['parameters'] / 1e6:,.1f}M parameters, as rank 0 of {settings.ranks}, "
        f"with {settings.tokens:,} tokens a step, on {module.get_device_properties(0).name} with "
        f"torch {torch.__version__}. The time is the median of {settings.steps} steps.\n\n"
        f"| {settings.size} | FSDP2 | shardwise | Ratio |\n| --- | ---: | ---: | ---: |"
    )
    rows = {
        "Kernel launches": ("launches", 1, ",.0f"),
        "Collectives": ("collectives", 1, ",.0f"),
        "Peak allocated, MiB": ("allocated", 2**20, ",.1f"),
        "Peak reserved, MiB": ("reserved", 2**20, ",.1f"),
        "Step, ms": ("seconds", 1e-3, ",.1f"),
    }
    for title, (key, unit, form) in rows.items():
        cells = [f"{e[key] / unit:{form}}" if e[key] else "not measured" for e in (theirs, ours)]
        ratio = f"{ours[key] / theirs[key]:.2f}" if ours[key] and theirs[key] else ""
        print(f"| {title} | {' | '.join(cells)} | {ratio} |")
    if not (theirs["launches"] and ours["launches"]):
        print("\nThe profiler shows no events on this device, so launches were not counted.")


def check_losses(theirs, ours):
    """Garbage in any weight or gradient would show here."""
    gaps = [abs(a - b) / theirs[0] for a, b in zip(theirs, ours, strict=True)]
    if not all(math.isfinite(gap) and gap <= LOSS_TOLERANCE for gap in gaps):
        sys.exit(f"The losses disagree, so do not use the times. FSDP2: {theirs}. Ours: {ours}.")
    print(f"\nThe losses are finite, and agree within {max(gaps):.2%} in every step.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("--ranks", type=int, default=8, choices=(2, 4, 8, 16, 32))
    parser.add_argument("--tokens", type=int, help="in a step; default: 2048, or 16 for tiny")
    parser.add_argument("--steps", type=int, default=10, help="timed, after three to warm up")
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.tokens is None:
        settings.tokens = 16 if settings.size == "tiny" else 2048
    if settings.tokens < 2 or settings.steps < 1:
        parser.error("it takes at least two tokens and one step")
    if not torch.accelerator.is_available():
        parser.error("torch sees no accelerator")
    if settings.only:
        contender, result = settings.only
        Path(result).write_text(json.dumps(measure(contender, settings)))
        return
    theirs, ours = map(in_fresh_process, CONTENDERS)
    report(theirs, ours, settings)
    check_losses(theirs["losses"], ours["losses"])


if __name__ == "__main__":
    main()
