"""Gradients that the user computes: in a custom autograd Function, a hook, or `backward(gradient)`.

Torch shows a Function's call to no tensor subclass, so its backward could hand a shard the gradient
of one rank's batch. Outside the model, the operations in such a Function therefore run on full
values, and a hook on its node averages what it returns.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._comm.mesh import is_partial, is_replicated
from shardwise._eager import lineage_checks, views
from shardwise._eager.meshes import use_of
from shardwise._eager.operators import Kind, Operator
from shardwise._engine.passes import Passes
from shardwise._weights import dtensors
from shardwise._weights.grads import accumulator_of
from shardwise._weights.shard_tensor import ShardTensor, describe, marked

_INPUT, _OUTSIDE, _AVERAGED = "shardwise_input", "shardwise_outside", "shardwise_averaged"
INNER_LEAF = "shardwise_inner_leaf"
"""The attribute of a tensor that was made a leaf inside a Function."""
_BACKWARD = Operator("a backward with a gradient", Kind.OTHER, 4)


class _Input(NamedTuple):
    """What the gradient of a `ShardTensor` has to look like. It does not keep the tensor alive."""

    passes: Passes
    mesh: Any
    placements: tuple[Any, ...]
    is_own: bool
    """Whether the tensor is this rank's own value, whose gradient is averaged further on."""
    mark: int
    name: str


def _input_of(tensor: Any) -> _Input | None:
    use = use_of(tensor)
    if use is None or is_partial(tensor):
        return None
    return _Input(
        use.runtime.passes,
        tensor.device_mesh,
        tensor.placements,
        is_replicated(tensor) and _private.node_of(tensor) is not None,
        describe(tensor),
        lineage_checks.name_of([tensor]),
    )


def note_results(results: Iterable[Tensor]) -> None:
    """A graph does not tell which of its values were sharded, so their nodes are told."""
    for each in results:
        if (node := _private.node_of(each)) is not None and (found := _input_of(each)):
            node.metadata[_INPUT, each.output_nr] = found


def _input_at(node: Any, number: int) -> _Input | None:
    if node is None:
        return None
    return node.metadata.get((_INPUT, number)) or _input_of(getattr(node, "variable", None))


def is_running(tensors: Iterable[Tensor]) -> bool:
    """Whether an operation on these is a part of a Function that was called outside the model."""
    if (node := _private.current_node()) is not None and _AVERAGED in node.metadata:
        return True
    uses = filter(None, map(use_of, tensors))
    return (
        _private.in_custom_function()
        and _is_outside()
        and any(not use.runtime.calls for use in uses)
    )


def _is_outside() -> bool:
    """Not in the model's own backward. A reentrant checkpoint may recompute on either side."""
    if _private.current_task() == _private.NO_TASK:
        return True
    return (node := _private.current_node()) is not None and _OUTSIDE in node.metadata


def _averaged(given: _Input | None, grad: Any) -> Any:
    """A gradient that may be this rank's own, as the mean in the layout of `given`."""
    if given is None or grad is None:
        return grad
    with _private.no_torch_function():
        if isinstance(grad, DTensor) and not is_replicated(grad):
            # Its parts fit together only if all ranks have computed it from the same values.
            given.passes.meet_in_backward(hash((given.mark, describe(grad))), given.name)
            return grad
        own = DTensor.to_local(grad) if isinstance(grad, DTensor) else grad
        if given.is_own:
            return marked(DTensor.from_local(own, given.mesh, run_check=False))
        given.passes.meet_in_backward(given.mark, given.name)
        return dtensors.mean(own, given.mesh, given.placements)


def average_gradients(nodes: Iterable[Node], stack: contextlib.ExitStack) -> None:
    """Of these Functions' nodes, during one backward. Torch's and our own need no help."""
    for node in nodes if _is_outside() else ():
        node.metadata[_OUTSIDE] = True  # type: ignore[index]
        if _private.function_of(node).__module__.startswith(("torch.", "shardwise.")):
            continue
        inputs = [_input_at(*edge) for edge in node.next_functions]
        if (first := next(filter(None, inputs), None)) is not None:
            node.metadata[_AVERAGED] = True  # type: ignore[index]
            stack.enter_context(node.register_prehook(functools.partial(_meet, first)))
            stack.enter_context(node.register_hook(functools.partial(_average_all, inputs)))


def _meet(given: _Input, _: Any) -> None:
    """The Function's backward may all-gather."""
    given.passes.meet_in_backward(given.mark, given.name)


def _average_all(inputs: list[_Input | None], grads: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
    return tuple(map(_averaged, inputs, grads))


def averaging_for(tensor: Tensor) -> Callable[[Any], Any]:
    """What turns this rank's own gradient of the tensor into the one that autograd needs."""
    return functools.partial(_averaged, _input_of(tensor))


def adapted_hook(tensor: Tensor, hook: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """For a sharded tensor that was computed from a weight."""
    average = averaging_for(tensor)
    return lambda grad: average(hook(grad))


def refuse_own_gradients(leaves: Iterable[Tensor], stack: contextlib.ExitStack) -> None:
    """During one backward: for those that reach a shard in a way that nothing above has seen."""
    for leaf in (each for each in leaves if isinstance(each, ShardTensor) and each.requires_grad):
        if INNER_LEAF in vars(leaf):
            continue
        node, name = accumulator_of(leaf), lineage_checks.name_of([leaf])
        stack.enter_context(node.register_prehook(functools.partial(_refuse_plain, name)))


def _refuse_plain(name: str, grads: tuple[Tensor | None]) -> None:
    if grads[0] is not None and not isinstance(grads[0], DTensor):
        raise RuntimeError(
            f"A custom autograd Function or a hook gives {name} a plain gradient, which would not "
            "be averaged over the ranks. Pass it the weight's .full_tensor(), or call it in the "
            "model's forward."
        )


def agree_on_given(grads: Iterable[Any]) -> None:
    """A sharded gradient for a backward's root must come from the same numbers on all ranks."""
    sharded = [each for each in grads if isinstance(each, ShardTensor) and views.is_sharded(each)]
    if sharded and _private.current_task() == _private.NO_TASK:
        lineage_checks.agree(_BACKWARD, sharded)


def full_beside(value: Any, other: Any) -> Any:
    """For the root of a backward and its gradient: if one is plain, both have to be."""
    is_plain = isinstance(other, Tensor) and not isinstance(other, DTensor)
    if not is_plain or not isinstance(value, ShardTensor):
        return value
    with torch.enable_grad(), _private.with_torch_function():
        return value.full_tensor()
