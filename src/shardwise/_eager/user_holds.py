"""Holding weights unsharded outside a pass, for `FSDPModule.unshard()` and `shardwise.gathered()`.

`hold` registers a plain parameter in the shard's place, and `release` puts the shard back. Nothing
else changes a weight's `WeightState`. Whoever takes a hold decides what becomes of edits.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._engine.all_gather import AllGather
from shardwise._engine.runtime import runtime_of
from shardwise._weights import aliases, replaced
from shardwise._weights.origins import leaves
from shardwise._weights.shard_tensor import lineage_of, tags_of
from shardwise._weights.unit import Hold, ShardedWeight, Unit, WeightState
from shardwise._weights.write_back import low_precision_edit

_plain: Any = Tensor
_WEIGHT, _REQUIRED_GRAD = "shardwise_weight", "shardwise_required_grad"

_pending: "weakref.WeakKeyDictionary[Unit, tuple[AllGather, weakref.finalize]]" = (
    weakref.WeakKeyDictionary()
)
"""What `unshard(async_op=True)` has started, and what waits for it if the model is dropped."""


class GatheredParameter(nn.Parameter):
    """Its values are a copy. Its hooks, and the gradient that it had before, are the shard's."""

    @property
    def weight(self) -> ShardedWeight:
        return vars(self)[_WEIGHT]

    @property
    def grad(self) -> Tensor | None:
        own, earlier = own_grad(self), self.weight.shard.grad
        if own is not None and earlier is not None:
            raise RuntimeError(
                f"{self.weight.name} has one gradient from before shardwise.gathered() and one "
                "from inside it, which are added up on leaving. Use its .grad after that."
            )
        return earlier if own is None else own

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        is_sharded = isinstance(value, DTensor)
        self.weight.shard.grad = value if is_sharded else None
        set_own_grad(self, None if is_sharded else value)

    def register_hook(self, hook: Any) -> Any:
        return self.weight.shard.register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        return self.weight.shard.register_post_accumulate_grad_hook(hook)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.detach().clone(), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)


def own_grad(held: Tensor) -> Tensor | None:
    """What this rank's backwards have accumulated into a held parameter itself."""
    with _private.no_torch_function():
        return _plain.grad.__get__(held)


def set_own_grad(held: Tensor, grad: Tensor | None) -> None:
    with _private.no_torch_function():
        _plain.grad.__set__(held, grad)


def hold(weight: ShardedWeight, values: Tensor, state: WeightState) -> Tensor:
    """Register a parameter with these values under all the weight's names, and return it."""
    with _private.hidden():
        # For a tensor subclass, this returns an instance of that class.
        held = GatheredParameter(_plain.data.__get__(values), weight.shard.requires_grad)
    vars(held).update(tags_of(weight.shard))
    vars(held)[_REQUIRED_GRAD] = held.requires_grad
    if isinstance(held, GatheredParameter):
        vars(held)[_WEIGHT] = weight
    weight.places.replace(weight.shard, held)
    weight.state, weight.unsharded_param = state, held
    watch_for_edits(weight)
    return held


def watch_for_edits(weight: ShardedWeight) -> None:
    """From now on. Values show any edit, but `unshard()` must not wait for the device."""
    held = weight.unsharded_param
    assert held is not None
    if weight.state is WeightState.FULL:
        before = aliases.checksum(held)
        weight.is_edited = lambda: aliases.checksum(held) != before
        return
    address = leaves(held)[0].data_ptr()

    def is_edited() -> bool:
        values = leaves(held)[0]
        if _private.version(held) or values.data_ptr() != address:
            return True
        return weight.has_aliases and aliases.is_edited(values)

    weight.is_edited = is_edited


def release(weight: ShardedWeight) -> None:
    """Put the shard back, with any change to `requires_grad`."""
    held, weight.unsharded_param, weight.state = weight.unsharded_param, None, WeightState.SHARDED
    if held is None:
        return
    weight.is_edited = bool
    weight.places.replace(held, weight.shard)
    if held.requires_grad != vars(held).pop(_REQUIRED_GRAD):
        weight.shard.requires_grad = held.requires_grad
    if isinstance(held, GatheredParameter):  # An optimizer may have kept it.
        del vars(held)[_WEIGHT]
        replaced.redirect(held, weight)


