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

from shardwise import _private
from shardwise._hooks import blocks
from shardwise._hooks.values import Cast, cast_arguments, tensors_in
from shardwise._options import Precision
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
    own_forward: Any
    """One that was set on the module itself."""


def head_of(module: nn.Module) -> Head | None:
    return vars(module).get("_shardwise_head")


def attach(module: nn.Module, head: Head) -> None:
    vars(module)["_shardwise_head"] = head
    vars(module)["forward"] = types.MethodType(_wrapper(type(module)), module)  # type: ignore[arg-type]


@functools.cache
def _wrapper(kind: Any) -> Callable[..., Any]:
    """It keeps the signature, which libraries inspect."""
    return functools.wraps(kind.forward)(lambda module, *a, **k: _forward(module, a, k))


def _forward(module: nn.Module, args: Any, kwargs: Any) -> Any:
    head = head_of(module)
    assert head is not None
    is_outermost, precision = _batch.get() is None, head.precision
    if is_outermost:
        kwargs = _before_all(module, head, args, kwargs)
    dtype = precision.param_dtype if precision.cast_forward_inputs else None
    cast = Cast(dtype, DEVICE if is_outermost else None)
    args, kwargs = cast_arguments(cast, args, kwargs)
    given = [each for each in _tensors((args, kwargs)) if each.dim() and each.device.type == "xla"]
    token = _batch.set((len(given[0]) if given else 0) if is_outermost else _batch.get())
    try:
        _mark_by_batch(given if is_outermost else [], head.layout)
        if (
            torch.is_grad_enabled()
            and (first := next((e for e in given if e.grad_fn), None)) is not None
        ):
            first.register_hook(functools.partial(_after_backward, module))
        if head.recomputes and torch.is_grad_enabled() and not blocks.has_cache(args, kwargs):
            output = _recomputed(module, args, kwargs)
        else:
            output = _computed(module, args, kwargs)
        if is_outermost and precision.output_dtype is not None:
            output = Cast(precision.output_dtype)(output)
        _mark_output(module, head, output, is_outermost=is_outermost)
    finally:
        _batch.reset(token)
        cast.restore_containers()
    return output


def _before_all(module: nn.Module, head: Head, args: Any, kwargs: Any) -> Any:
    if any(_weights.placed(each) is None for each in module.parameters()):  # Such as new adapters.
        _weights.place(module, head.layout, head.precision)
    if torch.is_grad_enabled() and blocks.fills_cache(module, args, kwargs):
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


def _computed(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """A shard is cast before XLA gathers it."""
    head, casts, undo = head_of(module), dict[int, Tensor](), []
    assert head is not None
    try:
        for table, name, parameter in list(_places(module)):
            own = _weights.placed(parameter)
            if own is not None and own.sharding is not None:
                _weights.ready(parameter, own)
                if own.dtype != parameter.dtype:
                    if id(parameter) not in casts:
                        casts[id(parameter)] = parameter.to(own.dtype)
                    undo.append((table, name, parameter))
                    table[name] = casts[id(parameter)]
        forward = head.own_forward or types.MethodType(type(module).forward, module)
        return forward(*args, **kwargs)
    finally:
        for table, name, parameter in undo:
            table[name] = parameter


def _after_backward(module: nn.Module, grad: Tensor | None) -> None:
    """Else XLA may put off all reduces to the end, and hold every full gradient until then."""
    grads = [each.grad for each in module.parameters() if each.grad is not None]
    if grads and grad is not None:
        _spmd.barrier([*grads, grad])


@contextlib.contextmanager
def _buffers_as(module: nn.Module, earlier: list[Tensor]) -> Iterator[None]:
    tables = [_private.buffers_of(each) for each in module.modules()]
    current = [(t, name, value) for t in tables for name, value in t.items() if value is not None]
    for (table, name, _), value in zip(current, earlier, strict=True):
        table[name] = value.clone()
    try:
        yield
    finally:
        for table, name, value in current:
            table[name] = value


def _recomputed(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Torch_xla's checkpoint has the barrier without which XLA would merge the two runs."""
    leaves, rebuild = _private.flatten((args, kwargs))
    tables = (_private.buffers_of(each) for each in module.modules())
    buffers = [each.clone() for table in tables for each in table.values() if each is not None]
    shapes, context = list[Any](), contextvars.copy_context()

    def either(module: nn.Module, _: Tensor, *leaves: Any) -> tuple[Any, ...]:
        with _buffers_as(module, buffers) if shapes else contextlib.nullcontext():
            output = context.run(_computed, module, *rebuild(leaves))
        flat, shape = _private.flatten(output)
        shapes.append(shape)
        return tuple(flat)

    # Without an input that needs a gradient, there would be none for the weights.
    is_trained = any(each.requires_grad for each in module.parameters())
    anchor = torch.zeros((), device=DEVICE, requires_grad=is_trained)
    flat = _spmd.checkpoint(types.MethodType(either, module), anchor, *leaves)
    return shapes[0](flat)
