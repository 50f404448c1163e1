"""Running a program as a user would."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from tests.harness import devices

ROOT = Path(__file__).parents[2]
LAUNCHED_RANKS = 2 if devices.DEVICE == "cpu" else min(devices.cards(), 2)
"""A job that sets itself up gives each rank a card of its own."""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
TORCHRUN += ["--local-addr=127.0.0.1", f"--nproc-per-node={LAUNCHED_RANKS}"]


def run(command, cwd, meanwhile=lambda process: None, with_errors=False, **variables):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if devices.DEVICE == "cpu" else {}
    variables = {**os.environ, "OMP_NUM_THREADS": "1", **hidden, **variables}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=cwd, env=variables, **pipes) as process:
        try:
            meanwhile(process)
            output, errors = process.communicate(timeout=240)
        finally:
            process.terminate()
    assert process.returncode == 0, output + errors
    return output + errors if with_errors else output


@contextlib.contextmanager
def inside(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)
