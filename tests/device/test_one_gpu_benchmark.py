"""`benchmarks/one_gpu.py`, at its smallest size."""

import sys

from tests.harness.commands import ROOT, run
from tests.harness.devices import IS_SIMULATED


def test_the_table_compares_both_contenders():
    command = [sys.executable, ROOT / "benchmarks" / "one_gpu.py", "tiny", "--steps=2"]
    output = run(command, ROOT)
    lines = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("|")]
    rows = {title: cells[:2] for title, *cells in lines}
    assert rows["tiny"] == ["FSDP2", "shardwise"]
    measured = ["Collectives", "Peak allocated, MiB", "Step, ms"]
    if IS_SIMULATED:
        assert rows["Kernel launches"] == ["not measured"] * 2
        assert "The profiler shows no events on this device" in output
    else:
        measured.append("Kernel launches")
    for title in measured:
        assert all(float(cell.replace(",", "")) > 0 for cell in rows[title]), output
    # The fake group's garbage has reached no weight and no gradient.
    assert "The losses are finite, and agree" in output
