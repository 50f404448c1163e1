"""Around each backward: checking its graph, and running it on the calling thread.

Autograd would give each device a thread with a queue of its own. With a CPU node in the graph,
timing would then decide the order of the collectives, and when the pass closes, and ranks
would differ. A failed backward would be closed on that thread while the caller is already in its
`except`. And nodes are numbered for each thread apart, so `GraphWalk` could not tell those of a
recomputation from all older ones.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from shardwise import _private
from shardwise._eager import custom_functions, dispatch, inner_gradients, meshes
from shardwise._engine.autograd import expect_outside_term
from shardwise._engine.runtime import runtime_of
from shardwise._hooks import backward_graph, earlier_uses, out_of_memory, unaveraged
from shardwise._modules import late_parameters
from shardwise._weights.unit import weight_of


class _Running(threading.local):
    graph: unaveraged.Graph | None = None


_running = _Running()


@_private.opaque
def _prepare(graph: unaveraged.Graph, args: Any, kwargs: Any, stack: contextlib.ExitStack) -> Any:
    """Returns the arguments to run the backward with."""
    pairs = (args[:2], args[1::-1])  # The roots and their gradients, each way round.
    args = (*(tuple(map(custom_functions.full_beside, *each)) for each in pairs), *args[2:])
    roots, inputs, accumulates = _private.backward_arguments(args, kwargs)
    stack.enter_context(inner_gradients.asking_for(() if accumulates else inputs))
    if accumulates and late_parameters.grown and _private.current_task() == _private.NO_TASK:
        # A new head, say, may have run on features from before it was added.
        with _private.no_torch_function():
            leaves = backward_graph.walk(roots).leaves
        late_parameters.adopt_for_backward(leaves)
    with _private.no_torch_function():
        if inputs and earlier_uses.parameters:
            leaves = backward_graph.walk(roots, is_exact=True).leaves
            earlier_uses.refuse_as_inputs(leaves, backward_graph.leaf_ids(inputs))
        if not any(runtime.comm.ranks > 1 for runtime in meshes.runtimes()):
            return args
        custom_functions.agree_on_given(args[1])
        is_split = _private.pipelines_backward()
        if is_split and not accumulates:
            return args
        reached = backward_graph.walk(roots)
        if accumulates:
            for weight in filter(None, map(weight_of, reached.leaves)):
                expect_outside_term(runtime_of(weight).passes, weight)
            graph.check(roots, inputs, reached)
        if not is_split:
            custom_functions.average_gradients(reached.functions, stack)
            custom_functions.refuse_own_gradients(reached.leaves, stack)
    return args


def around(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        outer = _running.graph
        _running.graph = graph = outer or unaveraged.Graph()
        try:
            with contextlib.ExitStack() as stack:
                args = _prepare(graph, args, kwargs, stack)
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                stack.enter_context(dispatch.torch_functions_for_backward())
                return run_backward(*args, **kwargs)
        except RuntimeError as error:
            out_of_memory.explain(error, "backward")
            raise
        finally:
            _running.graph = outer

    return run
