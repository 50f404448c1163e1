"""What `module.weight` gives: the shard at rest, the full weight while the model computes."""

import copy
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._engine.lazy import current
from shardwise._modules import functional_call, module_state
from shardwise._transforms.precision import master_weights
from shardwise._weights.unit import ParameterTable, ShardedWeight, weight_of
from shardwise._weights.unsharded import UnshardedWeight


class LiveSlots(ParameterTable):
    statistics: dict[str, Any] | None = None
    """The buffers of a norm with running statistics, which follow its weights to fp32."""

    def __deepcopy__(self, memo: dict[int, Any]) -> ParameterTable:
        new = super().__deepcopy__(memo)
        vars(new)["statistics"] = copy.deepcopy(self.statistics, memo)
        return new

    def __getitem__(self, name: str) -> Any:
        value, weight = dict.__getitem__(self, name), self.weights.get(name)
        if weight is None or not weight.unit.runtime.gives_full or value is None:
            return value
        if value is not weight.shard and value is not weight.unsharded_param:
            other = weight_of(value)
            if other is None:
                if isinstance(value, DTensor) and value.device_mesh == weight.mesh.tensor_mesh:
                    return value
                full = value
                if functional_call.is_foreign(value):
                    full = functional_call.gather(value).to(weight.mesh.comm.device)
                full = full.to(weight.dtype) if full.dtype == weight.local.dtype else full
                return weight.for_model(full, is_whole=True)
            weight = other
        return weight.unit.runtime.read(weight)

    def __setitem__(self, name: str, value: Any) -> None:
        self.store(name, at_rest(value))


def at_rest(value: Any) -> Any:
    """The shard, for anything that stands for one."""
    return value.weight.shard if isinstance(value, UnshardedWeight) else current(value)


def place(weight: ShardedWeight, module: nn.Module, name: str) -> None:
    slots = _private.parameters_of(module)
    if not isinstance(slots, LiveSlots):
        slots = LiveSlots(slots)
        slots.fresh = module_state.of(module).fresh
        _private.set_parameters_of(module, slots)
        if isinstance(module, _private.RunningStatsNorm) and module.running_mean is not None:
            slots.statistics = _private.buffers_of(module)
        if module_state.of(module).precision.has_master_weights:
            master_weights.attach(module)
    slots.store(name, weight.shard)
    slots.weights[name] = weight
    weight.slots.append((slots, name))
