"""A weight's way through autograd.

    shards -> GradSink -> token -> UnshardFunction -> unsharded weights -> the model

The token is an empty tensor, which only ties the nodes together. In backward, each unit's
`UnshardFunction` gets the unsharded gradients and copies them into a bucket. If that is full, it
finishes the previous reduce-scatter and starts this one. The results normally go straight into
`.grad`, and the `GradSink` returns only `None`. But if a hook, `autograd.grad` or `create_graph`
needs them, the sink, which runs last, closes the pass and returns them to autograd.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._comm.mesh import is_partial
from shardwise._engine.passes import Passes
from shardwise._weights import unreduced
from shardwise._weights.grads import (
    accumulator_of,
    adapt_hooks,
    for_autograd,
    has_hooks,
    with_hooks,
)
from shardwise._weights.unit import ShardedWeight, Unit, mask_of, shard_of, units_of, weight_of

_WAITS = "shardwise_waits"
_plain: Any = Tensor
_data_of = _plain.data.__get__
"""Torch's own `.data`. The patched one would record each result as an alias of the user's."""


class UnshardFunction(Function):
    """Ties a unit's unsharded weights into the graph. The all-gather has happened already."""

    @staticmethod
    def forward(
        ctx: Any, token: Tensor | None, unit: Unit, tensors: list[Tensor]
    ) -> tuple[Tensor, ...]:
        trainable = unit.trainable()
        ctx.unit, ctx.mask = unit, mask_of(trainable)
        ctx.set_materialize_grads(False)
        outputs = tuple(map(_data_of, tensors))
        if len(trainable) < len(outputs):
            ctx.mark_non_differentiable(*[outputs[w.index] for w in unit.selected(~ctx.mask)])
        return outputs

    @staticmethod
    @_private.opaque
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        unit, sink = ctx.unit, ctx.next_functions[0][0]
        with _private.no_torch_function():
            pairs = zip(unit.weights, grads, strict=True)
            given = {w: grad for w, grad in pairs if grad is not None and w.shard.requires_grad}
            uses = _private.accumulate_all(list(map(sink.accumulators.__getitem__, given)))
            wanted = {
                weight: grad
                if type(grad) is Tensor and _private.has_memory(grad)
                else _dense(weight, grad)
                for (weight, grad), use in zip(given.items(), uses, strict=True)
                if use is not None
            }
        if wanted:
            _reduce(sink, unit, ctx.mask, wanted, is_captured=False in uses)
        return torch.empty(0, device=unit.mesh.comm.device), None, None


def _dense(weight: ShardedWeight, grad: Tensor) -> Tensor:
    if _private.is_transformed(grad):
        raise RuntimeError(
            f"Batched gradients (is_grads_batched, vectorize=True) cannot reach {weight.name}, "
            "which is sharded. Use torch.func.vmap with functional_call, or a loop."
        )
    return grad.to_dense() if grad.is_sparse else _private.waited(grad)


def _reduce(
    sink: Any, unit: Unit, mask: int, grads: dict[ShardedWeight, Tensor], *, is_captured: bool
) -> None:
    """`is_captured` says that `autograd.grad` wants the result, and `.grad` does not."""
    passes: Passes = sink.passes
    current, with_graph = passes.open_backward(unit.id), torch.is_grad_enabled()
    passes.cache.finish_backward_of(unit)
    with _private.hidden():
        unit.parallelism.check_gradients((weight.spec, grad) for weight, grad in grads.items())
        if is_captured and current.task != _private.current_task():
            # A backward inside a backward cannot wait for the ranks. It gets this rank's gradient.
            current.accumulates = True
            for weight, grad in grads.items():
                accept_unreduced(sink, weight)
                grad = grad.to(weight.grad_dtype)
                sink.unreduced[weight] = (
                    sink.unreduced[weight] + grad if weight in sink.unreduced else grad
                )
            return
        if is_captured and unit.transports.all_reduce is not None:
            _refuse_without_all_reduce(unit)
        if is_captured and not unit.grad_policy.reduce_scatter and _private.pipelines_backward():
            unit.grad_policy.splits_backward = True  # For later forwards.
            if passes.gradients.hooked.isdisjoint(grads):
                current.accumulates = True
                for weight, grad in grads.items():
                    own = _to_accumulate(passes, weight, grad)
                    sink.unreduced[weight] = (
                        sink.unreduced[weight] + own if weight in sink.unreduced else own
                    )
                return
        current.captures |= is_captured
        current.accumulates |= not is_captured
        direct = not is_captured and not with_graph  # Whether results may go straight to `.grad`.
        has_no_hook = passes.gradients.hooked.isdisjoint(grads)
        if direct and not unit.grad_policy.reduce_scatter and has_no_hook:
            passes.gradients.defer(unit, grads)
            return
        if with_graph:
            for weight, grad in grads.items():
                current.graphs.setdefault(weight, []).append(grad)
        passes.collectives.reduce_scatter(unit, mask, grads, direct=direct)