def forward_gradients(weight: ShardedWeight, held: Tensor) -> None:
    """From now on, the held parameter's gradient goes to the shard, as an unreduced one."""
    if held.requires_grad:
        _forward_gradient(weight, held)
        Tensor.register_post_accumulate_grad_hook(
            held, functools.partial(_forward_gradient, weight)
        )


def _forward_gradient(weight: ShardedWeight, held: Tensor) -> None:
    grad = own_grad(held)
    set_own_grad(held, None)
    if grad is None or weight.is_orphan:
        return
    with _private.hidden():
        if isinstance(grad, DTensor):
            placements = [each.placement for each in weight.spec.model_splits]
            grad = _private.waited(_private.local(grad.redistribute(placements=placements)))
        else:
            grad = weight.spec.unsharded_part(grad)
        runtime_of(weight).passes.gradients.defer(weight.unit, {weight: grad})


def full_weight(weight: ShardedWeight) -> Tensor:
    """The full weight in the shard's dtype, in memory of its own. All ranks call this."""
    weight.check_drift()
    with _private.hidden():
        if _private.is_wrapper_subclass(weight.local):
            return _private.like(weight.shard, weight.local).full_tensor()
        (values,) = AllGather([weight], exact=True).finish()
        if weight.mesh.offloader is not None:
            weight.mesh.offloader.finish_uploads()
        if any(each.dim is not None for each in weight.spec.model_splits):
            values = _private.waited(weight.on_model_mesh(values).full_tensor())
        return values.contiguous()


# FSDPModule.unshard() and reshard()


def start_unshard(unit: Unit) -> None:
    """All ranks call this, outside any pass."""
    if unit.weights[0].state is not WeightState.FULL:
        reshard(unit)
        with _private.hidden():
            all_gather = AllGather(unit.weights)
        _pending[unit] = all_gather, weakref.finalize(unit, all_gather.abandon)


def finish_unshard(unit: Unit) -> None:
    if unit not in _pending:
        return
    all_gather, finalizer = _pending.pop(unit)
    finalizer.detach()
    with _private.hidden():
        tensors = all_gather.finish()
    runtime_of(unit).passes.cache.put(unit, tensors).is_validated = False
    unit.holds[Hold.NEXT_FORWARD] = 1
    aliases.watchers.add(id(unit))
    for weight, values in zip(unit.weights, tensors, strict=True):
        splits = weight.spec.model_splits
        if splits and not any(each.sums_gradient for each in splits):
            values = weight.on_model_mesh(values)
        forward_gradients(weight, hold(weight, values, WeightState.UNSHARDED))


def reshard(unit: Unit) -> None:
    """End an `unshard()`, and keep any edits. Without edits, the next forward reuses the copy."""
    if _pending:
        finish_unshard(unit)
    if unit.weights[0].state is not WeightState.UNSHARDED:
        return
    aliases.watchers.discard(id(unit))
    held = {each: each.unsharded_param for each in unit.weights if each.unsharded_param is not None}
    edited = {each: leaves(held[each])[0].detach() for each in held if each.is_edited()}
    for weight, parameter in held.items():
        _forward_gradient(weight, parameter)  # One that the user has assigned.
        release(weight)
    if edited:
        runtime_of(unit).invalidate(unit)
    for weight, values in edited.items():
        _keep_own_part(weight, values)
        runtime_of(unit).lone.holdings.note_write()


def _keep_own_part(weight: ShardedWeight, values: Tensor) -> None:
    """Without communication. If only some ranks have made the edit, the lineages will tell."""
    if weight.is_cast_down:
        raise low_precision_edit(weight)
    if not weight.spec.codec.is_transparent or values.shape != weight.split.shape:
        raise RuntimeError(
            f"The edit to {weight.name} after unshard() cannot be kept. Make it inside "
            "shardwise.gathered(module, writeback=True)."
        )
    with _private.hidden():
        weight.local.copy_(weight.spec.shard_part(values))
    torch.autograd.graph.increment_version(weight.shard)
    lineage_of(weight.shard).note()
