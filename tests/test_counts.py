"""What a step sends, copies, allocates and calls, against FSDP2. Nothing here is timed."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_count_is_above_fsdp2s():
    command = [sys.executable, ROOT / "benchmarks" / "counts.py", "--json", "--ranks", "2", "512"]
    variables = {**os.environ, "PYTHONPATH": str(ROOT / "src"), "CUDA_VISIBLE_DEVICES": ""}
    sizes = ["--hidden", "192", "--layers", "4", "--tokens", "2"]
    run = subprocess.run([*command, *sizes], env=variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    two, many = map(json.loads, run.stdout.splitlines())
    for counts in (two, many):
        assert len(counts["shardwise"]) == 5
        for name, ours in counts["shardwise"].items():
            assert 0 < ours <= counts["FSDP2"][name], (name, counts)
    # Small units share messages among many ranks.
    assert many["shardwise"]["collectives"] <= 3
