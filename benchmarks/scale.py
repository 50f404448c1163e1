"""The host's work for a large model, as one rank of hundreds or thousands, on a fake process group.

The model is a 70B Llama. With --experts it is DeepSeek-V3, and only the set-up is timed, since
the work of a step follows the routing.

The weights come from a sparse file. Kernels that touch a whole weight are replaced by ones that
return at once, as a launch on a device does, so that what is timed is the host's own work.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardwise
from shardwise._comm import packing, transport, votes


def llama():
    return transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        use_cache=False,
    )


def deepseek():
    """The defaults are the published model's: 671B parameters, and 256 experts in a layer."""
    return transformers.DeepseekV3Config(architectures=["DeepseekV3ForCausalLM"], dtype="bfloat16")


def published_weights(model):
    """As on the hub, where each expert has its own three matrices."""
    for name, weight in model.state_dict().items():
        layer, _, last = name.rpartition(".")
        if not layer.endswith(".experts"):
            yield name, weight
            continue
        parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
        matrix = weight[0].chunk(len(parts))[0]
        yield from ((f"{layer}.{n}.{e}.weight", matrix) for n in range(len(weight)) for e in parts)


def publish(folder, config):
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    header, end = {}, 0
    for name, weight in published_weights(model):
        start, end = end, end + 2 * weight.numel()
        header[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with Path(folder, "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def idle_kernels():
    """Results keep their shapes, in memory that nothing touches."""
    library = torch.library.Library("aten", "IMPL")
    kernels = {
        "mm": lambda left, right: left.new_empty(left.size(0), right.size(1)),
        "embedding_dense_backward": lambda grad, _, rows, *rest: grad.new_empty(
            rows, grad.size(-1)
        ),
        "_foreach_copy_": lambda *given: None,
        "_chunk_cat.out": lambda *given, out: out,
        "split_with_sizes_copy.out": lambda *given, out: None,
        "zero_": lambda tensor: tensor,
        "div.Tensor": lambda tensor, _: torch.empty_like(tensor),
        "_fused_adamw_": lambda *given, **options: None,
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is overridden.
        for name, kernel in kernels.items():
            library.impl(name, kernel, "CPU")
    # The fake group's collectives copy their input into every rank's place.
    for name in ("all_gather_single", "reduce_scatter_single"):
        setattr(dist.ProcessGroup, name, lambda *given: None)
    packing.CPU_CHUNK_CAT_BYTES = math.inf  # As on a GPU.
    transport.CollectiveTransport._coalesces = lambda self: False
    return library


def one_rank(folder, ranks, steps, experts):
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    start = time.perf_counter()
    model = shardwise.from_pretrained(folder, precision="bf16", expert_parallel=experts).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    setup, seconds = time.perf_counter() - start, []
    tokens = torch.ones(1, 2, dtype=torch.long)
    _kernels = idle_kernels()
    for _ in range(2 + steps if experts == 1 else 0):
        start = time.thread_time()
        model(input_ids=tokens).logits.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.thread_time() - start)
    print(json.dumps([setup, min(seconds[2:], default=None)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", help="default: 512 8192, or 256")
    parser.add_argument("--experts", type=int, default=1, metavar="N", help="expert_parallel")
    parser.add_argument("--steps", type=int, default=5, help="timed, after two to warm up")
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.folder:
        return one_rank(settings.folder, settings.ranks[0], settings.steps, settings.experts)
    has_experts = settings.experts > 1
    print(f"{'ranks':>6}{'set-up, s':>12}{'step, ms':>12}{'messages':>12}{'connections':>13}")
    with tempfile.TemporaryDirectory() as folder:
        publish(folder, deepseek() if has_experts else llama())
        for ranks in settings.ranks or ([256] if has_experts else [512, 8192]):
            command = [sys.executable, __file__, f"--folder={folder}", f"--ranks={ranks}"]
            command += [f"--steps={settings.steps}", f"--experts={settings.experts}"]
            run = subprocess.run(command, capture_output=True)
            if run.returncode:
                sys.exit(run.stderr.decode())
            setup, step = json.loads(run.stdout.splitlines()[-1])
            pairs = list(votes.partners(0, ranks))
            peers = {rank for pair in pairs for rank in pair}
            step = "-" if step is None else f"{step * 1e3:.0f}"
            print(f"{ranks:6}{setup:12.1f}{step:>12}{len(pairs):12}{len(peers):13}")


if __name__ == "__main__":
    main()
