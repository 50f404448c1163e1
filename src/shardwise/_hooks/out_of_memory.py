"""Out-of-memory errors in a step: a note on where the memory is, and telling the other ranks."""

import contextlib

import torch

from shardwise._comm.errors import BackwardError
from shardwise._eager import meshes
from shardwise._engine.runtime import Runtime
from shardwise._text import size, table
from shardwise._weights import memory_usage


def is_own(error: BaseException) -> bool:
    """Whether this rank ran out of memory, and has not just heard that another did."""
    is_echo = isinstance(error, BackwardError) or type(error).__module__ == "shardwise"
    is_memory = isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
    return is_memory and not is_echo


def is_unseen(error: BaseException) -> bool:
    """Whether this rank ran out of memory outside the model, its backward and the optimizer."""
    return is_own(error) and not vars(error).get("shardwise_explained")


def tell_others(error: BaseException, during: str, runtime: Runtime) -> None:
    """Fail the other ranks' next agreement, if this rank ran out of memory between two passes."""
    if is_own(error) and not runtime.comm.watchdog.broken:
        with contextlib.suppress(Exception):  # Nothing may hide the error itself.
            runtime.passes.agree_on(during, error=error)


def explain(error: BaseException, during: str, runtime: Runtime | None = None) -> None:
    """Without a `runtime`, it reports on the models that have the most ranks."""
    if not is_unseen(error):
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
