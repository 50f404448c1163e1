"""Clocks, peaks and kernels, for all benchmarks."""

import re
import resource
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist


def has_bf16_products():
    """Without instructions for them, torch's bf16 products are 3 to 100 times slower than fp32."""
    if torch.cuda.is_available():
        return True
    info = Path("/proc/cpuinfo")
    return info.exists() and "bf16" in info.read_text()


def default_matmul():
    return "native" if has_bf16_products() else "fp32"


def multiply_bf16_in_fp32():
    """For CPUs without bf16 instructions, on which torch's bf16 product is up to 100x slower.

    Operands and results stay bf16, and sums are fp32, as with the instructions.
    """
    scratch = [torch.empty(0) for _ in range(3)]

    def wide(index, shape):
        return scratch[index].resize_(shape)

    def widened(index, tensor):
        if tensor.t().is_contiguous():
            return wide(index, tensor.t().shape).copy_(tensor.t()).t()
        return wide(index, tensor.shape).copy_(tensor)

    def mm(left, right):
        shape = (left.shape[0], right.shape[1])
        if left.dtype != torch.bfloat16:
            return torch.mm(left, right, out=left.new_empty(shape))
        return torch.mm(widened(0, left), widened(1, right), out=wide(2, shape)).bfloat16()

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is overridden.
        library.impl("mm", mm, "CPU")
    return library


def reset_peak(device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    elif sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    if sys.platform == "linux":
        return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def clock(device):
    """The time, once all ranks and their devices are idle."""
    dist.all_reduce(torch.zeros(1, device=device))
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def timed_step(model, optimizer, tokens):
    """One step of a language model: its seconds, this process's CPU seconds, and the loss."""
    start, cpu = clock(tokens.device), time.process_time()
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return clock(tokens.device) - start, time.process_time() - cpu, loss.item()
