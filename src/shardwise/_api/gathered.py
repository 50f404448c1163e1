"""`gathered`."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from shardwise import _private
from shardwise._api.lookup import runtimes_of, weights_under
from shardwise._eager import user_holds
from shardwise._engine.runtime import Runtime, runtime_of
from shardwise._modules import late_parameters, module_state
from shardwise._setup.same_model import same_weights, together
from shardwise._spec.dims import EXPERT
from shardwise._weights.parallelism import Parallelism
from shardwise._weights.unit import ShardedWeight, WeightState
from shardwise._weights.write_back import merged, write_back


@contextlib.contextmanager
def gathered(model: nn.Module, writeback: bool | None = None) -> Iterator[None]:
    """Give a model, or any submodule, plain full weights in the shards' dtype.

        with shardwise.gathered(model.head, writeback=True), torch.no_grad():
            nn.init.orthogonal_(model.head.weight)

    Every rank enters and leaves. Inside, a rank may call that module alone.

    `writeback=True` keeps edits: each element takes its value from the first rank that changed it.
    `False` discards them. By default an edit raises on leaving, so that none is lost unnoticed.
    """
    weights = weights_under(model, "gathered")
    with contextlib.ExitStack() as stack:
        for runtime in runtimes_of(weight.unit for weight in weights):
            # While the model computes, its weights are unsharded already.
            if not runtime.computing:
                own = [weight for weight in weights if runtime_of(weight) is runtime]
                stack.enter_context(_holding(runtime, own, writeback=writeback))
                for parallelism, root in _entire_models_in(model).items():
                    stack.enter_context(parallelism.suspended(root))
        yield


def _entire_models_in(model: nn.Module) -> dict[Parallelism, nn.Module]:
    """A part of a model stays model-parallel, since the rest hands it split activations."""
    inside = set(model.modules())
    sharded = (each for each in model.modules() if module_state.find(each) is not None)
    roots = {module_state.of(each).parallelism: module_state.root_of(each) for each in sharded}
    return {parallelism: root for parallelism, root in roots.items() if root in inside}


@contextlib.contextmanager
def _holding(
    runtime: Runtime, weights: list[ShardedWeight], *, writeback: bool | None
) -> Iterator[None]:
    phase = f"gathered(writeback={writeback})"
    same_weights(runtime, phase, weights)
    for weight in weights:
        user_holds.reshard(weight.unit)
    held: dict[ShardedWeight, Tensor] = {}
    # An enclosing `gathered` may hold some of them already.
    outer = {each: each.unsharded_param for each in weights if each.unsharded_param is not None}
    before = {each: outer[each].detach().clone() for each in outer if writeback is False}
    try:
        for weight in (each for each in weights if each.state is WeightState.SHARDED):
            held[weight] = user_holds.hold(weight, user_holds.full_weight(weight), WeightState.FULL)
        with together(runtime, f"the end of {phase}") as vote:
            yield
            for weight in (each for each in held if writeback is None and each.is_edited()):
                raise RuntimeError(
                    f"{weight.name} was modified inside shardwise.gathered(), which holds a copy. "
                    "Pass writeback=True to keep such edits, or writeback=False to discard them."
                )
            vote.union["grads"] = any(
                user_holds.own_grad(each) is not None for each in held.values()
            )
        reshaped = {w: full.detach() for w, full in held.items() if full.shape != w.shape}
        if reshaped and not writeback:
            raise RuntimeError(
                f"{next(iter(reshaped)).name} changed its shape inside gathered(). "
                "Pass writeback=True."
            )
        for weight in (each for each in weights if writeback and each not in reshaped):
            _keep_edits(weight)
            if weight in outer:  # Else other ranks' old values would count as edits later.
                outer[weight].data.copy_(user_holds.full_weight(weight))
                user_holds.watch_for_edits(weight)
        kept = {weight: full for weight, full in held.items() if weight not in reshaped}
        dtypes = {weight: full.dtype for weight, full in kept.items() if writeback}
        for weight, full in kept.items():
            if vote.union["grads"]:
                _share_gradient(weight, full)
            user_holds.forward_gradients(weight, full)
    finally:
        for weight, values in before.items():
            outer[weight].data.copy_(values)
        for weight in held:
            user_holds.release(weight)
    for weight, full in reshaped.items():
        late_parameters.replace(weight, full)
    if vote.union["grads"]:
        runtime.passes.flush(f"the end of {phase}")
    _keep_dtypes(dtypes)
    runtime.lone.holdings.note_write()


def _keep_edits(weight: ShardedWeight) -> None:
    """Also those that only some ranks of a model-parallel axis have made."""
    assert weight.unsharded_param is not None
    runtime_of(weight).invalidate(weight.unit)
    with _private.hidden():
        full = weight.unsharded_param.detach()
        for axis in (each for each in weight.mesh.model_axes if each.ranks > 1):
            copies = axis.stacked(full, f"the edits to {weight.name}")
            full = merged(copies, user_holds.full_weight(weight))
        write_back(weight, weight.spec.unsharded_part(full).contiguous(), weight.local.dtype)


def _keep_dtypes(dtypes: Mapping[ShardedWeight, torch.dtype]) -> None:
    """As after `model.bfloat16()`."""
    for weight, dtype in dtypes.items():
        if dtype != weight.local.dtype:
            for each in (weight.shard, weight.shard.grad):
                if each is not None:
                    each.data = each.data.to(dtype)


def _share_gradient(weight: ShardedWeight, full: Tensor) -> None:
    """The ranks of a model-parallel axis count as one. Any may have run a backward alone."""
    what = f"the gradients of {weight.name}"
    for axis in (each for each in weight.mesh.model_axes if each.ranks > 1):
        grad = user_holds.own_grad(full)
        with _private.hidden():
            count = int(axis.stacked(torch.tensor([grad is not None], device="cpu"), what).sum())
            if count and axis is weight.mesh.axes.get(EXPERT):
                count = axis.ranks  # Those ranks have different batches.
            if count:
                own = torch.zeros_like(full) if grad is None else grad.to_dense()
                user_holds.set_own_grad(full, axis.stacked(own, what).sum(0) / count)
