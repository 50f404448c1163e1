"""The sharding plan: one value that says how every weight of a model lies on a mesh.

`make_plan` changes nothing and needs no process group. `shard`, `from_pretrained`, the planner and
XLA all call it, so they cannot disagree about a weight.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardwise import _private
from shardwise._options import Precision, is_exempt
from shardwise._spec.codecs import Codec, Int8Codec, SubclassCodec
from shardwise._spec.dims import SHARD, ParallelDims
from shardwise._spec.inventory import Entry, Inventory, Place
from shardwise._spec.layout import Split, split
from shardwise._spec.param_spec import ModelSplit, ParamSpec

ModelSplits = Mapping[Place, tuple[ModelSplit, ...]]
"""What model parallelism says of each parameter that it splits."""


class UnitSpec(NamedTuple):
    """The weights that are all-gathered together: those under `head`, and in no inner unit."""

    name: str
    head: nn.Module
    entries: tuple[Entry, ...]


@dataclass(frozen=True)
class ShardingPlan:
    params: Mapping[Entry, ParamSpec]
    units: tuple[UnitSpec, ...]
    buffer_dtypes: Mapping[Entry, torch.dtype]
    """For the buffers that mixed precision casts."""


def make_plan(
    inventory: Inventory,
    dims: ParallelDims,
    precision: Precision,
    *,
    model_splits: ModelSplits = MappingProxyType({}),
    dim_of: Callable[[Tensor], int | None] = lambda _: None,
    policy: object = None,
    other_dims: Mapping[Place, ParallelDims] = MappingProxyType({}),
    apart: Mapping[Place, Hashable] = MappingProxyType({}),
) -> ShardingPlan:
    """`dim_of` may choose the dim to shard along. `policy` is passed on to subclasses' hooks.

    `other_dims` has the weights that lie on another mesh than `dims`, as experts may. Weights
    with different values in `apart` never share a unit.
    """
    params, buffer_dtypes = {}, {}
    for entry in inventory.entries:
        tensor = entry.tensor
        if entry.is_parameter:
            splits = _model_splits_of(entry, inventory, model_splits)
            own_dims = other_dims.get(entry.places[0], dims)
            sharded = _shard(tuple(tensor.shape), own_dims, splits, dim_of(tensor))
            params[entry] = ParamSpec(
                entry.name,
                tensor.shape,
                own_dims,
                splits,
                sharded,
                _codec_for(entry, sharded, precision, policy),
                grad_divisor=own_dims.data_size,
                reduce_dtype=precision.reduce_dtype,
                has_master=precision.has_master_weights,
            )
        elif precision.buffer_dtype and tensor.is_floating_point() and not _keeps_dtype(entry):
            buffer_dtypes[entry] = precision.buffer_dtype
    units = []
    for head, entries in inventory.groups().items():
        name = inventory.modules[head]
        name = f"unit {name}" if name else f"the root unit ({type(head).__name__})"
        groups: dict[Hashable, list[Entry]] = {}
        for entry in (each for each in entries if each.is_parameter):
            groups.setdefault((params[entry].dims, apart.get(entry.places[0])), []).append(entry)
        for key, own in groups.items():
            suffix = "" if key == (dims, None) else f", with {own[0].name}"
            units.append(UnitSpec(name + suffix, head, tuple(own)))
    return ShardingPlan(MappingProxyType(params), tuple(units), MappingProxyType(buffer_dtypes))


def _model_splits_of(
    entry: Entry, inventory: Inventory, model_splits: ModelSplits
) -> tuple[ModelSplit, ...]:
    first = model_splits.get(entry.places[0], ())
    for module, name in entry.places[1:]:
        if model_splits.get((module, name), ()) != first:
            raise ValueError(
                f"{inventory.modules[module]}.{name} is tied to {entry.name}, and tensor "
                "parallelism splits them differently. Give an embedding RowwiseParallel where its "
                "head has ColwiseParallel."
            )
    return first


def _shard(
    shape: tuple[int, ...], dims: ParallelDims, splits: tuple[ModelSplit, ...], dim: int | None
) -> Split:
    """Split this rank's model-parallel part. All parts choose the dim by the largest of them."""
    largest = shape
    for name, along, _ in splits:
        axis, part = dims[name], Split(shape, dims[name].size, along)
        if along is not None and not part.span(axis.size - 1)[1]:
            dim = along  # Only along this dim does an empty part have shards of its own shape.
        shape, largest = part.local_shape(axis.rank), part._replace(shape=largest).local_shape(0)
    return Split(shape, dims[SHARD].size, split(largest, dims[SHARD].size, dim).dim)


def _keeps_dtype(entry: Entry) -> bool:
    """Kernels want a norm's weights in the dtype of its running statistics.

    An embedding with `max_norm` edits its weight in each forward, so it needs the exact values.
    """
    return any(
        (isinstance(module, _private.RunningStatsNorm) and module.running_mean is not None)
        or (isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None)
        for module, _ in entry.places
    )


def _codec_for(entry: Entry, sharded: Split, precision: Precision, policy: object) -> Codec:
    tensor = entry.tensor
    keeps_dtype = is_exempt(tensor, entry.name, precision) or _keeps_dtype(entry)
    dtype = None if keeps_dtype else precision.param_dtype
    if hasattr(_private.local_or_self(tensor), "fsdp_pre_all_gather"):
        module = entry.places[0][0]
        return SubclassCodec(dtype, name=entry.name, module=module, policy=policy or precision)
    if precision.gather_dtype is not None and (block := Int8Codec.block_for(sharded, tensor.dtype)):
        return Int8Codec(dtype, block)
    return Codec(dtype)
