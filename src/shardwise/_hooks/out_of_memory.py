"""A note on an out-of-memory error in a step, which says where the memory is."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from shardwise import _private
from shardwise._eager import meshes
from shardwise._engine.agreement import BackwardError
from shardwise._engine.runtime import Runtime
from shardwise._text import size, table
from shardwise._weights import memory_usage


def explain(error: BaseException, runtime: Runtime, during: str) -> None:
    is_own = isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
    is_echo = isinstance(error, BackwardError) or type(error).__module__ == "shardwise"
    if not is_own or is_echo or vars(error).get("shardwise_explained"):
        return
    vars(error)["shardwise_explained"] = True
    with contextlib.suppress(Exception):  # Nothing may hide the error itself.
        comm = runtime.comm
        parts = memory_usage.counted(comm, runtime.registry.alive().values())
        parts = memory_usage.with_rest(parts, memory_usage.in_use(comm.device))
        place = "" if "step" in during else f", at {runtime.passes.cache.place}"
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


def _explaining(function: Callable[..., Any], during: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def explained(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            runtimes = (each for each in meshes.runtimes() if each.registry.alive())
            if (runtime := max(runtimes, key=lambda e: e.comm.ranks, default=None)) is not None:
                explain(error, runtime, during)
            raise

    return explained


@functools.cache
def watch() -> None:
    """Neither autograd nor an optimizer has a hook for errors."""
    _private.wrap_backward(lambda function: _explaining(function, "backward"))
    _private.wrap_steps(lambda step: _explaining(step, "the optimizer's step"))
