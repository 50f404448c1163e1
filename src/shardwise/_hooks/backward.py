"""Around each backward: checking its graph, and running it on the calling thread.

Autograd would give each device a thread with a queue of its own. With a CPU node in the graph,
timing would then decide the order of the collectives, and when the pass closes, and ranks
would differ. A failed backward would be closed on that thread while the caller is already in its
`except`. And nodes are numbered for each thread apart, so `GraphWalk` could not tell those of a
recomputation from all older ones.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from shardwise import _private
from shardwise._eager import dispatch, meshes
from shardwise._hooks import out_of_memory, unaveraged


class _Running(threading.local):
    graph: unaveraged.Graph | None = None


_running = _Running()


@_private.opaque
def _check(graph: unaveraged.Graph, args: Any, kwargs: Any) -> None:
    roots, inputs, accumulates = _private.backward_arguments(args, kwargs)
    if accumulates and any(runtime.comm.ranks > 1 for runtime in meshes.runtimes()):
        with _private.no_torch_function():
            graph.check(roots, inputs)


def around(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        outer = _running.graph
        _running.graph = graph = outer or unaveraged.Graph()
        try:
            _check(graph, args, kwargs)
            with (
                torch.autograd.set_multithreading_enabled(False),
                dispatch.torch_functions_for_backward(),
            ):
                return run_backward(*args, **kwargs)
        except RuntimeError as error:
            out_of_memory.explain(error, "backward")
            raise
        finally:
            _running.graph = outer

    return run
