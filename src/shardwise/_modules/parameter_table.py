"""What `module.weight` returns: the shard at rest, and the unsharded weight in a forward."""

import copy
from threading import get_ident
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._engine.runtime import Runtime, runtime_of
from shardwise._weights import dtensors
from shardwise._weights.unit import ShardedWeight, weight_of
from shardwise._weights.unsharded import at_rest


def refuse_pickling(*_: object) -> NoReturn:
    raise RuntimeError(
        "A sharded model cannot be pickled: each rank holds only a part of it. "
        "Use shardwise.save, shardwise.export or shardwise.full_state_dict instead."
    )


class ParameterTable(dict[str, Any]):
    """Takes the place of a module's `_parameters`, and owns the weights behind them.

    It always stores the registered parameters. Only a lookup by name, which is what `module.weight`
    does, can return something else. So a forward swaps nothing, and has nothing to undo.
    """

    __reduce_ex__ = refuse_pickling

    def __init__(self, parameters: dict[str, Any], runtime: Runtime, new_names: set[str]) -> None:
        super().__init__(parameters)
        self._runtime, self.new_names = runtime, new_names
        self.weights: dict[str, ShardedWeight] = {}
        self.statistics: dict[str, Any] | None = None
        """The buffers of a norm with running statistics, which follow its weights to fp32."""

    def __getitem__(self, name: str) -> Any:
        value, weight = dict.__getitem__(self, name), self.weights.get(name)
        if weight is None or value is None:
            return value
        runtime, unit = self._runtime, weight.unit_ref()
        # Nearly every read in a forward finds its unit unsharded already.
        if (
            unit is not None
            and (ready := unit.unsharded and unit.unsharded.for_modules)
            and runtime.computing_thread == get_ident()
            and runtime.passes.current is not None
            and value is weight.shard
            and weight.unsharded_param is None
        ):
            return ready[weight.index]
        if not runtime.gives_unsharded:
            return value
        if value is weight.shard or value is weight.unsharded_param:
            return runtime.read(weight)
        other = weight_of(value)
        return _in_place_of(weight, value) if other is None else runtime_of(other).read(other)

    def __setitem__(self, name: str, value: Any) -> None:
        dict.__setitem__(self, name, at_rest(value))

    def __deepcopy__(self, memo: dict[int, Any]) -> "ParameterTable":
        new = memo[id(self)] = ParameterTable(
            {}, self._runtime, copy.deepcopy(self.new_names, memo)
        )
        new.weights, new.statistics = copy.deepcopy((self.weights, self.statistics), memo)
        for name, value in self.items():
            held = self.weights[name].unsharded_param if name in self.weights else None
            is_held = held is not None and value is held
            new[name] = new.weights[name].shard if is_held else copy.deepcopy(value, memo)
        return new


def _in_place_of(weight: ShardedWeight, value: Tensor) -> Tensor:
    """Treat a tensor that `functional_call` has put into the table as the weight would be."""
    if isinstance(value, DTensor) and value.device_mesh == weight.mesh.model_mesh:
        return value
    if dtensors.is_dtensor(value):
        value = dtensors.full_tensor(value).to(weight.mesh.comm.device)
    value = value.to(weight.dtype) if value.dtype == weight.local.dtype else value
    if weight.unit.parallelism.wraps(weight.spec):
        return weight.unit.parallelism.full_to_module(weight.spec, value)
    return value


def weights_of(module: nn.Module) -> dict[str, ShardedWeight]:
    """The module's own, by name."""
    table = _private.parameters_of(module)
    return table.weights if isinstance(table, ParameterTable) else {}


def register(weight: ShardedWeight, module: nn.Module, name: str, new_names: set[str]) -> None:
    """Make the weight's shard a parameter of the module."""
    table = _private.parameters_of(module)
    if not isinstance(table, ParameterTable):
        table = ParameterTable(table, runtime_of(weight), new_names)
        _private.set_parameters_of(module, table)
        if isinstance(module, _private.RunningStatsNorm) and module.running_mean is not None:
            table.statistics = _private.buffers_of(module)
    table[name], table.weights[name] = weight.shard, weight
    weight.places.add(table, name)
