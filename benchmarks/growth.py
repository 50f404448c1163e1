"""How a step's time grows with ten times the layers or the parameters, beside the floor's."""

import argparse
import dataclasses

import torch
from compare import measure
from machine import default_matmul
from peers import Options
from workloads import WORKLOADS

PAIRS = {
    "layers": (WORKLOADS["many layers"], dataclasses.replace(WORKLOADS["many layers"], layers=960)),
    "parameters": (WORKLOADS["a tenth of the parameters"], WORKLOADS["small batch"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed, after two to warm up")
    steps = parser.parse_args().steps
    ours = "shardwise, collective" if torch.cuda.is_available() else "shardwise, p2p"
    matmul = default_matmul()
    print(f"Best of {steps} steps, {matmul} kernels for bf16 products.")
    print(f"{'ten times the':15}{'':22}{'from ms':>9}{'to ms':>9}{'growth':>8}")
    for title, pair in PAIRS.items():
        for name in (ours, "floor"):
            small, large = (
                min(measure(name, each, Options(), steps, matmul)["seconds"]) * 1e3 for each in pair
            )
            print(f"{title:15}{name:22}{small:9.0f}{large:9.0f}{large / small:8.1f}", flush=True)


if __name__ == "__main__":
    main()
