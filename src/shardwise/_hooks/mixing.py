"""Shards, and DTensors made from them, in ordinary code outside the model.

Torch refuses to combine a DTensor with a plain tensor, and leaves a sum or a norm as per-rank
parts that `.item()` reads as if they were whole. A weight penalty, a head applied by hand, a mask
and a logged norm all need better. DTensors on other meshes are left to torch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from shardwise import _private
from shardwise._engine import foreign
from shardwise._engine.lazy import is_in_place, name_of
from shardwise._hooks.meshes import Use, use_of

_PHASE = "a computation with a sharded tensor outside the model"
_RUN_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_COMPARE_KINDS = {"_has_compatible_shallow_copy_type", "is_same_size", "is_set_to", "__getitem__"}
_BORROW_A_KIND = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


def completed(value: Any) -> Any:
    """A DTensor without per-rank parts."""
    if type(value) is DTensor and any(each.is_partial() for each in value.placements):
        whole = [Replicate() if each.is_partial() else each for each in value.placements]
        return value.redistribute(placements=whole)
    return value


def _meet(use: Use) -> None:
    """Check that all ranks are here, where that does not disturb a pass."""
    runtime = use.runtime
    if not runtime.scopes and _private.current_task() == _private.NO_TASK:
        runtime.passes.meet(_PHASE)


def _torch_function(
    cls: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    if any(kind is not DTensor and kind is not Tensor for kind in types):
        return NotImplemented
    kwargs = kwargs or {}
    if func in _RUN_AUTOGRAD:
        # Switching torch functions off would last for the whole backward.
        with _removed():
            return func(*args, **kwargs)
    with _private.no_subclass_torch_function():
        name, access = name_of(func)
        if access or torch.compiler.is_compiling():
            return func(*args, **kwargs)
        tensors = [each for each in _private.leaves_of((args, kwargs)) if isinstance(each, Tensor)]
        use = next(filter(None, map(use_of, tensors)), None)
        if use is None:
            return func(*args, **kwargs)
        plain = [each for each in tensors if not isinstance(each, DTensor)]
        if plain and name not in _COMPARE_KINDS and name not in _BORROW_A_KIND:
            targets = _private.leaves_of(args[:1] or tensors[:1]) if is_in_place(name) else []
            if any(isinstance(each, DTensor) for each in targets):
                with _private.plain_as_replicated():
                    return func(*args, **kwargs)
            if targets or any(each.dim() or each.requires_grad for each in plain):
                _meet(use)
                dtype = next((each.dtype for each in plain if each.dtype in use.dtypes), None)
                gather = functools.partial(_gathered, dtype=None if targets else dtype)
                args, kwargs = _private.map_leaves(gather, (args, kwargs))
        if name == "mean" and args and _is_uneven(args[0]):
            # An older torch averages the ranks' means, whatever their counts.
            args = (args[0].redistribute(placements=[Replicate()]), *args[1:])
        result = func(*args, **kwargs)
        if type(result) is DTensor and not result.dim() and result.placements[0].is_partial():
            if all(each.dim() == 0 for each in tensors):
                return result  # An unreduced scalar's gradient, or a view of it.
            _meet(use)
            return completed(result)
        return result


def _is_uneven(tensor: Any) -> bool:
    (placement,) = tensor.placements
    return placement.is_shard() and tensor.shape[placement.dim] % tensor.device_mesh.size() != 0


def _gathered(value: Any, dtype: torch.dtype | None) -> Any:
    if not isinstance(value, DTensor):
        return value
    full = foreign.gather(completed(value))
    return full.to(dtype) if dtype and full.dim() and full.is_floating_point() else full


@contextlib.contextmanager
def _removed() -> Iterator[None]:
    kind: Any = DTensor
    ours, kind.__torch_function__ = vars(kind)["__torch_function__"], _private.NO_TORCH_FUNCTION
    try:
        yield
    finally:
        kind.__torch_function__ = ours


@functools.cache
def watch() -> None:
    DTensor.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment, arg-type]
