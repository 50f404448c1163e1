"""Time and memory to get a pretrained model from its files into shards, by each route."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from loader import ROUTES

STOCK = ("Accelerate", "transformers", "torch's reader")


def read_settings():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 4)
    parser.add_argument("--rounds", type=int, default=3, help="turns for each route")
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--no-scale", action="store_true", help="skip the narrow models")
    return parser.parse_args()


def publish(folder, hidden, layers, vocabulary):
    """Returns the number of tensors, and of bytes."""
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=hidden * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=4,
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.uniform_(-1, 1)
    model.save_pretrained(folder, max_shard_size="400MB")
    return len(list(model.parameters())), sum(each.nbytes for each in model.parameters())


def measure(route, folder, ranks):
    result = Path(folder, "result.json")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command += [Path(__file__).with_name("loader.py"), route, folder, result]
    variables = {**os.environ, "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, env=variables, capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{route} failed:\n{run.stdout}{run.stderr}")
    return json.loads(result.read_text())


def compare(settings):
    results = {route: [] for route in settings.routes}
    with tempfile.TemporaryDirectory() as folder:
        tensors, nbytes = publish(folder, 2048, 10, 32000)
        for round in range(settings.rounds):
            for route, runs in results.items():
                runs.append(measure(route, folder, settings.ranks))
                print(f"round {round + 1}, {route}: {runs[-1]['seconds']:.2f} s", flush=True)
    medians = {
        route: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for route, runs in results.items()
    }
    print(f"\nLlama of {nbytes / 2**30:.2f} GiB, {tensors} tensors, {settings.ranks} ranks\n")
    titles = ("read, s", "of stock", "written, s", "of stock", "peak, shards")
    print(" " * 22 + "".join(f"{title:>14}" for title in titles))
    for route, own in medians.items():
        row = []
        for key in ("seconds", "written"):
            stock = [medians[each][key] for each in STOCK if each in medians]
            row += [own[key], own[key] / min(stock, default=float("nan"))]
        row.append(own["peak"] / (nbytes / settings.ranks))
        print(f"{route:22}" + "".join(f"{figure:14.2f}" for figure in row))
    sums = {run["sum"] for route in results if route != "bare read" for run in results[route]}
    if len(sums) > 1:
        sys.exit("\nThe routes gave different weights.")


def scale(settings):
    print("\nshardwise, on a narrow model, where the cost of each tensor is all there is:\n")
    for layers in (40, 400):
        with tempfile.TemporaryDirectory() as folder:
            tensors, _ = publish(folder, 64, layers, 256)
            runs = [measure("shardwise", folder, settings.ranks) for _ in range(settings.rounds)]
        seconds = statistics.median(run["seconds"] for run in runs)
        print(f"{tensors:6} tensors: {seconds:.2f} s, {seconds / tensors * 1e3:.2f} ms for each")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    chosen = read_settings()
    compare(chosen)
    if not chosen.no_scale:
        scale(chosen)
