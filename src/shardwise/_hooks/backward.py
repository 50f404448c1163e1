"""Around each backward: checking its graph for strays, and running it on the calling thread.

Autograd would give each device a thread with a queue of its own. With a CPU node in the graph,
timing would then decide the order of the gathers and reduces, and when the pass closes, and ranks
would differ. A failed backward would be closed on that thread while the caller is already in its
`except`. And nodes are numbered for each thread apart, so `saved.Walk` could not tell those of a
recomputation from all older ones.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from shardwise import _private
from shardwise._eager import meshes
from shardwise._hooks import unaveraged


class _Running(threading.local):
    graph: unaveraged.Graph | None = None


_running = _Running()


@_private.opaque
def _check(graph: unaveraged.Graph, args: Any, kwargs: Any) -> None:
    roots, inputs, accumulates = _private.backward_arguments(args, kwargs)
    if accumulates and any(runtime.comm.ranks > 1 for runtime in meshes.runtimes()):
        with _private.no_torch_function():
            graph.check(roots, inputs)


def _on_this_thread(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        outer = _running.graph
        _running.graph = graph = outer or unaveraged.Graph()
        try:
            _check(graph, args, kwargs)
            with torch.autograd.set_multithreading_enabled(False):
                return run_backward(*args, **kwargs)
        finally:
            _running.graph = outer

    return run


@functools.cache
def watch() -> None:
    _private.wrap_backward(_on_this_thread)
