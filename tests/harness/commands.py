"""Running a program as a user would."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(command, cwd, meanwhile=lambda process: None, gpus=False, with_errors=False, **variables):
    hidden = {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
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
