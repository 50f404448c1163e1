"""Shards, their gradients and what is made from them, in ordinary code outside the model.

Torch refuses many operations on DTensors, and gets others wrong in silence: an edit through a view
is lost, `.item()` reads one rank's part of a sum, and all shards draw the same random numbers. So
only what is safe runs on shards, which is elementwise work and sums. The rest runs on full values.
DTensors on meshes that shardwise does not use are left to torch.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from shardwise import _private
from shardwise._engine import foreign
from shardwise._engine.edits import LOW_PRECISION_EDIT
from shardwise._engine.grid import is_partial
from shardwise._engine.lazy import COMPUTED_PROPERTIES, is_in_place
from shardwise._engine.unit import weight_of
from shardwise._engine.unreduced import is_unreduced
from shardwise._hooks import direct, operations, wholes
from shardwise._hooks.meshes import Use, use_of
from shardwise._hooks.values import operands

_PHASE = "a computation with a sharded tensor outside the model"
_RUN_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_plain: Any = Tensor
_OFTEN_ASKED = {
    *(getattr(_plain, name).__get__ for name in ("grad", "is_sparse", "dtype", "device")),
    *(_plain.grad.__set__, _plain.requires_grad.__get__, torch.is_complex),
}
"""By optimizers, of each parameter in each step."""


def _torch_function(
    cls: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    if types != (DTensor,) and any(kind is not DTensor and kind is not Tensor for kind in types):
        return NotImplemented
    kwargs = kwargs or {}
    if func in _OFTEN_ASKED:
        with _private.no_subclass_torch_function():
            return func(*args, **kwargs)
    if func in _RUN_AUTOGRAD:
        # Switching torch functions off would last for the whole backward.
        with removed():
            return func(*args, **kwargs)
    with _private.no_subclass_torch_function():
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name, access = _private.name_of(func)
        if name in ("data", "detach"):
            _forget_copies(args)  # An edit through the result would go unseen.
        if name in ("to", "type_as") and not isinstance(args[0], DTensor):
            args = [_private.local(each) if isinstance(each, DTensor) else each for each in args]
        if (access and name not in COMPUTED_PROPERTIES) or operations.is_local(name):
            return func(*args, **kwargs)
        if (result := direct.on_shards(func, name, args, kwargs)) is not NotImplemented:
            return result
        if name.startswith("_fused_"):  # A group may have ignored parameters too.
            with _private.plain_as_replicated():
                return func(*args, **kwargs)
        tensors = operands((*args, *kwargs.values()))
        use = next(filter(None, map(use_of, tensors)), None)
        if use is None or any(each.is_meta for each in tensors):
            return func(*args, **kwargs)
        if name == "view_as" and args[0] is args[-1]:  # How torch finds a leaf's node.
            return func(*args, **kwargs)
        initialises = getattr(func, "__module__", None) == "torch.nn.init"
        with torch.no_grad() if initialises else contextlib.nullcontext():
            return _compute(use, func, name, (args, kwargs), tensors)


def _forget_copies(tensors: Any) -> None:
    for weight in filter(None, map(weight_of, tensors)):
        weight.unit.runtime.invalidate(weight.unit)


def _meet(use: Use) -> None:
    """Check that all ranks are here, where that disturbs no pass and slows no optimizer."""
    runtime = use.runtime
    if not runtime.scopes and not runtime.paused and _private.current_task() == _private.NO_TASK:
        runtime.passes.meet(_PHASE)


def _compute(use: Use, func: Callable[..., Any], name: str, given: Any, tensors: list[Any]) -> Any:
    args, kwargs = given
    targets = operands([kwargs.get("out")])
    if is_in_place(name):
        targets = operands(args[:1]) or tensors[:1]
        _forget_copies(targets)
    plain = [each for each in tensors if not isinstance(each, DTensor)]
    shared = [each for each in tensors if isinstance(each, DTensor) and not wholes.is_own(each)]
    with_grad = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)

    if any(each.requires_grad and each.is_leaf and with_grad for each in targets):
        return func(*args, **kwargs)  # Autograd refuses it.
    if is_in_place(name) and operations.is_elementwise(name) and not with_grad:
        if name.startswith("_foreach_") and (plain or not _alike(args)):
            return _one_by_one(name, args, kwargs)
        if name in operations.SCALINGS and is_unreduced(targets[0]) and _are_scalars(tensors[1:]):
            return func(*args, **kwargs)
        if all(_is_sharded(each) for each in targets) or (not plain and len(targets) > 1):
            # DTensor may lack a rule, which an older torch reports with an assertion.
            with contextlib.suppress(NotImplementedError, AssertionError):
                mixed = len(targets) == 1 and (bool(plain) or not _alike([[t] for t in tensors]))
                return _edit_shards(use, func, given, targets, mixed=mixed)
            if name.startswith("_foreach_"):
                return _one_by_one(name, args, kwargs)
    elif shared and not targets and _stays_sharded(name, given, tensors, with_grad=with_grad):
        with contextlib.suppress(NotImplementedError):
            run = functools.partial(func, *args, **kwargs)
            return _summed(use, run, with_grad=with_grad) if name in operations.SUMS else run()

    values = name not in operations.RANDOM_FILLS
    if shared and values:
        _meet(use)
    dtype = None if targets else next((e.dtype for e in plain if e.dtype in use.dtypes), None)
    as_plain = any(each.dim() or each.requires_grad for each in plain)
    device = None if targets else next((each.device for each in plain if each.dim()), None)
    result = wholes.run(
        func,
        given,
        targets,
        values=values,
        dtype=dtype,
        device=device,
        as_plain=as_plain,
        with_grad=with_grad,
    )
    if name.endswith("_like") and isinstance(result, DTensor) and _is_sharded(tensors[0]):
        return result.redistribute(placements=tensors[0].placements)
    return result


def _are_scalars(tensors: list[Tensor]) -> bool:
    return not any(each.dim() for each in tensors)


def _is_sharded(tensor: Any) -> bool:
    return isinstance(tensor, DTensor) and not is_partial(tensor) and not wholes.is_whole(tensor)


def _alike(args: Any) -> bool:
    """Whether the lists of a foreach operation pair up tensors of one layout, that are no views."""
    lists = [each for each in args if isinstance(each, (list, tuple)) and operands(each[:1])]
    return all(
        each.placements == row[0].placements and each.shape == row[0].shape
        for row in zip(*lists, strict=True)
        for each in row[1:]
    ) and not any(wholes.is_view(each) for each in lists[0] if not _is_sharded(each))


def _one_by_one(name: str, args: Any, kwargs: Any) -> Any:
    single = name.removeprefix("_foreach_")
    method = getattr(
        Tensor, {"maximum_": "clamp_min_", "minimum_": "clamp_max_"}.get(single, single)
    )
    for index in range(len(args[0])):
        own = [each[index] if isinstance(each, (list, tuple)) else each for each in args]
        options = (
            {**kwargs, "value": own.pop()} if single.startswith("addc") and len(own) > 3 else kwargs
        )
        _torch_function(DTensor, method, (), own, options)
    return args[0]


def _edit_shards(
    use: Use, func: Callable[..., Any], given: Any, targets: list[Any], *, mixed: bool
) -> Any:
    """All ranks make the same edit, so a plain operand counts as replicated."""
    target = targets[0]
    replicated = (Replicate(),) * target.device_mesh.ndim

    def laid_out(value: Any) -> Any:
        if not isinstance(value, Tensor) or value is target:
            return value
        if not isinstance(value, DTensor):
            if use.runtime.computing and value.dtype in use.dtypes - {target.dtype}:
                warnings.warn(LOW_PRECISION_EDIT.format("A weight", value.dtype), stacklevel=1)
            return value.to(target.device) if value.dim() else value
        placements = target.placements if value.shape == target.shape else replicated
        return (
            value if value.placements == placements else value.redistribute(placements=placements)
        )

    args, kwargs = _private.map_leaves(laid_out, given) if mixed else given
    with _private.plain_as_replicated():
        result = func(*args, **kwargs)
    if isinstance(args[0] if args else None, (list, tuple)):  # These leave the versions alone.
        torch.autograd.graph.increment_version(targets)
    return result


def _stays_sharded(name: str, given: Any, tensors: list[Any], *, with_grad: bool) -> bool:
    if name not in operations.SUMS and not operations.is_elementwise(name):
        return False
    if name in operations.SUMS:
        # Not a norm that is a singular value, nor one of ranks' parts.
        order = given[1].get("p", given[1].get("ord", given[0][1:2]))
        return "nuc" not in str(order) and all(
            isinstance(each, DTensor)
            and not is_partial(each)
            and (_is_sharded(each) or not with_grad)
            for each in tensors
        )
    if not with_grad:
        return all(isinstance(each, DTensor) or not each.dim() for each in tensors)
    # A factor, such as the size of the batch, may be one rank's own.
    numbers = any(isinstance(each, (int, float)) for each in (*given[0], *given[1].values()))
    return all(map(_is_sharded, tensors)) and (not numbers or "pow" in name)


def _summed(use: Use, run: Callable[[], Any], *, with_grad: bool) -> Any:
    """On torch 2.14 a norm that records a graph communicates, so the ranks meet before that."""
    with torch.no_grad() if with_grad else contextlib.nullcontext():
        result = run()
    if any(map(is_partial, operands([result]))):
        _meet(use)
    return _completed(run() if with_grad else result)


def _completed(result: Any) -> Any:
    """Sums as replicated DTensors, not as the ranks' parts."""
    many = isinstance(result, (list, tuple))
    results = list(result) if many else [result]
    alike: dict[Any, list[int]] = {}
    for index, each in enumerate(results):
        if is_partial(each):
            alike.setdefault((each.device_mesh, each.placements), []).append(index)
    for (mesh, _), indices in alike.items():
        parts = [results[index] for index in indices]
        fulls = foreign.gather(torch.stack(parts)).unbind() if many else [foreign.gather(parts[0])]
        for index, part, full in zip(indices, parts, fulls, strict=True):
            results[index] = DTensor.from_local(full.to(part.dtype), mesh, run_check=False)
    return type(result)(results) if many else results[0]


@contextlib.contextmanager
def removed() -> Iterator[None]:
    """DTensor as torch made it."""
    kind: Any = DTensor
    ours, kind.__torch_function__ = vars(kind)["__torch_function__"], _private.NO_TORCH_FUNCTION
    try:
        yield
    finally:
        kind.__torch_function__ = ours


@functools.cache
def watch() -> None:
    DTensor.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment, arg-type]
