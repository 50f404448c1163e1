"""Operations on shards, their gradients and what is made from them, in code outside the model.

Torch refuses many operations on DTensors, and gets others wrong in silence: an edit through a view
is lost, `.item()` reads one rank's part of a sum, and all shards draw the same random numbers. So
each operation on a `ShardTensor` takes one of four ways:

1. Local (`local.py`): torch's tags prove that it is right on each rank's part alone.
2. Together (`gathered_fallback.py`): the ranks check that they all run it on the same tensors, and
   then run it on the full values. What it writes is written back.
3. Alone (`alone.py`): it only reads, and the other ranks turn out to be somewhere else. They send
   this rank their parts.
4. Refused, with an error that names the operation, the weight and the cure.

While a model runs, `in_model.py` gets the operations on its shards first.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._comm import threads
from shardwise._comm.mesh import is_partial, is_replicated
from shardwise._eager import (
    alone,
    assignment,
    custom_functions,
    gathered_fallback,
    in_model,
    inner_gradients,
    lineage_checks,
    local,
    overflow,
    saving,
    sums,
    views,
)
from shardwise._eager.operators import LOCAL_KINDS, Kind, Operator, operands, operator_of
from shardwise._engine.lone_ranks import EDIT_GRADIENTS
from shardwise._engine.runtime import runtime_of
from shardwise._weights import unreduced
from shardwise._weights.grads import as_gradient_of
from shardwise._weights.shard_tensor import LINEAGE, Lineage, ShardTensor, lineage_of, marked
from shardwise._weights.unit import ShardedWeight, weight_of

_MOVES = ("to", "cpu", "cuda")
_plain: Any = Tensor
_GET_GRAD, _SET_GRAD = _plain.grad.__get__, _plain.grad.__set__
_MAKE_LEAF = (Tensor.requires_grad_, _plain.requires_grad.__set__)
_OFTEN_ASKED = {
    *(getattr(_plain, name).__get__ for name in ("dtype", "device", "requires_grad")),
    torch.is_complex,
}
"""By optimizers, of each parameter in each step."""


class _Backward(threading.local):
    is_ours = False
    """Whether a backward is starting from here, where torch functions are off."""


_backward = _Backward()


@_private.opaque
def _torch_function(
    cls: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    kwargs = kwargs or {}
    if (
        threads.in_use
        and (result := in_model.run(func, args, kwargs)) is not in_model.STAYS_SHARDED
    ):
        return result
    if types != (ShardTensor,) and not all(e is Tensor or issubclass(e, DTensor) for e in types):
        return NotImplemented
    with _private.no_subclass_torch_function():
        if func in _OFTEN_ASKED:
            return func(*args, **kwargs)
        if torch.compiler.is_compiling():
            return _trace(func, args, kwargs)
        if func == _GET_GRAD:
            grad = func(*args)
            return grad if grad is None or LINEAGE in vars(grad) else as_gradient_of(args[0], grad)
        if func == _SET_GRAD and (weight := weight_of(args[0])) is not None:
            _before_setting_grad(weight, args[1])
            return func(*args)
        if func in _MAKE_LEAF:
            inner_gradients.before_requires_grad(args[0])
        op = operator_of(func)
        if op.kind is not Kind.METADATA and unreduced.left_behind:
            views.refuse_left_behind(operands((*args, *kwargs.values())))
        if op.kind in (Kind.METADATA, Kind.ALIAS) or lineage_checks.step.is_running:
            return _dispatch(op, func, args, kwargs)
        if args and _copies(op, args, kwargs) and alone.is_copied_alone(op, args[0]):
            on_host = op.name != "clone"
            full = alone.read_to_host(args[0]) if on_host else alone.read(args[0])
            return func(full, *args[1:], **kwargs) if on_host else full
        targets = op.targets(args, kwargs) if op.kind is not Kind.UNSCALE else args[0]
        for each in operands((*args, *kwargs.values())) if targets else ():
            assignment.check_owner(each)  # Before this rank waits for the others.
        alone.before_writing([getattr(views.source_of(e), "tensor", e) for e in targets], op.name)
        result = alone.recorded(_dispatch, op, func, args, kwargs, targets)
        if torch.is_grad_enabled():
            custom_functions.note_results(operands([result, *targets]))
        return result


def _trace(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The compiler would follow DTensor's rules, which take all ranks to have the same values."""
    kind, tensors = operator_of(func).kind, operands((*args, *kwargs.values()))
    is_local = kind in LOCAL_KINDS and all(isinstance(e, DTensor) or not e.dim() for e in tensors)
    may_take_own = torch.is_grad_enabled() or _private.in_custom_function()
    if kind not in (Kind.METADATA, Kind.ALIAS) and (may_take_own or not is_local):
        _private.break_graph("An operation on a shard, outside its model")
    return func(*args, **kwargs)


