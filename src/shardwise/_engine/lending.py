"""Between shards and plain full tensors outside a pass, as in `gathered`."""

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._engine.gather import Gather, leaves
from shardwise._engine.unit import Weight
from shardwise._wire import pieces


def whole(weight: Weight) -> Tensor:
    """The full weight in the shard's dtype, in memory of its own. All ranks call this."""
    with _private.hidden():
        if weight.extension is not None:
            return _private.like(weight.shard, weight.local).full_tensor()
        (full,) = Gather([weight], weight.unit.runtime.link, exact=True).finish()
        for leaf in leaves(full):
            del leaf.untyped_storage().shardwise_origin  # type: ignore[attr-defined]
        return full


def lend(weight: Weight, full: Tensor) -> nn.Parameter:
    with _private.hidden():
        stand_in = nn.Parameter(full.data, weight.shard.requires_grad)
    vars(stand_in).update(vars(weight.shard))
    for slots, name in weight.own_slots():
        slots.store(name, stand_in)
    weight.stand_in = stand_in
    return stand_in


def forward_gradients(weight: Weight, stand_in: Tensor) -> None:
    """From now on, the stand-in's gradient goes to the shard, where it waits for a reduce."""

    def forward(parameter: Tensor) -> None:
        grad, parameter.grad = parameter.grad, None
        if grad is not None:
            with _private.hidden():
                weight.unit.runtime.passes.gradients.defer(weight.unit, {weight: grad})

    if stand_in.requires_grad:
        forward(stand_in)
        stand_in.register_post_accumulate_grad_hook(forward)


def take_back(weight: Weight) -> None:
    stand_in, weight.stand_in = weight.stand_in, None
    for slots, name in weight.slots:
        if stand_in is not None and slots.stored(name) is stand_in:
            slots.store(name, weight.shard)


def shard_of(weight: Weight, full: Tensor) -> DTensor:
    """A copy of this rank's part of a tensor that has the weight's shape."""
    link = weight.unit.runtime.link
    return _private.like(weight.shard, pieces.cut(full, weight.split, link.rank, link.device))
