"""Between shards and plain full tensors outside a pass, as in `gathered`."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._engine.all_gather import AllGather
from shardwise._engine.stand_in import StandIn, own_grad, set_own_grad
from shardwise._spec import pieces
from shardwise._weights.origins import leaves
from shardwise._weights.unit import ShardedWeight

_REQUIRED_GRAD = "shardwise_required_grad"


def whole(weight: ShardedWeight) -> Tensor:
    """The whole weight in the shard's dtype, in memory of its own. All ranks call this."""
    weight.check_drift()
    with _private.hidden():
        if weight.extension is not None:
            return _private.like(weight.shard, weight.local).full_tensor()
        (full,) = AllGather([weight], exact=True).finish()
        for leaf in leaves(full):
            del leaf.untyped_storage().shardwise_origin  # type: ignore[attr-defined]
        if weight.unit.settings.host is not None:
            weight.unit.settings.host.finish_uploads()
        if weight.cut is not None and weight.cut.dim is not None:
            full = _private.waited(weight.mesh.spread(full, weight.cut, weight.shape).full_tensor())
        return full.contiguous()


def lend(weight: ShardedWeight, full: Tensor) -> nn.Parameter:
    with _private.hidden():
        stand_in = nn.Parameter(full.data, weight.shard.requires_grad)
    StandIn.dress(stand_in, weight)
    vars(stand_in)[_REQUIRED_GRAD] = stand_in.requires_grad
    for slots, name in weight.own_slots():
        slots.store(name, stand_in)
    weight.unsharded_param = stand_in
    return stand_in


def share_gradient(weight: ShardedWeight, stand_in: Tensor) -> None:
    """The ranks of the tensor axis count as one, of which any may have run the backward alone."""
    axis, what, grad = weight.mesh.tensor, f"the gradients of {weight.name}", own_grad(stand_in)
    if axis.ranks > 1:
        with _private.hidden():
            count = int(axis.stacked(torch.tensor([grad is not None], device="cpu"), what).sum())
            if count:
                own = torch.zeros_like(stand_in) if grad is None else grad.to_dense()
                set_own_grad(stand_in, axis.stacked(own, what).sum(0) / count)


def forward_gradients(weight: ShardedWeight, stand_in: Tensor) -> None:
    """From now on, the stand-in's gradient goes to the shard, where it waits for a reduce."""

    def forward(parameter: Tensor) -> None:
        grad = own_grad(parameter)
        set_own_grad(parameter, None)
        if grad is not None:
            with _private.hidden():
                part = _part_of_gradient(weight, grad)
                weight.unit.runtime.passes.gradients.defer(weight.unit, {weight: part})

    if stand_in.requires_grad:
        forward(stand_in)
        Tensor.register_post_accumulate_grad_hook(stand_in, forward)


def _part_of_gradient(weight: ShardedWeight, grad: Tensor) -> Tensor:
    if not isinstance(grad, DTensor):
        return weight.mesh.part_of(grad, weight.cut)
    placement = weight.shard.placements[-2]
    return _private.waited(_private.local(grad.redistribute(placements=[placement])))


def take_back(weight: ShardedWeight) -> None:
    """Put the shard back, with any change to `requires_grad`."""
    stand_in, weight.unsharded_param = weight.unsharded_param, None
    if stand_in is None:
        return
    for slots, name in weight.slots:
        if slots.stored(name) is stand_in:
            slots.store(name, weight.shard)
    if stand_in.requires_grad != vars(stand_in).pop(_REQUIRED_GRAD):
        weight.shard.requires_grad = stand_in.requires_grad
    if isinstance(stand_in, StandIn):
        stand_in.retire()


def shard_of(weight: ShardedWeight, whole: Tensor) -> DTensor:
    """A copy of this rank's part of a tensor that has the weight's shape."""
    mesh, host = weight.mesh, weight.unit.settings.host
    own = pieces.cut(mesh.part_of(whole, weight.cut), weight.split, mesh.shard.rank, weight.home)
    return _private.like(weight.shard, own if host is None else host.holding(own))
