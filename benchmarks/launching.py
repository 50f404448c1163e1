"""Running one measurement in fresh processes, one for each rank."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FREES_AT_ONCE = {"MALLOC_MMAP_THRESHOLD_": "65536"}
"""With this variable, a freed tensor leaves resident memory."""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run_ranks(command, job, ranks, variables=None, prefixes=None):
    """Run a Python command with the job as its last argument, and return the result.

    The job is JSON, and gains the path of the `result` that one rank must write, also as JSON.
    `prefixes` has, for each rank, the command to run it under.
    """
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "OMP_NUM_THREADS": 1}
    shared |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, **(variables or {})}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        result = Path(folder, "result.json")
        command = [sys.executable, *command, json.dumps({**job, "result": str(result)})]
        processes = []
        try:
            for rank, prefix in enumerate(prefixes or [[]] * ranks):
                own = {**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank}
                own = {name: str(value) for name, value in own.items()}
                processes.append(
                    subprocess.Popen(prefix + command, env=own, stdout=log, stderr=log)
                )
            while None in (codes := [each.poll() for each in processes]) and not any(codes):
                time.sleep(0.5)
        finally:
            for each in processes:
                each.kill()
        if not result.exists():
            log.seek(0)
            sys.exit(f"{job['contender']} failed:\n{log.read()}")
        return json.loads(result.read_text())
