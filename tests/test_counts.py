"""What a step launches, sends, copies and allocates, against FSDP2. Nothing here is timed."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.launches import counting

ROOT = Path(__file__).parents[1]


def counts_of(*arguments):
    command = [sys.executable, ROOT / "benchmarks" / "counts.py", "--json", *arguments]
    variables = {**os.environ, "PYTHONPATH": str(ROOT / "src"), "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    return list(map(json.loads, run.stdout.splitlines()))


@pytest.mark.slow
@pytest.mark.parametrize(
    "workload", ["small batch", pytest.param("LoRA", marks=pytest.mark.needs("peft"))]
)
def test_launches_and_copies_are_below_fsdp2s(workload):
    eight, many = counts_of(workload, "--ranks", "8", "512", "--tokens", "2")
    for counts in (eight, many):
        for name in ("kernel launches", "bytes copied"):
            assert counts["shardwise"][name] < counts["FSDP2"][name], (name, counts)


def test_no_count_is_above_fsdp2s():
    sizes = ["--hidden", "192", "--layers", "4", "--tokens", "2"]
    two, many = counts_of("--ranks", "2", "512", *sizes)
    for counts in (two, many):
        assert len(counts["shardwise"]) == 7
        for name, ours in counts["shardwise"].items():
            assert 0 < ours <= counts["FSDP2"][name], (name, counts)
    # Small units share messages among many ranks.
    assert many["shardwise"]["collectives"] <= 3


def ones(count, *shape, dtype=torch.float32):
    return [torch.ones(shape, dtype=dtype) for _ in range(count)]


def copies(targets, sources):
    return functools.partial(torch._foreach_copy_, targets, sources)


def chunk_cat(tensors):
    return functools.partial(torch._chunk_cat, tensors, 0, 2, out=torch.empty(2, 30))


def split_copy(outs):
    return functools.partial(torch.split_with_sizes_copy, torch.ones(2, 15), [3] * 5, 1, out=outs)


CALLS = {  # What makes the call, its launches, and the bytes that it copies.
    "a view": (lambda: ones(1, 2, 3)[0].t, 0, 0),
    "foreach with a cast": (lambda: copies(ones(5, 6, dtype=torch.bfloat16), ones(5, 6)), 1, 60),
    "foreach of many": (lambda: copies(ones(65, 1), ones(65, 1)), 2, 260),
    "foreach, strided": (lambda: copies(ones(5, 3, 2), [e.t() for e in ones(5, 2, 3)]), 5, 120),
    "chunk_cat, uneven": (lambda: chunk_cat(ones(5, 3, 3, dtype=torch.bfloat16)), 2, 240),
    "chunk_cat from fp16": (lambda: chunk_cat(ones(5, 4, 3, dtype=torch.float16)), 5, 240),
    "split copy": (lambda: split_copy(ones(5, 2, 3)), 2, 120),
    "split copy, strided": (lambda: split_copy([e[:, :3] for e in ones(5, 2, 4)]), 5, 120),
}


@pytest.mark.parametrize("name", CALLS)
def test_launches_are_counted_as_on_cuda(name):
    make, launches, nbytes = CALLS[name]
    call = make()
    with counting() as mode:
        call()
    assert (mode.counts["kernel launches"], mode.counts["bytes copied"]) == (launches, nbytes)
