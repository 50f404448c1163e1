"""A note on an out-of-memory error in a step, which says where the memory is."""

import contextlib

import torch

from shardwise._comm.errors import BackwardError
from shardwise._eager import meshes
from shardwise._engine.runtime import Runtime
from shardwise._text import size, table
from shardwise._weights import memory_usage


def explain(error: BaseException, during: str, runtime: Runtime | None = None) -> None:
    """Without a `runtime`, it reports on the models that have the most ranks."""
    is_own = isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
    is_echo = isinstance(error, BackwardError) or type(error).__module__ == "shardwise"
    if not is_own or is_echo or vars(error).get("shardwise_explained"):
        return
    in_use = (each for each in meshes.runtimes() if each.registry.alive())
    if (runtime := runtime or max(in_use, key=lambda each: each.comm.ranks, default=None)) is None:
        return
    vars(error)["shardwise_explained"] = True
    with contextlib.suppress(Exception):  # Nothing may hide the error itself.
        comm = runtime.comm
        parts = memory_usage.counted(comm, runtime.registry.alive().values())
        parts = memory_usage.with_rest(parts, memory_usage.in_use(comm.device))
        place = "" if "step" in during else f", at {runtime.passes.collectives.place}"
        note = (
            f"shardwise: rank {comm.members[comm.rank]} ran out in {during}{place}, with "
            f"{size(sum(parts))} in use:\n{table(memory_usage.rows_of(parts), right=(1, 2))}\n"
            "Activations include all else that it holds. shardwise.plan(..., fit=...) finds "
            "settings that fit."
        )
        if hasattr(error, "add_note"):
            error.add_note(note)
        else:
            error.args = (f"{error}\n{note}",)
