"""A model's units and weights, as `shard` would find them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _options, _private
from shardwise._api.shard import read_ignore
from shardwise._modules import module_state
from shardwise._options import Precision
from shardwise._planner import tensor_axis
from shardwise._setup import inventory
from shardwise._setup.install import keeps_dtype, unit_name
from shardwise._setup.inventory import Entry
from shardwise._spec.layout import Split, split_part
from shardwise._spec.units import read_units
from shardwise._transforms import blocks


@dataclass(eq=False)
class PlannedWeight:
    name: str
    parameter: Tensor
    along: Split
    """How the tensor axis cuts it."""
    dtype: torch.dtype
    """The model computes in this."""
    reduce_dtype: torch.dtype
    shard_dtype: torch.dtype
    """In a step, when a weight that trains has its master shard."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the first tensor rank's part, which is the largest."""
        return self.along.local_shape(0)

    def split(self, ranks: int) -> Split:
        return split_part(self.along, 0, ranks)


@dataclass(eq=False)
class PlannedUnit:
    id: int
    name: str
    head: nn.Module
    weights: list[PlannedWeight]


@dataclass
class Outline:
    model: nn.Module
    precision: Precision
    units: list[PlannedUnit]
    blocks: list[nn.Module]
    styles: dict[nn.Module, Any]
    tensor_ranks: int
    buffers: dict[int, torch.dtype]
    """By id, the dtype that each gets."""
    ignored: list[Tensor]

    @property
    def weights(self) -> list[PlannedWeight]:
        return [weight for unit in self.units for weight in unit.weights]

    @property
    def whole_bytes(self) -> int:
        """Of buffers and ignored parameters."""
        buffers = (
            e.numel() * self.buffers.get(id(e), e.dtype).itemsize for e in self.model.buffers()
        )
        return sum(buffers) + sum(each.nbytes for each in self.ignored)


def outline(
    model: nn.Module, precision: Precision, units: Any, ignore: Any, tensor_plan: Any, sizes: Any
) -> Outline:
    if module_state.units_under(model):
        raise ValueError(
            "plan() takes a model that is not sharded: build another under torch.device('meta'). "
            "shardwise.memory(model) measures one that runs."
        )
    ranks, tensor = sizes
    ignored = read_ignore(ignore, model)
    found = inventory.of_one_process(model, precision, read_units(units, model), ignored)
    styles = tensor_axis.styles_of(model, tensor_plan, tensor, ranks)

    def planned(entry: Entry) -> PlannedWeight:
        dims = (
            tensor_axis.dim_of(styles.get(module), module, name) for module, name in entry.places
        )
        along = Split(tuple(entry.tensor.shape), tensor, next(dims))
        wanted = None if keeps_dtype(entry) else precision.param_dtype
        stored = entry.tensor.dtype
        if entry.tensor.requires_grad:
            stored = _options.trained_in(stored, precision)
        dtype = _options.computed_in(stored, wanted)
        summed = _options.summed_in(dtype, precision.reduce_dtype)
        return PlannedWeight(entry.name, entry.tensor, along, dtype, summed, stored)

    groups = {k: [planned(e) for e in v if e.split] for k, v in found.groups().items()}
    heads = [head for head, weights in groups.items() if weights]
    if not heads:
        raise ValueError(f"This {type(model).__name__} has no parameters to shard.")
    buffers = {
        id(entry.tensor): precision.buffer_dtype
        for entry in found.entries
        if entry.split is None and precision.buffer_dtype is not None
        if entry.tensor.is_floating_point() and not keeps_dtype(entry)
    }
    for norm in (each for each in found.modules if isinstance(each, _private.RunningStatsNorm)):
        if any(each.requires_grad and id(each) not in ignored for each in norm.parameters()):
            buffers |= {id(e): _options.trained_in(e.dtype, precision) for e in norm.buffers()}
    under = [m for m in found.modules if m in found.heads and any(True for _ in m.parameters())]
    return Outline(
        model,
        precision,
        [
            PlannedUnit(i, unit_name(head, found), head, groups[head])
            for i, head in enumerate(heads)
        ],
        blocks.innermost(blocks.candidates(under, [model]), list(found.modules)),
        styles,
        tensor,
        buffers,
        [each for each in model.parameters() if id(each) in ignored],
    )
