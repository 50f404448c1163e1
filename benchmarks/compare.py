"""Step time and peak memory of shardwise, FSDP2 and DDP, each in fresh processes."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

LOSS_TOLERANCE = 0.02
"""Of the first loss. bf16 rounds differently under DDP's autocast."""


def read_settings():
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=gpus or 2)
    parser.add_argument("--replicate", type=int, default=1, help="ranks along that axis")
    parser.add_argument("--tensor", type=int, default=1, help="ranks along that axis")
    parser.add_argument("--recompute", action="store_true", help="each block, in backward")
    parser.add_argument("--compile", action="store_true", help="each block, with Inductor")
    parser.add_argument("--tokens", type=int, default=128, help="for each rank")
    parser.add_argument("--hidden", type=int, default=768, help="a multiple of 24")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--steps", type=int, default=6, help="timed, after two to warm up")
    parser.add_argument("--rounds", type=int, default=2, help="turns for each contender")
    parser.add_argument(
        "--matmul",
        choices=["native", "fp32"],
        help="the CPU kernel for bf16 products; default: fp32 if the CPU has no bf16 instructions",
    )
    settings = parser.parse_args()
    settings.device = "cuda" if gpus else "cpu"
    if gpus and settings.matmul == "fp32":
        parser.error("--matmul fp32 is for CPUs")
    if settings.matmul is None:
        native = gpus or torch.ops.mkldnn._is_mkldnn_bf16_supported()
        settings.matmul = "native" if native else "fp32"
    return settings


def measure(contender, transport, settings):
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += ["--local-addr=127.0.0.1", f"--nproc-per-node={settings.ranks}"]
        command += [Path(__file__).with_name("contender.py"), contender]
        command += [json.dumps(vars(settings)), result]
        variables = {**os.environ, "OMP_NUM_THREADS": "1", "SHARDWISE_TRANSPORT": transport}
        run = subprocess.run(command, env=variables, capture_output=True, text=True)
        if run.returncode:
            sys.exit(f"{contender} failed:\n{run.stdout}{run.stderr}")
        return json.loads(result.read_text())


def report(results, settings):
    def seconds(name):
        return min(min(run["seconds"]) for run in results[name])

    def peak(name):
        return statistics.median(run["peak"] for run in results[name])

    print(
        f"\nLlama of {results['FSDP2'][0]['parameters'] / 1e6:.0f}M, {settings.ranks} "
        f"{settings.device} ranks, {settings.tokens} tokens each, {settings.matmul} kernels for "
        f"bf16 products, torch {torch.__version__}.\n"
        f"Best of {settings.rounds} x {settings.steps} steps; median of the rounds' peaks.\n"
    )
    print(f"{'':22}{'step ms':>9}{'of FSDP2':>10}{'peak MiB':>10}{'of FSDP2':>10}  loss")
    for name, runs in results.items():
        print(
            f"{name:22}{seconds(name) * 1e3:9.1f}{seconds(name) / seconds('FSDP2'):10.2f}"
            f"{peak(name) / 2**20:10.0f}{peak(name) / peak('FSDP2'):10.2f}"
            f"  {runs[0]['losses'][0]:.3f} -> {runs[0]['losses'][-1]:.3f}"
        )


def check_losses(results):
    expected = torch.tensor(results["FSDP2"][0]["losses"])
    runs = [run for name in results if name != "floor" for run in results[name]]
    gap = (
        ((torch.tensor([run["losses"] for run in runs]) - expected) / expected[0])
        .abs()
        .max()
        .item()
    )
    if not gap <= LOSS_TOLERANCE:
        sys.exit(f"\nThe losses disagree: they differ from FSDP2's by up to {gap:.2%}.")
    print(f"\nThe losses agree in every step, to {gap:.2%}. (A floor's ranks train apart.)")


def main():
    settings = read_settings()
    contenders = {"FSDP2": ("fsdp2", "")}
    if settings.device == "cpu":
        contenders["shardwise, p2p"] = ("shardwise", "p2p")
    contenders["shardwise, collective"] = ("shardwise", "collective")
    if settings.replicate == settings.tensor == 1 and not (settings.recompute or settings.compile):
        contenders |= {"DDP": ("ddp", ""), "floor": ("floor", "")}

    results = {name: [] for name in contenders}
    for round in range(settings.rounds):
        for name, contender in contenders.items():
            result = measure(*contender, settings)
            results[name].append(result)
            print(f"round {round + 1}, {name}: {min(result['seconds']) * 1e3:.0f} ms", flush=True)
    report(results, settings)
    check_losses(results)


if __name__ == "__main__":
    main()
