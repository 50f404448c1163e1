"""Reading the meshes of a call of `fully_shard`: its own, and those of single parameters."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from shardwise import _hf_conventions, _private
from shardwise._modules.parameter_table import weights_of
from shardwise._parallel.as_given import AsGiven
from shardwise._parallel.tensor.parallelism import TensorParallelism
from shardwise._parallel.tensor.state import TENSOR
from shardwise._setup import axis_names, world
from shardwise._setup.mesh_roles import UserMesh, split_meshes_of
from shardwise._setup.options import OtherMesh
from shardwise._spec.dims import EXPERT
from shardwise._spec.inventory import Place
from shardwise._weights.parallelism import Parallelism
from shardwise._weights.unit import weight_of
from shardwise._weights.unsharded import at_rest


class Choice(NamedTuple):
    """What `shard_placement_fn` says of one parameter."""

    dim: int
    mesh: DeviceMesh | None
    """The data axes to shard it over, if those are not the call's own."""


def default_mesh(hint: str | None) -> DeviceMesh:
    """All ranks, on an axis without a name, so that it equals FSDP2's default."""
    named = world.read_mesh(None, hint)
    key = (named.get_group(), named.device_type)
    return world.shared_mesh((*key, "unnamed"), lambda: DeviceMesh.from_group(*key))


def data_axes(mesh: DeviceMesh, dims: Any) -> DeviceMesh:
    """The axes that `dp_mesh_dims` names, as (replicate, shard) or (shard,)."""
    if dims is None:
        return mesh
    names = mesh.mesh_dim_names or ()
    roles = {"replicate": dims.replicate, "shard": dims.shard}
    axes = {k: (v,) if isinstance(v, str) else tuple(v) for k, v in roles.items() if v}
    chosen = [name for each in axes.values() for name in each]
    if not chosen or len(set(chosen) & set(names)) != len(chosen):
        raise ValueError(
            f"dp_mesh_dims={dims!r} is not supported for a mesh with the axes {names}. "
            "Name some of those, each once, or leave it out."
        )
    lines = {role: _private.flattened(mesh, each) for role, each in axes.items()}
    if list(lines) == ["shard"]:
        return lines["shard"]
    me = mesh.get_rank()
    groups = [line.get_group() for line in lines.values()]
    ranks = lines["replicate"].mesh[:, None] + (lines["shard"].mesh - me if "shard" in lines else 0)
    if "shard" not in lines:
        groups.append(UserMesh(lines["replicate"]).runtime().comm.axis([me]).group())
    names = tuple("_".join(axes.get(role, (role,))) for role in roles)
    return DeviceMesh.from_group(groups, mesh.device_type, ranks, mesh_dim_names=names)


def new_parameters(roots: Sequence[nn.Module], ignored: Collection[int]) -> dict[Place, Tensor]:
    found = {
        (module, name): at_rest(each)
        for root in roots
        for module in root.modules()
        for name, each in _private.parameters_of(module).items()
        if each is not None and id(each) not in ignored and name not in weights_of(module)
    }
    return {place: each for place, each in found.items() if weight_of(each) is None}


def choose(place: Any, data: DeviceMesh, parameter: Tensor) -> Choice:
    chosen: Any = None if place is None else place(parameter)
    mesh = None
    if hasattr(chosen, "mesh_info"):
        mesh, chosen = chosen.mesh_info.mesh, chosen.placement
        mesh = (
            None if mesh.mesh.tolist() == data.mesh.tolist() and not _is_expert(parameter) else mesh
        )
    ndim = max(parameter.dim(), 1)
    if chosen is not None and not (isinstance(chosen, Shard) and -ndim <= chosen.dim < ndim):
        raise ValueError(
            f"shard_placement_fn gave {chosen!r} for a parameter of shape {list(parameter.shape)}. "
            "Return None, or a Shard of one of its dims."
        )
    return Choice(0 if chosen is None else chosen.dim, mesh)


def _is_expert(parameter: Tensor) -> bool:
    names = parameter.device_mesh.mesh_dim_names if isinstance(parameter, DTensor) else None
    return axis_names.Meaning.EXPERT in map(axis_names.meaning_of, names or ())


def _other_axes(data: DeviceMesh, parameter: Tensor) -> list[DeviceMesh]:
    """The axes of a DTensor's mesh that lead out of the data axes."""
    if not isinstance(parameter, DTensor):
        return []
    mesh, inside = parameter.device_mesh, set(data.mesh.flatten().tolist())
    axes = [mesh] if mesh.ndim == 1 else [mesh[name] for name in mesh.mesh_dim_names or ()]
    return [each for each in axes if not set(each.mesh.tolist()) <= inside]


class CallMesh:
    """The mesh for some of a call's parameters, with the axis that those are split along."""

    def __init__(self, user: UserMesh, parameters: Collection[Tensor], *, is_whole: bool) -> None:
        self.user, self._is_whole = user, is_whole
        user.keeps_axes = True
        if user.split is not None and any(map(_is_expert, parameters)):
            user.split_role = EXPERT

    @classmethod
    def main(
        cls,
        data: DeviceMesh,
        roots: Sequence[nn.Module],
        parameters: Collection[Tensor],
        skipped: Collection[int],
    ) -> "CallMesh":
        dtensors = [each for each in parameters if isinstance(each, DTensor)]
        whole = [e for e in dtensors if e.device_mesh.ndim > 1 or e.device_mesh == data]
        axes = [axis for each in whole for axis in _other_axes(data, each)]
        user = UserMesh.of(data, [*axes, *split_meshes_of(roots, skipped)])
        return cls(user, parameters, is_whole=bool(whole))

    @classmethod
    def other(cls, data: DeviceMesh, parameters: Collection[Tensor]) -> "CallMesh":
        axes = [axis for each in parameters for axis in _other_axes(data, each)]
        own = cls(UserMesh.of(data, axes), parameters, is_whole=True)
        own.user.split_role = EXPERT
        return own

    def connect(self, roots: Sequence[nn.Module], *, pinned: bool | None) -> OtherMesh:
        mesh = self.user.parallel_mesh(offload=pinned is not None, pinned=bool(pinned))
        if self._is_whole or EXPERT in mesh.axes:
            return OtherMesh(mesh, AsGiven(mesh))
        if TENSOR not in mesh.axes:
            return OtherMesh(mesh, Parallelism())
        for root in roots:
            _hf_conventions.refuse_ties_broken_by_styles(root)
        return OtherMesh(mesh, TensorParallelism(mesh))
