"""A unit's forward: casts, marks on activations, recomputation, and the barrier in backward."""

import contextlib
import contextvars
import functools
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise import _hf_conventions, _private
from shardwise._options import Precision
from shardwise._transforms.precision.casts import (
    PROJECTIONS,
    Cast,
    match_input,
    matched,
    tensors_in,
)
from shardwise._transforms.precision.inputs import Inputs
from shardwise.xla import _spmd, _weights
from shardwise.xla._spmd import DEVICE, Layout

_batch: contextvars.ContextVar[int | None] = contextvars.ContextVar("batch", default=None)
"""Inside a call: the rows of the outermost one's first tensor."""


@dataclass
class Head:
    layout: Layout
    precision: Precision
    shard_output: Callable[[Any, Any], object] | None
    recomputes: bool


def head_of(module: nn.Module) -> Head | None:
    return vars(module).get("_shardwise_head")


def attach(module: nn.Module, head: Head | None, *, casts: bool) -> None:
    """Without a head it only casts, as it must when the model's own checkpoint runs it again."""
    own = vars(module).get("forward")
    vars(module).update(_shardwise_head=head, _shardwise_forward=own, _shardwise_casts=casts)
    vars(module)["forward"] = types.MethodType(_wrapper(type(module)), module)  # type: ignore[arg-type]


@functools.cache
def _wrapper(kind: Any) -> Callable[..., Any]:
    """It keeps the signature, which libraries inspect."""
    return functools.wraps(kind.forward)(lambda module, *a, **k: _forward(module, a, k))


def _forward(module: nn.Module, args: Any, kwargs: Any) -> Any:
    head = head_of(module)
    if head is None:
        return _computed(module, args, kwargs)
    is_outermost, precision = _batch.get() is None, head.precision
    if is_outermost:
        kwargs = _before_all(module, head, args, kwargs)
    inputs = Inputs(module, precision, DEVICE if is_outermost else None)
    args, kwargs = inputs.convert(args, kwargs)
    given = [each for each in _tensors((args, kwargs)) if each.dim() and each.device.type == "xla"]
    token = _batch.set((len(given[0]) if given else 0) if is_outermost else _batch.get())
    try:
        _mark_by_batch(given if is_outermost else [], head.layout)
        if (
            torch.is_grad_enabled()
            and (first := next((e for e in given if e.grad_fn), None)) is not None
        ):
            first.register_hook(functools.partial(_after_backward, module))
        recomputes = head.recomputes and torch.is_grad_enabled()
        run = (
            _recomputed if recomputes and not _hf_conventions.has_cache(args, kwargs) else _computed
        )
        output = inputs.run(lambda *a, **k: run(module, a, k), args, kwargs)
        if is_outermost and precision.output_dtype is not None:
            output = Cast(precision.output_dtype)(output)
        _mark_output(module, head, output, is_outermost=is_outermost)
    finally:
        _batch.reset(token)
        if inputs.cast is not None:
            inputs.cast.restore_containers()
    return output


def _before_all(module: nn.Module, head: Head, args: Any, kwargs: Any) -> Any:
    if any(_weights.placed(each) is None for each in module.parameters()):  # Such as new adapters.
        _weights.place(module, head.layout, head.precision)
    if torch.is_grad_enabled():
        _weights.before_training(module)
    if torch.is_grad_enabled() and _hf_conventions.fills_cache(module, args, kwargs):
        heads = (head_of(each) for each in module.modules())
        if any(each is not None and each.recomputes for each in heads):
            return {**kwargs, "use_cache": False}
    return kwargs


def _tensors(value: Any) -> list[Tensor]:
    """In the order in which they are written."""
    return list(tensors_in(value, objects=False))[::-1]


def _mark_by_batch(tensors: list[Tensor], layout: Layout) -> None:
    """A tensor with another number of rows, such as a table of positions, is left to XLA."""
    for tensor in tensors:
        if tensor.device.type == "xla" and tensor.dim() and _batch.get() in (0, len(tensor)):
            _spmd.mark(tensor, layout.of_batch(tensor.dim()))


