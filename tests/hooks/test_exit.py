"""Models that are still alive when the interpreter exits."""

import sys

from tests.harness.commands import ROOT, run

SCRIPT = """
import os, torch, shardwise as sw
from shardwise._modules import weak_methods
os.dup2(1, 2)
model = sw.shard(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)))
model(torch.ones(2)).sum().backward()
forward = sw.shard(torch.nn.Linear(2, 2)).forward
torch.kept = model, weak_methods  # So that the model outlasts our modules' globals.
print("done")
"""


def test_finalizers_are_silent_at_exit():
    output = run([sys.executable, "-c", SCRIPT], ROOT)
    assert "done" in output and "Exception ignored" not in output
