"""`load_state_dict` of plain tensors, or of DTensors on another mesh: each rank takes its part."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._eager import alone, assignment
from shardwise._engine.runtime import runtime_of
from shardwise._modules import parameter_table
from shardwise._weights import aliases
from shardwise._weights.shard_tensor import lineage_of
from shardwise._weights.unit import ShardedWeight

_SAMPLES = 64


def before_load(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    for name, weight in parameter_table.weights_of(module).items():
        value: Any = state.get(prefix + name)
        if _private.parameters_of(module).get(name) is not weight.shard or not isinstance(
            value, Tensor
        ):
            continue
        if value.shape != weight.shape:
            continue  # Torch reports that.
        assignment.check_owner(value)
        alone.before_writing([weight.shard], "load_state_dict")
        runtime_of(weight).invalidate(weight.unit)
        if isinstance(value, DTensor) and value.device_mesh.size() == 1:
            value = value.to_local()
        if isinstance(value, DTensor) and value.device_mesh != weight.shard.device_mesh:
            value = cast(DTensor, value.detach()).full_tensor()
        if not isinstance(value, DTensor):
            _note_values(weight, value)
            value = weight.shard_of(value)
        if metadata.get("assign_to_params_buffers"):
            own = value.detach().redistribute(placements=weight.shard.placements)
            weight.rebind(cast(DTensor, nn.Parameter(own, weight.shard.requires_grad)))
            value = weight.shard
        state[prefix + name] = value


def _note_values(weight: ShardedWeight, full: Tensor) -> None:
    """So that the ranks notice if they have loaded different files."""
    if type(full) in (Tensor, nn.Parameter) and full.layout == torch.strided and not full.is_meta:
        with _private.hidden():
            lineage_of(weight.shard).note(aliases.checksum(aliases.sample(full, _SAMPLES)))
