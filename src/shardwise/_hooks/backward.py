"""Running backward on the thread that calls it.

Autograd would give each device a thread with a queue of its own. With a CPU node in the graph,
timing would then decide the order of the gathers and reduces, and when the pass closes, and ranks
would differ. A failed backward would be closed on that thread while the caller is already in its
`except`. And nodes are numbered for each thread apart, so `saved.Walk` could not tell those of a
recomputation from all older ones.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from shardwise import _private


def _on_this_thread(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **kwargs)

    return run


@functools.cache
def watch() -> None:
    _private.wrap_backward(_on_this_thread)