def _to_accumulate(passes: Passes, weight: ShardedWeight, grad: Tensor) -> Tensor:
    """This rank's own gradient, for a pipeline that adds it to `.grad` itself."""
    passes.gradients.defer(weight.unit, {})
    if weight.shard.grad is not None:
        unreduced.make(weight)  # So that adding to it needs no communication.
    return grad.to(weight.mesh.shard_device, weight.grad_dtype, copy=True).contiguous()


def _refuse_without_all_reduce(unit: Unit) -> None:
    is_waiting = any(unreduced.replica_shard_of(weight) is not None for weight in unit.weights)
    if is_waiting or not unit.grad_policy.all_reduce:
        raise RuntimeError(
            "autograd.grad gives the mean over all replicas, so it cannot be called under "
            "set_requires_all_reduce(False). Call it after a backward with True, or after the step."
        )


class OneWeight(Function):
    """One weight's own node, for a zero-bubble pipeline whose gradient sync is off.

    Such a schedule asks `autograd.grad` for each weight's gradient separately. Behind a shared
    `UnshardFunction`, each request would run the rest of the stage's backward again, and reduce.
    """

    @staticmethod
    def forward(
        ctx: Any, shard: Tensor, weight: ShardedWeight, tensor: list[Tensor], passes: Passes
    ) -> Tensor:
        ctx.weight, ctx.unit, ctx.passes = weight, weight.unit, passes
        return _data_of(tensor[0])

    @staticmethod
    @_private.opaque
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        weight, passes, result = ctx.weight, ctx.passes, None
        with _private.hidden():
            grad = _dense(weight, grad)
            ctx.unit.parallelism.check_gradients([(weight.spec, grad)])
            if _private.accumulates(ctx.next_functions[0][0]):
                passes.open_backward().accumulates = True
                passes.gradients.defer(ctx.unit, {weight: grad})
            else:
                result = unreduced.wrap(weight, _to_accumulate(passes, weight, grad))
        return result, None, None, None


def tie_in(
    passes: Passes, unit: Unit, tensors: list[Tensor], token: Callable[[], Tensor | None]
) -> tuple[Tensor, ...]:
    """The unit's unsharded weights, as outputs of autograd's nodes."""
    is_split = unit.grad_policy.splits_backward and _private.running_stage() is not None
    if not is_split or any(map(has_hooks, unit.weights)):
        return UnshardFunction.apply(token(), unit, tensors)
    pairs = zip(unit.weights, tensors, strict=True)
    return tuple(OneWeight.apply(weight.shard, weight, [each], passes) for weight, each in pairs)


