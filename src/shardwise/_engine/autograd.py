"""A weight's way through autograd: shards -> Sink -> token -> Visit -> full weights.

In backward, each Visit starts its unit's reduce and returns at once. The Sink runs last. If hooks
or `autograd.grad` need the mean gradients, it closes the pass and gives them to autograd.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._engine.gradients import adapt_hooks, for_autograd, has_hooks
from shardwise._engine.passes import Passes
from shardwise._parallel.tensor import replicated_grads
from shardwise._weights import unreduced
from shardwise._weights.unit import ShardedWeight, Unit, mask_of, weight_of

_plain: Any = Tensor
_data_of = _plain.data.__get__
"""Torch's own `.data`: the patched one would note each result as an alias of the user's."""


class GradSink(Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, weights: list[ShardedWeight], *shards: Tensor) -> Tensor:
        ctx.passes, ctx.weights, ctx.inner = passes, weights, {}
        # Other ranks may use units that this one skips, and the model may be gone by backward.
        ctx.units = {weight.unit for weight in weights}
        return torch.empty(0, device=passes.comm.device)

    @staticmethod
    @_private.opaque
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        with _private.no_torch_function():
            awaited = torch.is_grad_enabled() or any(
                has_hooks(weight) or _private.accumulates(leaf) is False
                for weight, leaf in ctx.leaves.items()
            )
        settled = ctx.passes.settle() if awaited else None
        grads: list[Tensor | None] = []
        with _private.no_torch_function():
            for weight in ctx.weights:
                adapt_hooks(weight)
                grad = None
                if weight in ctx.inner:
                    grad = unreduced.wrap(weight, ctx.inner.pop(weight))
                elif settled is not None and weight in settled.results:
                    part = settled.results.pop(weight)
                    own = _private.like(weight.shard, part)
                    grad = own if settled.captures else for_autograd(weight, part)
                    if torch.is_grad_enabled():
                        grad = Mean.apply([grad], weight.shard, *settled.graphs.pop(weight, ()))
                grads.append(grad)
        return None, None, *grads


def sink(passes: Passes, weights: list[ShardedWeight]) -> Tensor:
    """The token that ties Visits to these weights' shards."""
    token = GradSink.apply(passes, weights, *(weight.shard for weight in weights))
    node = token.grad_fn
    _private.run_last(node)
    node.leaves = {w: leaf for w, (leaf, _) in zip(weights, node.next_functions, strict=True)}
    return token


def accept_unreduced(node: Any, weight: ShardedWeight) -> None:
    """Ready the shard for this rank's full gradient, which a custom Function may hand it."""
    gradients = node.passes.gradients

    def before_accumulating(grads: tuple[Tensor | None]) -> tuple[Tensor] | None:
        (grad,) = grads
        if grad is None or (isinstance(grad, DTensor) and not unreduced.is_unreduced(grad)):
            return None
        gradients.expect_unreduced(weight.unit)
        with _private.hidden():
            if weight.shard.grad is not None:
                unreduced.make(weight)
        return (grad if isinstance(grad, DTensor) else unreduced.wrap(weight, grad),)

    node.leaves[weight].register_prehook(before_accumulating)


class UnshardFunction(Function):
    @staticmethod
    def forward(
        ctx: Any, token: Tensor | None, unit: Unit, fulls: list[Tensor]
    ) -> tuple[Tensor, ...]:
        ctx.unit, ctx.mask = unit, mask_of(unit.trainable())
        ctx.set_materialize_grads(False)
        outputs = tuple(map(_data_of, fulls))
        ctx.mark_non_differentiable(*(outputs[w.index] for w in unit.selected(~ctx.mask)))
        return outputs

    @staticmethod
    @_private.opaque
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        unit, node = ctx.unit, ctx.next_functions[0][0]
        with_graph = torch.is_grad_enabled()
        wanted, captured = {}, False
        with _private.no_torch_function():
            for weight, grad in zip(unit.weights, grads, strict=True):
                if grad is not None and weight.shard.requires_grad:
                    accumulates = _private.accumulates(node.leaves[weight])
                    if accumulates is not None:
                        wanted[weight] = _dense(weight, grad)
                        captured |= not accumulates
        if wanted:
            _contribute(node, unit, ctx.mask, wanted, captured=captured, with_graph=with_graph)
        return torch.empty(0, device=node.passes.comm.device), None, None


def _dense(weight: ShardedWeight, grad: Tensor) -> Tensor:
    if _private.is_transformed(grad):
        raise RuntimeError(
            f"Batched gradients (is_grads_batched, vectorize=True) cannot reach {weight.name}, "
            "which is sharded. Use torch.func.vmap with functional_call, or a loop."
        )
    return grad.to_dense() if grad.is_sparse else _private.waited(grad)


def _contribute(
    node: Any,
    unit: Unit,
    mask: int,
    grads: dict[ShardedWeight, Tensor],
    *,
    captured: bool,
    with_graph: bool,
) -> None:
    passes: Passes = node.passes
    current = passes.open_backward()
    passes.cache.release(unit)
    with _private.hidden():
        replicated_grads.check(grads)
        if captured and current.task != _private.current_task():
            # A backward inside a backward cannot wait for the ranks. It gets this rank's part.
            current.accumulates = True
            for weight, grad in grads.items():
                accept_unreduced(node, weight)
                grad = grad.to(weight.grad_dtype)
                node.inner[weight] = node.inner[weight] + grad if weight in node.inner else grad
            return
        if captured and unit.settings.replicas is not None:
            _refuse_unshared(unit)
        current.captures |= captured
        current.accumulates |= not captured
        direct = not captured and not with_graph
        if direct and not unit.settings.sync and not any(map(has_hooks, grads)):
            passes.gradients.defer(unit, grads)
            return
        if with_graph:
            for weight, grad in grads.items():
                current.graphs.setdefault(weight, []).append(grad)
        passes.contribute(unit, mask, grads, direct=direct)


def _refuse_unshared(unit: Unit) -> None:
    waiting = any(unreduced.unshared_of(weight) is not None for weight in unit.weights)
    if waiting or not unit.settings.sync_replicas:
        raise RuntimeError(
            "autograd.grad gives the mean over all replicas, so it cannot be called under "
            "set_requires_all_reduce(False). Call it after a backward with True, or after the step."
        )


class Mean(Function):
    """Makes a mean gradient differentiable in this rank's own gradients.

    Its backward does not divide by the ranks: the reduce that follows it does.
    """

    @staticmethod
    def forward(ctx: Any, mean: list[Tensor], shard: Tensor, *own: Tensor) -> Tensor:
        ctx.dtypes, ctx.weight = [grad.dtype for grad in own], weight_of(shard)
        return mean[0]

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        mesh = ctx.weight.mesh
        full = mesh.part_of(grad.full_tensor(), ctx.weight.cut)
        return None, None, *(full.to(mesh.comm.device, dtype) for dtype in ctx.dtypes)
