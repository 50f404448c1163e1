"""Recording each operator that makes or gets a deferred tensor.

An operator runs on meta tensors, which gives the shapes, and is recorded as a `Step`. One that
needs values, such as `item` or `nonzero`, runs at once on inputs that are replayed for it.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise import _private
from shardwise._deferred import generators, replay
from shardwise._deferred.graph import Step, View
from shardwise._deferred.tensor import DeferredTensor, constant, refuse, storage_of, view_of, wrap

_aten = torch.ops.aten
_OVERWRITE = {_aten.normal_, _aten.uniform_, _aten.fill_, _aten.zero_, _aten.copy_}
"""These ignore what their first argument held, so replay can skip a default initialiser."""
_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_RUNNING_STATISTICS = ("running_mean", "running_var")
"""Batch norm writes these, and its schema does not say so."""


class _State(threading.local):
    depth = 0


_state = _State()


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Tensors that are made inside have no memory, and remember how they were made."""
    if not _state.depth:
        generators.forget_unused()
    _state.depth += 1
    try:
        with _private.dispatching(_dispatch) if _state.depth == 1 else contextlib.nullcontext():
            yield
    finally:
        _state.depth -= 1


def is_recording() -> bool:
    return _state.depth > 0


def _dispatch(func: Any, args: Any, kwargs: Any) -> Any:
    if func is torch.ops.prim.device.default and isinstance(args[0], DeferredTensor):
        return view_of(args[0]).storage.device
    leaves = _private.leaves_of((args, kwargs))
    tensors = [each for each in leaves if isinstance(each, Tensor)]
    others = [each for each in tensors if not isinstance(each, DeferredTensor)]
    if func is _aten.lift_fresh.default and others:
        # From `torch.tensor`. One from NumPy cannot be resized, and must keep sharing its memory.
        (new,) = others
        owns_memory = new.numel() and not new.is_meta and new.untyped_storage().resizable()
        return constant(new) if owns_memory else new
    if len(others) == len(tensors):
        is_new = all(each.is_meta for each in others) and kwargs.get("device") is not None
        if not is_new or kwargs["device"].type == "meta" or func is _private.CONVERT:
            return _run_now(func, args, kwargs)
    elif any(map(_private.is_fake, others)):  # `plan` traces with a buffer of indices.
        return _run_now(func, args, kwargs)
    written = _written(func, args, kwargs)
    if len(others) < len(tensors):
        _check_operands(func, leaves, others, written)
    if not all(isinstance(each, DeferredTensor) for each in written):
        return _run_now(func, args, kwargs)
    with _private.hidden():
        return _record(func, args, kwargs, written)


