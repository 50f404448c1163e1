"""Where a running job's memory is."""

import contextlib
import re
import sys
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise import _private
from shardwise._comm.communicator import Communicator
from shardwise._text import size
from shardwise._weights.origins import leaves
from shardwise._weights.unit import Unit

optimizers: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()
"""Those that have begun a step on shards."""


class Parts(NamedTuple):
    """Bytes."""

    shards: int
    gradients: int
    optimizer_state: int
    gathered_weights: int
    communication_buffers: int
    activations: int
    padding: int


def rows_of(parts: Parts) -> list[list[str]]:
    total = max(sum(parts), 1)
    return [
        [f"  {name.replace('_', ' ')}", size(nbytes), f"{nbytes / total:.0%}"]
        for name, nbytes in parts._asdict().items()
    ]


def _on(device: torch.device, tensors: Iterable[Any]) -> int:
    inner = (_private.local_or_self(each) for each in tensors)
    plain = (leaf for each in inner for leaf in leaves(each))
    return sum(each.numel() * each.itemsize for each in plain if each.device == device)


def counted(comm: Communicator, units: Iterable[Unit]) -> Parts:
    """All that the engine and the optimizers hold on the device. Activations are not theirs."""
    device, weights = comm.device, [weight for unit in units for weight in unit.weights]
    states = [(key, state) for optimizer in optimizers for key, state in optimizer.state.items()]
    state_of = {id(key): _private.leaves_of(state) for key, state in states}
    sums, padding = [0, 0, 0], 0
    with _private.hidden():
        for weight in weights:
            own: Any = ([weight.shard], [weight.shard.grad], state_of.get(id(weight.shard), []))
            even, held = -(-weight.split.numel // weight.split.ranks), weight.local.numel()
            for index, tensors in enumerate(own):
                nbytes = _on(device, (each for each in tensors if isinstance(each, Tensor)))
                excess = nbytes * max(held - even, 0) // max(held, 1)
                sums[index] += nbytes - excess
                padding += excess
    pools = comm.pools()
    unsharded, around = map(sum, zip(*(pool.weights() for pool in pools), strict=True))
    idle = sum(pool.nbytes for pool in pools) - unsharded - around
    return Parts(sums[0], sums[1], sums[2], unsharded, idle, 0, padding + around)


def _status(key: str) -> int:
    if sys.platform != "linux":
        return 0
    found = re.search(rf"{key}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def in_use(device: torch.device) -> int:
    """What the allocator has handed out. On a CPU, the resident memory of the whole process."""
    return _status("VmRSS") if device.type == "cpu" else torch.accelerator.memory_allocated(device)


def peak(device: torch.device) -> int:
    return (
        _status("VmHWM") if device.type == "cpu" else torch.accelerator.max_memory_allocated(device)
    )


def take_peak(device: torch.device) -> int:
    """The highest `in_use` since the last call."""
    highest = peak(device)
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
    else:
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
    return highest


def with_rest(parts: Parts, total: int) -> Parts:
    return parts._replace(activations=max(total - sum(parts), 0))
