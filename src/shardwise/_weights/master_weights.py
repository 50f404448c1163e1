"""Promoting a 16-bit shard to fp32, so that small updates are not rounded away.

A promotion keeps the values and the parameter object, and needs no communication. The ranks must
still agree on each shard's dtype before they reduce its gradient, and a rank in `join` runs no
forward of its own. So each agreement carries the promotions since the last, and all ranks follow.
"""

import gc
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise import _private
from shardwise._options import HALF_DTYPES
from shardwise._weights.shard_tensor import ShardTensor, has_lineage, lineage_of
from shardwise._weights.unit import ShardedWeight, Unit, weight_of

PROMOTED_FROM = "shardwise_promoted_from"
"""The attribute in which a promoted parameter keeps its earlier dtype."""

_plain: Any = Tensor
_unannounced: "weakref.WeakSet[ShardedWeight]" = weakref.WeakSet()
_aliased: "weakref.WeakSet[ShardedWeight]" = weakref.WeakSet()
_promotions = 0


def promotions() -> int:
    """How many the process has made."""
    return _promotions


def note_promotion(parameter: Tensor) -> None:
    """Call this just before the parameter's dtype changes."""
    global _promotions
    _promotions += 1
    vars(parameter)[PROMOTED_FROM] = parameter.dtype


def lacks_master(weight: ShardedWeight) -> bool:
    """Whether it would be promoted if it trained."""
    return weight.local.dtype in HALF_DTYPES and weight.spec.has_master


def promote(weight: ShardedWeight) -> None:
    """With its gradient. Nothing happens to a shard that has more than 16 bits."""
    if weight.local.dtype not in HALF_DTYPES:
        return
    shard, computed = weight.shard, weight.dtype
    with _private.hidden():
        note_promotion(shard)
        _set_local(shard, weight.mesh.for_storage(weight.local.float()))
        if (grad := shard.grad) is not None:
            _set_local(grad, _private.local(grad).to(weight.grad_dtype))
    _unannounced.add(weight)
    if lineage_of(shard).weight is not None:
        _aliased.add(weight)
    if weight.dtype != computed:
        weight.unit.set_unsharded(None)
    for table, _ in weight.places:
        # A norm's kernel wants its weight, bias and running statistics in one dtype.
        if table.statistics is not None:
            promote_statistics(table.statistics)
            for other in table.weights.values():
                promote(other)


def promote_statistics(buffers: Mapping[str, Tensor | None]) -> None:
    with _private.hidden():
        for buffer in buffers.values():
            if buffer is not None and buffer.dtype in HALF_DTYPES:
                buffer.data = buffer.data.to(torch.float32)


def _set_local(tensor: Tensor, local: Tensor) -> None:
    values = _private.like(tensor, local)
    _plain.data.__set__(tensor, values)
    _private.replace_local(tensor, values)


def propose(units: Mapping[int, Unit]) -> dict[Any, int]:
    """This rank's part of a vote: for each unit, a bit for each weight that it has promoted."""
    masks: dict[Any, int] = {}
    for weight in _unannounced or ():
        if not weight.is_orphan and units.get(weight.unit_id) is weight.unit:
            key = ("promoted", weight.unit_id)
            masks[key] = masks.get(key, 0) | 1 << weight.index
    return masks


def follow(union: Mapping[Any, int], units: Mapping[int, Unit]) -> None:
    """Promote what any rank has."""
    promoted = []
    for key, mask in union.items():
        if key[0] == "promoted" and key[1] in units:
            promoted += units[key[1]].selected(mask)
    for weight in promoted:
        promote(weight)
    for weight in promoted:
        _unannounced.discard(weight)
    rebind_aliases()


def rebind_aliases() -> None:
    """`p.data` or a state dict from before a promotion would keep the old memory and values.

    Searching for them once is cheaper than recording each alias that an optimizer ever takes.
    """
    if not _aliased:
        return
    by_lineage = {id(lineage_of(weight.shard)): weight for weight in _aliased}
    _aliased.clear()
    with _private.hidden():
        for each in gc.get_objects():
            if type(each) is not ShardTensor or not has_lineage(each) or weight_of(each):
                continue
            weight = by_lineage.get(id(lineage_of(each)))
            if weight is not None and each.dtype in HALF_DTYPES:
                _set_local(each, weight.local.detach())
