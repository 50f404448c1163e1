"""From what a user passes to the engine's own objects."""

from collections.abc import Iterable

from torch import nn

from shardwise._engine.runtime import Runtime, runtime_of
from shardwise._modules import late_parameters, module_state, parameter_table
from shardwise._weights.unit import ShardedWeight, Unit


def catch_up(model: nn.Module) -> None:
    """Shard what the model has gained, unless that has to wait."""
    state = module_state.find(model)
    if state is not None and not state.runtime.calls:
        late_parameters.adopt_new_parameters(model)


def sharded_units(model: nn.Module, caller: str) -> list[Unit]:
    if not isinstance(model, nn.Module):
        raise ValueError(f"{caller}() takes an nn.Module, and got a {type(model).__name__}.")
    catch_up(model)
    units = module_state.units_under(model)
    if not units and module_state.find(model) is None:
        raise ValueError(
            f"{caller}() needs a sharded model, and this {type(model).__name__} is not one. "
            "Call shardwise.shard(model) first. One from shardwise.xla has no use for it."
        )
    return units


def weights_under(model: nn.Module, caller: str) -> list[ShardedWeight]:
    sharded_units(model, caller)
    weights = (
        each for module in model.modules() for each in parameter_table.weights_of(module).values()
    )
    return list(dict.fromkeys(weights))


def runtimes_of(units: Iterable[Unit]) -> list[Runtime]:
    return list(dict.fromkeys(runtime_of(unit) for unit in units))
