"""Units that the user has gathered ahead of their forward, with `FSDPModule.unshard`."""

import torch
from torch import Tensor

from shardwise import _private
from shardwise._engine import lending
from shardwise._engine.all_gather import AllGather
from shardwise._engine.cache import UnshardedCache
from shardwise._spec import pieces
from shardwise._weights import aliases
from shardwise._weights.origins import leaves
from shardwise._weights.shard_tensor import lineage_of
from shardwise._weights.unit import ShardedWeight, Unit
from shardwise._weights.write_back import low_precision_edit


class Unsharded:
    def __init__(self, cache: UnshardedCache) -> None:
        self._cache = cache
        self._units: dict[Unit, AllGather | None] = {}
        self._addresses: dict[ShardedWeight, int] = {}
        """Of the full parameters' memory, which `.data =` changes."""

    def __contains__(self, unit: Unit) -> bool:
        return unit in self._units

    def start(self, unit: Unit) -> None:
        """All ranks call this, outside any pass."""
        if unit.weights[0].unsharded_param is not None and unit not in self._units:
            return  # Inside `gathered`.
        self.end(unit)
        with _private.hidden():
            self._units[unit] = AllGather(unit.weights)

    def finish(self, unit: Unit) -> None:
        gather = self._units.get(unit)
        if gather is not None:
            self._units[unit] = None
            with _private.hidden():
                fulls = gather.finish()
            self._cache.keep(unit, fulls)
            aliases.watchers.add(self)
            for weight, full in zip(unit.weights, fulls, strict=True):
                if weight.cut is not None and not weight.cut.is_summed:
                    full = weight.mesh.spread(full, weight.cut, weight.shape)
                lending.forward_gradients(weight, lending.lend(weight, full))
                self._addresses[weight] = _values_of(weight).data_ptr()

    def end(self, unit: Unit) -> None:
        """Put the shards back. The gathered weights stay for the next forward."""
        if unit in self._units:
            self.finish(unit)
            del self._units[unit]
            if not self._units:
                aliases.watchers.discard(self)
            edited = {
                each: _values_of(each).detach() for each in unit.weights if self._is_edited(each)
            }
            for weight in unit.weights:
                lending.take_back(weight)
            if edited:
                self._cache.drop(unit)
            for weight, full in edited.items():
                _keep_own_part(weight, full)

    def _is_edited(self, weight: ShardedWeight) -> bool:
        address = self._addresses.pop(weight, None)
        if weight.unsharded_param is None:
            return False
        full = _values_of(weight)
        if _private.version(weight.unsharded_param) or full.data_ptr() != address:
            return True
        return weight.has_aliases and aliases.is_edited(full)


def _values_of(weight: ShardedWeight) -> Tensor:
    full = weight.unsharded_param
    assert full is not None
    return leaves(full)[0] if _private.is_wrapper_subclass(full) else full


def _keep_own_part(weight: ShardedWeight, full: Tensor) -> None:
    """Without communication. If only some ranks have made the edit, the lineages will tell."""
    if weight.is_cast_down:
        raise low_precision_edit(weight)
    if weight.is_rounded or weight.extension or full.shape != weight.split.shape:
        raise RuntimeError(
            f"The edit to {weight.name} after unshard() cannot be kept. Make it inside "
            "shardwise.gathered(module, writeback=True)."
        )
    with _private.hidden():
        weight.local.copy_(pieces.own_part(full, weight.split, weight.mesh.shard.rank))
    torch.autograd.graph.increment_version(weight.shard)
    lineage_of(weight.shard).note()