def _copies(op: Operator, args: Any, kwargs: Any) -> bool:
    """As scripts keep their best weights: with `clone`, or by a move from a device to the host."""
    if op.name == "to":
        given = (
            each for each in (*args[1:], *kwargs.values()) if isinstance(each, (str, torch.device))
        )
        return any(str(each) == "cpu" for each in given) and not args[0].is_cpu
    return op.name == "clone" or (op.name == "cpu" and not args[0].is_cpu)


def _before_setting_grad(weight: ShardedWeight, grad: Tensor | None) -> None:
    runtime = runtime_of(weight)
    if _GET_GRAD(weight.shard) is not None and not lineage_checks.step.is_running:
        if (EDIT_GRADIENTS, "grad =") in runtime.lone.runs:  # As for all but one in `zero_grad`.
            runtime.lone.holdings.writes += 1
        else:
            alone.before_edit(runtime, EDIT_GRADIENTS, "zero_grad(), or a new gradient", "grad =")
    if grad is None:
        weight.cleared_at = runtime.passes.backward_count
    elif isinstance(grad, ShardTensor):
        runtime.lone.holdings.writes += 1
        lineage_of(grad).is_gradient = True
        if is_partial(grad):
            runtime.passes.gradients.note_put_off(weight)


def _dispatch(op: Operator, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    kind = op.kind
    if kind is Kind.METADATA:
        if op.name == "register_hook" and (weight := weight_of(args[0])) is not None:
            unreduced.refuse_hook(weight)
        elif op.name == "register_hook" and not args[0].is_leaf and views.is_sharded(args[0]):
            args = (args[0], custom_functions.adapted_hook(*args))
        return func(*args, **kwargs)
    if kind is Kind.ALIAS:
        source = operands((*args, *kwargs.values()))[0]
        return marked(func(*args, **kwargs), lineage_checks.shared_lineage(source))
    if kind is Kind.AUTOGRAD:
        return _run_autograd(func, args, kwargs)
    if kind is Kind.UNSCALE:
        return overflow.check_and_unscale(func, *args, **kwargs)
    if not lineage_checks.step.is_running and _needs_full(op, args, kwargs):
        op, kind = dataclasses.replace(op, kind=Kind.OTHER), Kind.OTHER
    if kind is Kind.POINTWISE and not torch.is_grad_enabled():  # As in an optimizer's step.
        result = local.on_equal_layouts(op, func, args, kwargs)
        if result is not NotImplemented:
            return result

    tensors = operands((*args, *kwargs.values()))
    if any(each.is_meta for each in tensors if isinstance(each, DTensor)):
        return func(*args, **kwargs)
    if op.name == "view_as" and args[0] is args[-1]:  # How torch finds a leaf's node.
        return func(*args, **kwargs)
    if kind is Kind.REFUSED:
        raise gathered_fallback.refusal(op, tensors)
    for each in tensors:
        assignment.check_owner(each)
    views.refresh(op, tensors)
    if kind is Kind.CONVERSION:
        return _convert(op, func, args, kwargs)
    with torch.no_grad() if op.is_init else contextlib.nullcontext():
        return _compute(op, func, args, kwargs, tensors)


def _needs_full(op: Operator, args: Any, kwargs: Any) -> bool:
    """In a custom Function, a result may go on to take this rank's own values."""
    if op.kind not in LOCAL_KINDS and not (op.kind is Kind.SUM and torch.is_grad_enabled()):
        return False
    tensors = operands((*args, *kwargs.values()))
    return custom_functions.is_running(tensors) and not op.targets(args, kwargs)


def _compute(op: Operator, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    with_grad = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    result = NotImplemented
    if op.kind is Kind.POINTWISE:
        run = local.with_autograd if with_grad else local.on_parts
        result = run(op, func, args, kwargs)
    if result is not NotImplemented:
        return result
    with lineage_checks.in_turn(
        [e for e in tensors if isinstance(e, DTensor) and not is_replicated(e)]
    ):
        if op.kind is Kind.SUM:
            result = sums.of_parts(op, func, args, kwargs, with_grad=with_grad)
        if result is NotImplemented:
            result = gathered_fallback.run(op, func, args, kwargs, with_grad=with_grad)
    return result


def _convert(op: Operator, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    source = operands((*args, *kwargs.values()))[0]
    if op.name.startswith("new") and operands((*args[1:], *kwargs.values())):
        return gathered_fallback.run(
            op, func, args, kwargs, with_grad=False
        )  # They have the values.
    if not isinstance(source, DTensor):  # As in `plain.to(shard)`.
        args = [_private.local_or_self(each) for each in args]
    result = func(*args, **kwargs)
    if result is not source and isinstance(result, DTensor):
        if _private.local(result) is _private.local(source):
            marked(result, lineage_checks.shared_lineage(source))
        elif op.name in _MOVES and result.dtype == source.dtype:  # The same values, elsewhere.
            marked(result, Lineage(lineage_of(source).value))
        else:
            fill = (*args[1:], kwargs.get("fill_value")) if "full" in op.name else ()
            marked(result, lineage_checks.derived(op, [source, *fill], by_values=True))
    return result


def _run_autograd(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    _backward.is_ours = True
    try:
        result = func(*args, **kwargs)
    finally:
        _backward.is_ours = False
    if func is torch.autograd.grad and len(args) > 1:
        for tensor, grad in zip(args[1], result, strict=False):
            if isinstance(tensor, ShardTensor):
                as_gradient_of(tensor, grad)
    return result


def torch_functions_for_backward() -> contextlib.AbstractContextManager[Any]:
    """In a backward that starts from here they would stay off throughout, also for hooks."""
    is_ours, _backward.is_ours = _backward.is_ours, False
    return _private.with_torch_function() if is_ours else contextlib.nullcontext()


_TO_LOCAL = Operator("to_local", Kind.OTHER, 1)
_FULL_TENSOR = Operator("full_tensor", Kind.OTHER, 2)


def _to_local(tensor: ShardTensor, **options: Any) -> Tensor:
    if _private.are_torch_functions_on():  # Else the engine is calling.
        with _private.no_subclass_torch_function():
            views.refresh(_TO_LOCAL, [tensor])
    return DTensor.to_local(tensor, **options)


@_private.opaque
def _full_tensor(tensor: ShardTensor, **options: Any) -> Tensor:
    is_users = _private.are_torch_functions_on()
    with _private.no_subclass_torch_function():
        if is_users:
            views.refresh(_FULL_TENSOR, [tensor])
        with_grad = torch.is_grad_enabled() and tensor.requires_grad
        if is_users and not gathered_fallback.is_own(tensor, with_grad=with_grad):
            if lineage_checks.agree_to_read(
                _FULL_TENSOR, [tensor], with_grad=with_grad, also_in_join=False
            ):
                return alone.read(tensor, with_grad=with_grad)
            # Torch would take it that all ranks get the same gradient for the result.
            if with_grad and options.get("grad_placements") is None:
                return inner_gradients.gathered_with_grad(tensor)
        return DTensor.full_tensor(tensor, **options)


_kind: Any = ShardTensor
_kind.__torch_function__ = classmethod(_torch_function)
_kind.is_sparse = False
_kind.data = property(_plain.data.__get__, assignment.set_data)
_kind.to_local, _kind.full_tensor = _to_local, _full_tensor
_kind.__reduce_ex__, _kind.__copy__ = saving.reduce_ex, saving.shallow_copy