def _mark_output(module: nn.Module, head: Head, output: Any, *, is_outermost: bool) -> None:
    if head.shard_output is not None:
        head.shard_output(output, head.layout.mesh)
    elif (tensors := _tensors(output)) or not is_outermost:
        _mark_by_batch(tensors, head.layout)
    else:
        raise RuntimeError(
            f"{type(module).__name__} returns a {type(output).__name__}, in which shardwise finds "
            "no tensor to shard by batch. Return tensors in a tuple, dict or dataclass, or pass "
            "shard_output=lambda output, mesh: ... to mark them yourself."
        )


def _places(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Of the parameters under a module, without those of the blocks inside it."""
    table = _private.parameters_of(module)
    yield from (
        (table, name, each) for name, each in table.items() if isinstance(each, nn.Parameter)
    )
    for child in module.children():
        if head_of(child) is None or next(child.children(), None) is None:
            yield from _places(child)


@contextlib.contextmanager
def _replaced(entries: list[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    earlier = [(table, name, table[name]) for table, name, _ in entries]
    for table, name, value in entries:
        table[name] = value
    try:
        yield
    finally:
        for table, name, value in earlier:
            table[name] = value


def _computed(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """A shard is cast before XLA gathers it."""
    places = list(_places(module))
    casts = {each: _weights.for_forward(each) for each in dict.fromkeys(p for *_, p in places)}
    forward = vars(module)["_shardwise_forward"] or types.MethodType(type(module).forward, module)
    with _replaced([(t, name, casts[p]) for t, name, p in places if casts[p] is not p]):
        if args and vars(module)["_shardwise_casts"]:
            return _in_own_dtype(module, forward, *args, **kwargs)
        return forward(*args, **kwargs)


def _in_own_dtype(module: Any, forward: Any, first: Any, /, *args: Any, **kwargs: Any) -> Any:
    """XLA's batch norm cannot take an input in another dtype than its statistics."""
    if isinstance(module, _private.RunningStatsNorm) and module.running_mean is not None:
        _weights.settle_statistics(module)
        return forward(matched(first, module.running_mean), *args, **kwargs).to(first.dtype)
    if isinstance(module, PROJECTIONS):
        (first,) = match_input(module, (first,))
    return forward(first, *args, **kwargs)


def _after_backward(module: nn.Module, grad: Tensor | None) -> None:
    """Else XLA may put off all reductions to the end, and hold every full gradient."""
    grads = [each.grad for each in module.parameters() if each.grad is not None]
    if grads and grad is not None:
        _spmd.barrier([*grads, grad])


def _buffers(module: nn.Module) -> list[tuple[dict[str, Any], str, Tensor]]:
    tables = (_private.buffers_of(each) for each in module.modules())
    return [(t, name, each) for t in tables for name, each in t.items() if each is not None]


def _copy(value: Any) -> Any:
    """It costs nothing here, and keeps the value from edits in place."""
    if not isinstance(value, Tensor):
        return value
    return value.detach().requires_grad_(value.requires_grad).clone()


def _recomputed(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Not torch_xla's checkpoint: what a block hands out on the side would get no gradient."""
    leaves, rebuild = _private.flatten((args, kwargs))
    leaves, first, grads = list(map(_copy, leaves)), [(args, kwargs)], list[Tensor]()
    buffers = [(table, name, _copy(each)) for table, name, each in _buffers(module)]
    modes = [(vars(each), "training", each.training) for each in module.modules()]
    context, as_now = contextvars.copy_context(), _spmd.as_now()

    def either() -> Any:
        if first:
            return _computed(module, *first.pop())
        inputs = list(map(_copy, leaves))
        # Else XLA would merge the two runs, or start this one before backward gets here.
        _spmd.barrier([*inputs, *grads, *module.parameters()])
        grads.clear()
        with as_now(), _replaced([(t, name, _copy(each)) for t, name, each in (*buffers, *modes)]):
            return context.run(_computed, module, *rebuild(inputs))

    output = checkpoint(either, use_reentrant=False)
    for tensor in _tensors(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(grads.append)
    return output
