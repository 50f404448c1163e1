"""Parameters that the user has made DTensors, on the entire mesh or along an expert axis.

Modules get them back as they were given. The model's own code moves the activations.
"""

from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from shardwise import _private
from shardwise._comm.mesh import ParallelMesh, from_local
from shardwise._spec.dims import REPLICATE, SHARD
from shardwise._spec.param_spec import ModelSplit, ParamSpec
from shardwise._weights.parallelism import Parallelism


class _Layout(NamedTuple):
    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    data_axes: tuple[int, ...]


class AsGiven(Parallelism):
    """Owns the mesh and the placements that each such parameter had."""

    def __init__(self, mesh: ParallelMesh) -> None:
        self._mesh = mesh
        self._layouts: dict[str, _Layout] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "AsGiven":
        return self

    def _read(self, parameter: Tensor) -> tuple[_Layout, tuple[ModelSplit, ...]] | None:
        if not isinstance(parameter, DTensor):
            return None
        own, axes = parameter.device_mesh, self._mesh.axes
        # The data ranks are at the same distances from each other in each replica.
        me = dist.get_rank()
        data = {a + b - me for a in axes[REPLICATE].members for b in axes[SHARD].members}
        models = {tuple(axes[name].members): name for name in self._mesh.dims.model_axes}
        splits, data_axes = [], []
        for index, placement in enumerate(parameter.placements):
            line = tuple(dist.get_process_group_ranks(own.get_group(index)))
            if line in models and type(placement) in (Shard, Replicate):
                splits.append(ModelSplit.of(models[line], placement, parameter.dim()))
            elif len(line) == 1 or (placement.is_replicate() and set(line) <= data):
                data_axes.append(index)
            else:
                return None
        return _Layout(own, tuple(parameter.placements), tuple(data_axes)), tuple(splits)

    def splits_of(self, parameter: Tensor) -> tuple[ModelSplit, ...] | None:
        found = self._read(parameter)
        return None if found is None else found[1]

    def note_weight(self, spec: ParamSpec, parameter: Tensor) -> None:
        if (found := self._read(parameter)) is not None:
            self._layouts[spec.name] = found[0]

    def wraps(self, spec: ParamSpec) -> bool:
        return spec.name in self._layouts

    def to_module(self, spec: ParamSpec, unsharded: Tensor) -> Tensor:
        return _AsDTensor.apply(unsharded, self._layouts[spec.name], spec.shape)

    def full_to_module(self, spec: ParamSpec, full: Tensor) -> Tensor:
        return self.to_module(spec, spec.unsharded_part(full))

    @property
    def is_active(self) -> bool:
        return True


class _AsDTensor(Function):
    """Unlike `DTensor.from_local`, it leaves a gradient's sum along the data axes to the engine."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, layout: _Layout, shape: Any) -> Tensor:
        ctx.layout = layout
        return from_local(local, layout.mesh, layout.placements, shape)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        mesh, placements, data_axes = ctx.layout
        wanted, split_among = list(placements), 1
        for axis in data_axes:
            if grad.placements[axis].is_partial():
                wanted[axis] = grad.placements[axis]
            elif not grad.placements[axis].is_replicate() and placements[axis].is_replicate():
                split_among *= mesh.size(axis)  # Gathered, it would count once for each rank.
        local = _private.waited(_private.local(grad.redistribute(placements=wanted)))
        return local / split_among if split_among > 1 else local, None, None
