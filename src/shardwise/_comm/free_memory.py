"""How much more memory this rank could take."""

import contextlib
import os
from pathlib import Path

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")


def free_and_total(device: torch.device) -> tuple[int, int]:
    """In bytes. What other processes use is not free. Both are 0 if the device cannot tell."""
    if device.type == "cpu":
        return _of_host()
    report = getattr(torch.get_device_module(device), "mem_get_info", None)
    if report is None:
        return 0, 0
    free, total = report(device)
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return free + cached, total


def _of_host() -> tuple[int, int]:
    """This rank's share, within the container's limit."""
    host = psutil.virtual_memory()
    free, total = host.available, host.total
    with contextlib.suppress(OSError, ValueError):  # Without a limit, the file says "max".
        limit = int((_CGROUP / "memory.max").read_text())
        stat = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        used = int((_CGROUP / "memory.current").read_text()) - int(stat.get("inactive_file", 0))
        free, total = min(free, limit - used), min(total, limit)
    text = os.environ.get("LOCAL_WORLD_SIZE", "")
    ranks = max(int(text), 1) if text.isdecimal() else 1
    return free // ranks, total // ranks