def _written(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    given = {**dict(zip(_private.argument_names(func), args, strict=False)), **kwargs}
    names = [name for _, name in _private.written_by(func)]
    names += _RUNNING_STATISTICS if given.get("training") else ()
    values = _private.leaves_of([given.get(name) for name in names])
    return [each for each in values if isinstance(each, Tensor)]


def _check_operands(
    func: Any, leaves: list[Any], others: list[Tensor], written: list[Tensor]
) -> None:
    if "c10d" in _private.name_of_operator(func)[0]:
        refuse("A collective", "Communicate, and call shardwise.shard, after the context")
    has_storage = any(
        isinstance(each, (torch.UntypedStorage, torch.TypedStorage)) for each in leaves
    )
    if func.overloadpacket is _aten.set_ and (others or has_storage):
        refuse("Tensor.set_ between it and other memory", "Use copy_")
    if any(each.is_meta or _private.is_wrapper_subclass(each) for each in others):
        refuse(f"{func} with a meta tensor or a DTensor", "Build the model from plain tensors")
    if any(isinstance(each, torch.device) and each.type == "xla" for each in leaves):
        refuse("Moving to XLA", "Build the model as usual, or under torch.device('meta')")
    if not is_recording() and not written and any(each.dim() for each in others):
        raise RuntimeError(
            f"{func} got a tensor from shardwise.deferred_init(), which has no values yet. Pass "
            "its model to shardwise.shard before using it. If you have, this tensor is none of "
            "the model's parameters, buffers or attributes: register it as a buffer, or make it "
            "outside the context."
        )


def _generator_in(given: Any) -> torch.Generator | None:
    return next((e for e in _private.leaves_of(given) if isinstance(e, torch.Generator)), None)


def _run_now(func: Any, args: Any, kwargs: Any) -> Any:
    def real(value: Any) -> Any:
        if not isinstance(value, DeferredTensor):
            return value
        with _private.hidden():
            return replay.read(view_of(value)).to(value.device)

    args, kwargs = _private.map_leaves(real, (args, kwargs))
    if torch.Tag.nondeterministic_seeded in func.tags:
        places = [getattr(each, "device", each) for each in _private.leaves_of((args, kwargs))]
        if torch.device("meta") not in places:
            generators.catch_up(_generator_in((args, kwargs)))
    return func(*args, **kwargs)


def _record(func: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
    tensors = [each for each in _private.leaves_of((args, kwargs)) if isinstance(each, Tensor)]
    metas = {id(each): _meta_of(each) for each in tensors}
    device = _device_of_result(kwargs.get("device"), tensors)

    def on_meta(value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("meta")
        return None if isinstance(value, torch.Generator) else metas.get(id(value), value)

    meta_args, meta_kwargs = _private.map_leaves(on_meta, (args, kwargs))
    if func.overloadpacket in (_aten.normal_, _aten.uniform_):
        result = meta_args[0]  # Their meta functions are slow, and check nothing of use.
    else:
        try:
            result = func(*meta_args, **meta_kwargs)
        except Exception as error:
            if not written:  # It needs values, or is wrong. Then the real one says why.
                return _private.map_leaves(_as_constant, _run_now(func, args, kwargs))
            if not isinstance(error, NotImplementedError) or written[0] is not args[0]:
                raise
            result = meta_args[0]  # In place, and without a meta function.
    if not written and not func.is_view and "unsafe" not in func.__name__:
        result = _private.map_leaves(_unaliased, result)
    leaves = _private.leaves_of(result)
    new = [each for each in leaves if isinstance(each, Tensor)]
    if device.type == "meta":
        return result
    # Torch starts from an empty tensor to reach a storage, as in `torch.load`.
    is_hollow = not tensors and not any(each.numel() for each in new)
    needs_values = not new and _NEED_VALUES.intersection(func.tags)
    if is_hollow or needs_values or any(each.layout != torch.strided for each in new):
        if written:
            refuse(str(func), "Use the operator's out-of-place form")
        return _run_now(func, args, kwargs)

    for each in written:
        _follow_layout(each, metas[id(each)])
    own = {id(metas[id(each)]): each for each in written}
    is_new = [isinstance(each, Tensor) and storage_of(each) is None for each in leaves]
    result = _private.map_leaves(
        lambda e: own[id(e)] if id(e) in own else wrap(e, device) if isinstance(e, Tensor) else e,
        result,
    )
    if any(is_new) or (written and torch.Tag.inplace_view not in func.tags):
        pairs = zip(leaves, is_new, strict=True)
        _add_step(
            func,
            (args, kwargs),
            written,
            [view_of(each) if fresh else None for each, fresh in pairs],
            overwrites=func.overloadpacket in _OVERWRITE,
            is_random=torch.Tag.nondeterministic_seeded in func.tags,
        )
    return result


def _meta_of(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DeferredTensor):
        return view_of(tensor).over(tensor.untyped_storage())
    return tensor.to("meta")


def _as_constant(value: Any) -> Any:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return constant(value) if is_dense and not value.is_quantized else value


def _device_of_result(given: torch.device | None, tensors: list[Tensor]) -> torch.device:
    devices = (each.device for each in tensors if not each.is_cpu and not each.is_meta)
    if given is not None and given.index is None and given.type not in ("cpu", "meta"):
        return torch.device(given.type, torch.get_device_module(given.type).current_device())
    return next(devices, replay.CPU) if given is None else given


def _unaliased(result: Any) -> Any:
    """A meta function may return its input, where the kernel returns new values."""
    is_alias = isinstance(result, Tensor) and result.layout == torch.strided and storage_of(result)
    return torch.empty_like(result) if is_alias else result


def _follow_layout(tensor: Tensor, meta: Tensor) -> None:
    """After `t_`, `resize_` or `out=`, which change a tensor's shape in place."""
    view = view_of(meta)
    view.storage.nbytes = meta.untyped_storage().nbytes()
    if view != view_of(tensor):
        tensor.data = wrap(meta, tensor.device)


def _add_step(
    function: Callable[..., Any],
    given: Any,
    written: list[Tensor],
    results: list[View | None],
    *,
    overwrites: bool,
    is_random: bool,
) -> None:
    def kept(value: Any) -> Any:
        if isinstance(value, DeferredTensor):
            return view_of(value)
        if isinstance(value, Tensor):
            return value.detach().clone()  # Its owner may edit it before the replay.
        return None if isinstance(value, torch.Generator) else value

    arguments = _private.map_leaves(kept, given)
    leaves = _private.leaves_of(arguments)
    views = [each for each in leaves if isinstance(each, View)]
    read = views[1:] if overwrites and views[0].is_whole else views
    step = Step(function, arguments, [each.storage for each in read], results)
    for view in (*map(view_of, written), *filter(None, results)):
        view.storage.writes.append(step)
    if is_random:
        parts = [(e.dtype, e.shape, e.strides) if isinstance(e, View) else e for e in leaves]
        name = getattr(function, "__name__", "")
        generators.note_draw(step, _generator_in(given), repr((name, step.default_dtype, parts)))


def around_trunc_normal(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """It redraws until all values are in range, which needs the values. So it is one step."""

    @functools.wraps(original)
    def trunc_normal(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(tensor, DeferredTensor):
            return original(tensor, *args, **kwargs)
        with _private.hidden():
            given = ((tensor, *args), kwargs)
            _add_step(original, given, [tensor], [], overwrites=True, is_random=True)
        return tensor

    return trunc_normal


def _on_tensor(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """After the context, so that `model.to(dtype)` or `model.apply(init)` may still follow it."""
    return _dispatch(func, args, kwargs or {})


DeferredTensor.__torch_dispatch__ = classmethod(_on_tensor)  # type: ignore[assignment]
