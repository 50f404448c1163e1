"""Gradients that a custom autograd Function takes with autograd, in its own forward or backward.

It may scale them by this rank's own numbers, such as its count of tokens. So they stay this rank's
own, as plain tensors, and only what the Function returns is averaged (`custom_functions.py`).
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd import Function

from shardwise import _private
from shardwise._comm.mesh import is_partial, is_replicated
from shardwise._eager import custom_functions, views
from shardwise._eager.meshes import use_of
from shardwise._weights.unit import weight_of


class _Asked(threading.local):
    inputs: Sequence[Any] = ()
    """Of the innermost `autograd.grad` that is running."""


_asked = _Asked()


@contextlib.contextmanager
def asking_for(inputs: Sequence[Any]) -> Iterator[None]:
    """Around a backward that returns the gradients of `inputs`."""
    outer, _asked.inputs = _asked.inputs, inputs
    try:
        yield
    finally:
        _asked.inputs = outer


def before_requires_grad(tensor: Tensor) -> None:
    if custom_functions.is_running([tensor]) and not (tensor.requires_grad or weight_of(tensor)):
        vars(tensor)[custom_functions.INNER_LEAF] = True


def gathered_with_grad(tensor: Tensor) -> Tensor:
    """As `views.gathered_with_grad`, which it is outside a Function."""
    if use_of(tensor) is None or is_partial(tensor) or not custom_functions.is_running([tensor]):
        return views.gathered_with_grad(tensor)
    with _private.no_torch_function():
        return _Gather.apply(tensor)


class _Gather(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.tensor, ctx.average = weakref.ref(tensor), custom_functions.averaging_for(tensor)
        ctx.is_inner_leaf = custom_functions.INNER_LEAF in vars(tensor)
        full = views.gathered(tensor)
        return full.clone() if is_replicated(tensor) else full

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        is_own = ctx.is_inner_leaf or any(each is ctx.tensor() for each in _asked.inputs)
        return grad if is_own else ctx.average(grad)
