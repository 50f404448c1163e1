"""`memory`."""

from typing import Any

import torch.distributed as dist
from torch import nn

from shardwise._engine.runtime import runtime_of
from shardwise._modules import module_state
from shardwise._text import size, table
from shardwise._weights import memory_usage
from shardwise._weights.memory_usage import Parts


class Memory:
    """What `memory` returns. Print it for a table."""

    def __init__(self, model: nn.Module) -> None:
        units = module_state.units_under(model) if isinstance(model, nn.Module) else []
        if not units:
            raise ValueError(
                f"memory() needs a sharded model, and this {type(model).__name__} is not one. "
                "Call shardwise.shard(model) first, or shardwise.plan to look ahead."
            )
        self._runtime = runtime_of(units[0])
        self._device = self._runtime.comm.device
        self._parts = memory_usage.with_rest(self._counted(), memory_usage.in_use(self._device))
        self._title, self._others = "In use now", 0

    @property
    def peak_bytes(self) -> int:
        return sum(self._parts)

    @property
    def parts(self) -> dict[str, int]:
        """Bytes, which add up to `peak_bytes`."""
        return self._parts._asdict()

    def _counted(self) -> Parts:
        return memory_usage.counted(self._runtime.comm, self._runtime.registry.alive().values())

    def __enter__(self) -> "Memory":
        observers = (
            getattr(each, "__self__", None) for each in self._runtime.passes.collectives.observers
        )
        if any(isinstance(each, Memory) for each in observers):
            raise RuntimeError(
                "`with shardwise.memory(...)` cannot be nested, since each resets the record of "
                "the peak. The outer one covers all models on these ranks."
            )
        counted = self._counted()
        if self._device.type == "cpu":  # Python and its libraries.
            self._others = max(memory_usage.in_use(self._device) - sum(counted), 0)
        self._parts, self._title = counted, "Peak, at the start"
        memory_usage.take_peak(self._device)
        self._runtime.passes.collectives.observers.append(self._look)
        return self

    def _look(self, when: str) -> None:
        """The peak since the last look is put down to what is held now."""
        peak = memory_usage.take_peak(self._device) - self._others
        if peak > self.peak_bytes:
            self._parts, self._title = (
                memory_usage.with_rest(self._counted(), peak),
                f"Peak, in {when}",
            )

    def __exit__(self, *error: Any) -> None:
        self._runtime.passes.collectives.observers.remove(self._look)
        self._look("what followed the last pass")

    def __repr__(self) -> str:
        rank = f" on rank {dist.get_rank()}" if dist.is_initialized() else ""
        rows = table(memory_usage.rows_of(self._parts), right=(1, 2))
        return f"{self._title}: {size(self.peak_bytes)}{rank}, as measured.\n{rows}"


def memory(model: nn.Module) -> Memory:
    """Measure where this rank's memory is. It involves no other rank.

        print(shardwise.memory(model))              # now
        with shardwise.memory(model) as measured:   # at the peak of what runs inside
            train_step()
        print(measured)

    It covers all models on the same ranks. Whatever the engine and the optimizers do not hold
    counts as activations. As a context, it resets the allocator's record of its peak.
    """
    return Memory(model)
