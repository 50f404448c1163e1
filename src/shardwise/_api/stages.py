"""The ranks of all stages of a pipeline, for the functions that cover the entire model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from shardwise._comm.communicator import Axis, ModelAxis
from shardwise._engine.runtime import Runtime
from shardwise._hooks import pipelines
from shardwise._setup import world
from shardwise._weights.unit import Unit


class Pipeline(NamedTuple):
    runtime: Runtime
    """Of all ranks of all stages."""
    axis: Axis
    """This rank, and those at the same place in the other stages."""
    leaders: list[int]
    """The first of the ranks that share each part of the model, by its index in `runtime`."""


def pipeline_of(units: Sequence[Unit], *, searches: bool) -> Pipeline | None:
    """All ranks of all stages call this."""
    group = pipelines.group_of(units, searches=searches)
    if group is None:
        return None
    mesh = max((unit.mesh for unit in units), key=lambda each: each.comm.ranks)
    line, me = dist.get_process_group_ranks(group), dist.get_rank()
    ranks = sorted({own + other - me for own in mesh.comm.members for other in line})
    if (
        len(ranks) != len(line) * mesh.comm.ranks
        or ranks[0] < 0
        or ranks[-1] >= dist.get_world_size()
    ):
        raise ValueError(
            f"This stage is sharded over the ranks {mesh.comm.members!s:.80}, and its pipeline "
            f'over {line!s:.80}. Take both from one mesh, as mesh["dp"] and mesh["pp"].'
        )
    runtime = world.runtime_on(group, mesh.comm.device.type, ranks)
    leaders = [ranks.index(min(mesh.comm.members) + other - me) for other in line]
    return Pipeline(runtime, ModelAxis(runtime.comm, line, group), leaders)


class LocalStages(nn.Module):
    """The stages of one rank, as one module whose names are those of the entire model."""

    def __init__(self, stages: Sequence[nn.Module]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        merged = self.stages[0].state_dict(*args, **kwargs)
        for stage in self.stages[1:]:
            own = stage.state_dict(*args, **kwargs)
            for name, _ in stage.named_parameters():
                if name in merged:
                    raise name_in_two_stages(name)
            merged.update(own)
        return merged

    def load_state_dict(self, state: Any, strict: bool = True, assign: bool = False) -> Any:  # type: ignore[override]
        for stage in self.stages:
            stage.load_state_dict({k: state[k] for k in stage.state_dict() if k in state}, False)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        return (pair for stage in self.stages for pair in stage.named_parameters(*args, **kwargs))


def name_in_two_stages(name: str) -> ValueError:
    return ValueError(
        f"Two stages have a parameter named {name}. Keep the names that the entire model has: hold "
        "its layers in an nn.ModuleDict, and delete those of other stages. Ties across stages are "
        "not supported."
    )


def as_module(model: Any) -> Any:
    """A list of modules is the stages of this rank."""
    is_list = isinstance(model, (list, tuple)) and all(isinstance(e, nn.Module) for e in model)
    if not is_list or not model:
        return model
    return model[0] if len(model) == 1 else LocalStages(model)