class GradSink(Function):
    """Has the shards as inputs. Its node holds what the `UnshardFunction`s behind it share.

    `token_for` adds `accumulators` to the node: each weight's `AccumulateGrad`.
    """

    @staticmethod
    def forward(ctx: Any, passes: Passes, weights: list[ShardedWeight], *shards: Tensor) -> Tensor:
        ctx.passes, ctx.weights, ctx.unreduced = passes, weights, {}
        # Other ranks may use units that this one skips, and the model may be gone by backward.
        # A list frees them in the same order on all ranks, which wait for each other at each.
        ctx.units = units_of(weights)
        return torch.empty(0, device=passes.comm.device)

    @staticmethod
    @_private.opaque
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        with _private.no_torch_function():
            hooked = with_hooks(ctx.weights)
            is_captured = False in _private.accumulate_all(list(ctx.accumulators.values()))
        needs_results = torch.is_grad_enabled() or is_captured or bool(hooked)
        if not needs_results and not ctx.unreduced:
            return (None,) * (2 + len(ctx.weights))
        closed = ctx.passes.close_backward_early() if needs_results else None
        grads: list[Tensor | None] = []
        with _private.no_torch_function():
            for weight in ctx.weights:
                adapt_hooks(weight)
                grad = None
                if weight in ctx.unreduced:
                    grad = unreduced.wrap(weight, ctx.unreduced.pop(weight))
                elif closed is not None and weight in closed.results:
                    reduced = closed.results.pop(weight)
                    as_shard = _private.like(weight.shard, reduced)
                    grad = as_shard if closed.captures else for_autograd(weight, reduced)
                    if torch.is_grad_enabled():
                        grad = _MeanGrad.apply([grad], weight.shard, *closed.graphs.pop(weight, ()))
                grads.append(grad)
        return None, None, *grads


def token_for(passes: Passes, weights: list[ShardedWeight]) -> Tensor:
    token = GradSink.apply(passes, weights, *map(shard_of, weights))
    sink = token.grad_fn
    _private.run_last(sink)
    sink.accumulators = {w: leaf for w, (leaf, _) in zip(weights, sink.next_functions, strict=True)}
    return token


def accept_unreduced(sink: Any, weight: ShardedWeight) -> None:
    """A custom Function may give the shard an unsharded gradient. Wrap that as `Partial("avg")`."""
    gradients = sink.passes.gradients

    def before_accumulating(grads: tuple[Tensor | None]) -> tuple[Tensor] | None:
        (grad,) = grads
        if grad is None or (isinstance(grad, DTensor) and not unreduced.is_unreduced(grad)):
            return None
        gradients.defer(weight.unit, {})
        with _private.hidden():
            if weight.shard.grad is not None:
                unreduced.make(weight)
        return (grad if isinstance(grad, DTensor) else unreduced.wrap(weight, grad),)

    sink.accumulators[weight].register_prehook(before_accumulating)


def expect_outside_term(passes: Passes, weight: ShardedWeight) -> None:
    """Before a backward in which autograd itself adds to `.grad`, as for a penalty on the shard.

    During a pass, a gradient that is put off has another form on each rank. Adding to it would
    start a collective on some ranks only, so the pass closes first.
    """
    grad, policy = unreduced.grad_to_add_to(weight), weight.unit.grad_policy
    is_put_off = grad is not None and is_partial(grad)
    if not weight.shard.requires_grad or (
        policy.reduce_scatter and policy.all_reduce and not is_put_off
    ):
        return

    def before_accumulating(_: Any) -> None:
        passes.close_backward_early()

    node = accumulator_of(weight.shard)
    if _WAITS not in node.metadata:
        node.metadata[_WAITS] = node.register_prehook(before_accumulating)


class _MeanGrad(Function):
    """Under `create_graph`, makes a reduced gradient differentiable in this rank's own gradients.

    Its backward does not divide by the ranks, since the reduction that follows it does.
    """

    @staticmethod
    def forward(ctx: Any, mean: list[Tensor], shard: Tensor, *own: Tensor) -> Tensor:
        ctx.dtypes, ctx.weight = [grad.dtype for grad in own], weight_of(shard)
        return mean[0]

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        weight = ctx.weight
        unsharded = weight.spec.unsharded_part(grad.full_tensor())
        return None, None, *(unsharded.to(weight.mesh.comm.device, each) for each in ctx.dtypes)
