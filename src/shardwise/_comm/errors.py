"""Raising one rank's error on all ranks, so that an `except` takes them all the same way."""

import functools
import sys
from typing import Any

import torch
import torch.distributed as dist

from shardwise._comm.votes import Vote

_NOT_ECHOED = (Exception, StopIteration)


class BackwardError(torch.OutOfMemoryError):
    """Stands for an error in backward, which autograd shows only to its own caller.

    The one such error that training loops catch and survive is running out of memory. They know
    it by its class or, as Accelerate's `find_executable_batch_size` does, by " out of memory.".
    """

    def __init__(self, *args: Any) -> None:
        default = "Its backward raised, perhaps because it ran out of memory. See its log."
        super().__init__(*args or [default])


def failure(error: BaseException | None, rank: int | None = None) -> dict[Any, Any]:
    """The part of a vote that tells the other ranks of this rank's error."""
    if error is None:
        return {}
    kind = type(error)
    text = f"{kind.__name__}: {error}"[:2000]
    rank = dist.get_rank() if rank is None else rank
    return {"failure": (rank, kind.__module__, kind.__qualname__, text)}


def raise_failure(verdict: Vote, during: str) -> None:
    """If a rank has failed, raise a `RuntimeError` that also has the class of that rank's error."""
    if "failure" not in verdict.lowest:
        return
    rank, module, name, text = verdict.lowest["failure"]
    kind = functools.reduce(
        lambda at, part: getattr(at, part, None), name.split("."), sys.modules.get(module)
    )
    bases: tuple[type, ...] = (RuntimeError,)
    if isinstance(kind, type) and issubclass(kind, Exception) and kind not in _NOT_ECHOED:
        bases = (kind,) if issubclass(kind, RuntimeError) else (kind, RuntimeError)
    plain = {"__init__": BaseException.__init__, "__str__": BaseException.__str__}
    message = f"Rank {rank} failed during {during}, so all ranks give it up. {text}"
    try:
        error = type("RankError", bases, {"__module__": "shardwise", **plain})(message)
    except TypeError:
        error = RuntimeError(message)
    raise error


def capture_error(device: torch.device, phase: str) -> RuntimeError | None:
    """Replaying a CUDA graph would repeat the kernels without the host's work."""
    module = torch.get_device_module(device)
    if not getattr(module, "is_current_stream_capturing", bool)():
        return None
    return RuntimeError(
        f"A CUDA graph is being captured around {phase} of a sharded model, whose unsharded "
        "weights and gradients lie at other addresses in each step. Run it outside the capture."
    )
