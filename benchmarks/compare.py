"""Step time and peak memory of shardwise and its peers, each in fresh processes."""

import argparse
import dataclasses
import importlib.util
import json
import statistics
import sys
from pathlib import Path

import torch
from launching import run_ranks
from machine import default_matmul
from peers import PEERS, Options
from workloads import WORKLOADS

LOSS_TOLERANCE = 0.02
"""Of the first loss. bf16 rounds differently under DDP's autocast."""
_BOUNDS = ("floor", "wire")


def read_settings():
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join(WORKLOADS)
    parser.add_argument("workloads", nargs="*", default=["small batch"], help=f"all, or: {names}")
    parser.add_argument("--only", nargs="+", choices=PEERS, help="these contenders and FSDP2")
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or None)
    parser.add_argument("--tokens", type=int, help="for each rank")
    parser.add_argument("--hidden", type=int, help="a multiple of 192")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--replicate", type=int, default=1, help="ranks along that axis")
    parser.add_argument("--tensor", type=int, help="ranks along that axis")
    parser.add_argument("--recompute", action="store_true", help="each block, in backward")
    parser.add_argument("--compile", action="store_true", help="each block, with Inductor")
    parser.add_argument("--steps", type=int, default=6, help="timed, after two to warm up")
    parser.add_argument("--rounds", type=int, default=2, help="turns for each contender")
    parser.add_argument("--json", type=Path, help="add the results to this file, for chart.py")
    parser.add_argument(
        "--matmul",
        choices=["native", "fp32"],
        default=default_matmul(),
        help="the CPU kernel for bf16 products; default: fp32 if the CPU has no bf16 instructions",
    )
    settings = parser.parse_args()
    if torch.cuda.is_available() and settings.matmul == "fp32":
        parser.error("--matmul fp32 is for CPUs")
    if settings.workloads == ["all"]:
        settings.workloads = list(WORKLOADS)
    if not set(settings.workloads) <= set(WORKLOADS):
        parser.error(f"the workloads are: all, {names}")
    return settings


def contenders(only, options):
    names = [name for name in PEERS if not only or name in ("FSDP2", *only)]
    if options != Options():
        names = [name for name in names if name.startswith(("FSDP2", "shardwise"))]
    if torch.cuda.is_available():
        names = [name for name in names if name != "shardwise, p2p"]
    if "ZeRO-3" in names and importlib.util.find_spec("deepspeed") is None:
        print("ZeRO-3 is left out, since DeepSpeed is not installed: see `make bench-all`.")
        names.remove("ZeRO-3")
    return names


def measure(contender, workload, options, steps, matmul, prefixes=None, address="127.0.0.1"):
    job = {"contender": contender, "steps": steps, "matmul": matmul}
    job |= {"workload": vars(workload), "options": vars(options)}
    script = Path(__file__).with_name("contender.py")
    return run_ranks([script], job, workload.ranks, {"MASTER_ADDR": address}, prefixes)


def summary(runs):
    seconds = min(min(run["seconds"]) for run in runs)
    memory = {key: statistics.median(run[key] for run in runs) for key in ("peak", "growth")}
    return {"seconds": seconds, **memory}


def report(figures):
    base, columns = figures["FSDP2"], {"seconds": 1e-3, "peak": 2**20, "growth": 2**20}
    titles = ("step ms", "peak MiB", "growth MiB")
    print(" " * 22 + "".join(f"{title:>12}{'of FSDP2':>10}" for title in titles))
    for name, own in figures.items():
        shown = ["seconds"] if name in _BOUNDS else columns
        cells = (f"{own[key] / columns[key]:12.0f}{own[key] / base[key]:10.2f}" for key in shown)
        print(f"{name:22}" + "".join(cells))
    if set(_BOUNDS) <= set(figures):
        limit = sum(figures[name]["seconds"] for name in _BOUNDS)
        for name in (each for each in figures if each.startswith("shardwise")):
            print(
                f"{name} takes {figures[name]['seconds'] / limit:.2f} of the floor plus the wire."
            )


def check_losses(results):
    expected = torch.tensor(results["FSDP2"][0]["losses"])
    gaps = {}
    for name in (each for each in results if each not in _BOUNDS):
        losses = torch.tensor([run["losses"] for run in results[name]])
        gaps[name] = ((losses - expected) / expected[0]).abs().max().item()
    listed = "; ".join(f"{name} {gap:.2%}" for name, gap in gaps.items() if name != "FSDP2")
    if not all(gap <= LOSS_TOLERANCE for gap in gaps.values()):
        sys.exit(f"The losses disagree with FSDP2's: {listed}.")
    print(f"The losses agree with FSDP2's in every step: {listed}.\n", flush=True)


def main():
    settings = read_settings()
    given = {name: value for name, value in vars(settings).items() if value is not None}
    options = Options(**{name: given[name] for name in vars(Options()) if name in given})
    for title in settings.workloads:
        changes = {name: given[name] for name in vars(WORKLOADS[title]) if name in given}
        workload = dataclasses.replace(WORKLOADS[title], **changes)
        options = dataclasses.replace(options, tensor=workload.tensor)
        names = contenders(settings.only, options)
        results = {name: [] for name in names}
        for name in names * settings.rounds:
            results[name].append(measure(name, workload, options, settings.steps, settings.matmul))
        print(
            f"{title}: {results['FSDP2'][0]['parameters'] / 1e6:.0f}M parameters, {workload.ranks} "
            f"{'GPU' if torch.cuda.is_available() else 'CPU'} ranks, {workload.tokens} tokens "
            f"each, {settings.matmul} kernels for bf16 products, torch {torch.__version__}.\n"
            f"Best of {settings.rounds} x {settings.steps} steps; median of the rounds' peaks."
        )
        figures = {name: summary(runs) for name, runs in results.items()}
        report(figures)
        check_losses(results)
        if settings.json:
            settings.json.parent.mkdir(parents=True, exist_ok=True)
            before = json.loads(settings.json.read_text()) if settings.json.exists() else {}
            settings.json.write_text(json.dumps({**before, title: figures}))


if __name__ == "__main__":
    main()
