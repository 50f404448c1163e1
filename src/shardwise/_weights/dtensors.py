"""All-gathering a DTensor outside the engine, such as one that `functional_call` supplies.

These go over the tensor's own mesh, outside the schedule, so all ranks must use the same ones.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from shardwise import _private
from shardwise._weights.shard_tensor import ShardTensor, marked


def is_dtensor(value: object) -> bool:
    """Also inside the wrappers of `torch.func`."""
    return isinstance(value, Tensor) and isinstance(_private.below_transforms(value), DTensor)


def full_tensor(value: Tensor) -> Tensor:
    """As `DTensor.full_tensor`, except that backward averages the ranks' gradients."""
    inner: Any = _private.below_transforms(value)
    # Without the batch dims of `vmap`, which come first.
    placements = _shift(inner.placements, value.dim() - inner.dim())
    placements = tuple(Replicate() if each.is_partial() else each for each in placements)
    with _private.no_torch_function():
        return _Gather.apply(value, (inner.device_mesh, placements, isinstance(inner, ShardTensor)))


def mean(grad: Tensor, mesh: Any, placements: tuple[Any, ...]) -> Tensor:
    """Of the ranks' full gradients, as the backward of `full_tensor` gives it."""
    return _Mean.apply(grad, (mesh, placements, True))


def _shift(placements: Any, dims: int) -> tuple[Any, ...]:
    return tuple(Shard(max(each.dim + dims, 0)) if each.is_shard() else each for each in placements)


def _batched(layout: Any) -> Any:
    mesh, placements, is_ours = layout
    return mesh, _shift(placements, 1), is_ours


class _Linear(Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.layout = inputs[1]


class _Gather(_Linear):
    @staticmethod
    def forward(value: Any, layout: Any) -> Tensor:  # type: ignore[override]
        return (
            _private.like(value, _private.local(value))
            .full_tensor()
            .clone(memory_format=torch.contiguous_format)
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _Mean.apply(grad, ctx.layout), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:  # type: ignore[override]
        return _Gather.apply(tangent, ctx.layout)

    @staticmethod
    def vmap(info: Any, dims: Any, value: Tensor, layout: Any) -> tuple[Tensor, int]:  # type: ignore[override]
        return _Gather.apply(value.movedim(dims[0], 0), _batched(layout)), 0


class _Mean(_Linear):
    @staticmethod
    def forward(grad: Tensor, layout: Any) -> Tensor:  # type: ignore[override]
        mesh, placements, is_ours = layout
        parts = DTensor.from_local(
            grad.to_dense().contiguous() / mesh.size(),
            mesh,
            [Partial()] * mesh.ndim,
            run_check=False,
        )
        mean = parts.redistribute(placements=placements)
        return marked(mean) if is_ours else mean

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _Gather.apply(grad, ctx.layout), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:  # type: ignore[override]
        return _Mean.apply(tangent, ctx.layout)

    @staticmethod
    def vmap(info: Any, dims: Any, grad: Tensor, layout: Any) -> tuple[Tensor, int]:  # type: ignore[override]
        return _Mean.apply(grad.movedim(dims[0], 0), _batched(layout)), 0
