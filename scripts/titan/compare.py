"""Trains torchtitan on FSDP2 and on shardwise, and fails where the two differ.

Each engine trains from the same weights, and then resumes from the other's checkpoint.
`make test-torchtitan` installs torchtitan and runs this.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from cases import CASES, RANKS, SAVED_AT, STEPS

# Relative. bf16, in which torchtitan's experts always compute, magnifies a last bit of fp32.
TOLERANCE = {"llama": 1e-5, "llama-bf16": 1e-4, "moe": 1e-4}

# Each is compared with FSDP2's uninterrupted run: a title, an engine, an action and a first step.
COLUMNS = [
    ("shardwise trains", "shardwise", "train", 1),
    ("shardwise resumes", "shardwise", "resume", SAVED_AT + 1),
    ("FSDP2 resumes", "torch", "resume", SAVED_AT + 1),
]


def launch(folder, engine, actions, cases):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(RANKS)]
    if engine == "shardwise":
        command += ["-m", "shardwise.fsdp"]
    command += [str(Path(__file__).with_name("train.py")), str(folder), engine]
    command += [f"{action}:{case}" for action in actions for case in cases]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    job = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, check=False)
    if job.returncode:
        sys.exit(f"{job.stderr}\ntorchtitan failed on {engine}'s fully_shard.")


def read(folder, engine, action, case, first):
    """The losses and the gradient norms of a run, which must have taken exactly these steps."""
    logged = json.loads((folder / engine / f"{action}-{case}" / "steps.json").read_text())
    if list(map(int, logged)) != list(range(first, STEPS + 1)):
        sys.exit(f"{engine}: {action} {case} took steps {list(logged)}, not {first} to {STEPS}.")
    return list(zip(*logged.values(), strict=True))


def report(folder, cases):
    """Prints the table, and returns the cases that differ."""
    print("\nLargest relative difference from FSDP2's uninterrupted run (loss / gradient norm)")
    print(f"{'':20}" + "".join(f"{title:22}" for title, *_ in COLUMNS))
    failed = []
    for case in cases:
        expected = read(folder, "torch", "train", case, 1)
        row, matches = f"{case:20}", True
        for _, engine, action, first in COLUMNS:
            largest = []
            for got, want in zip(read(folder, engine, action, case, first), expected, strict=True):
                errors = [abs(a / b - 1) for a, b in zip(got, want[first - 1 :], strict=True)]
                matches &= all(error <= TOLERANCE[CASES[case][0]] for error in errors)
                largest.append(f"{max(errors):.1e}")
            row += f"{' / '.join(largest):22}"
        print(row + ("ok" if matches else "MISMATCH"))
        if not matches:
            failed.append(case)
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    cases = parser.parse_args().cases
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        launch(folder, "torch", ["train"], cases)
        launch(folder, "shardwise", ["train", "resume"], cases)
        launch(folder, "torch", ["resume"], cases)
        if failed := report(folder, cases):
            sys.exit(f"shardwise and FSDP2 differ in: {', '.join(failed)}")


if __name__ == "__main__":
    main()
