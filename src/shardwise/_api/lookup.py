"""From what a user passes to the engine's own objects."""

import zlib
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


def is_called_alone(model: nn.Module, *call: object) -> bool:
    """For a function that all ranks may call, or just one: whether some others turn out not to.

    `call` is its name and its folder, which tell it from a later call that the others are at.
    """
    units = module_state.units_under(model)
    runtime = max(runtimes_of(units), key=lambda each: each.comm.ranks, default=None)
    if runtime is None or not runtime.allows_lone_reads:
        return False
    words = [*map(str, call), *(unit.id for unit in units if runtime_of(unit) is runtime)]
    with runtime.comm.thread.held():
        return not runtime.lone.all_read(zlib.crc32(repr(words).encode()), is_patient=True)
