"""Reading a mesh: which of its axes replicates, which shards, and which is the tensor axis."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._comm.communicator import Axis, Communicator, ModelAxis
from shardwise._comm.mesh import ParallelMesh
from shardwise._comm.offload import Offloader
from shardwise._engine.runtime import Runtime
from shardwise._options import divisors
from shardwise._setup import axis_names, world
from shardwise._setup.axis_names import Meaning
from shardwise._spec.dims import MeshAxis, ParallelDims
from shardwise._weights.unit import weight_of

_ORDER = ("replicate", "tensor", "shard")


def split_meshes_of(roots: Sequence[nn.Module], ignored: Collection[int] = ()) -> list[DeviceMesh]:
    """The tensor axes that the modules' parameters are split over already."""
    meshes: dict[DeviceMesh | None, None] = {}
    for parameter in (each for root in roots for each in root.parameters()):
        if (weight := weight_of(parameter)) is not None:
            meshes[weight.mesh.model_mesh if "tensor" in weight.mesh.axes else None] = None
        elif isinstance(parameter, DTensor) and id(parameter) not in ignored:
            meshes[parameter.device_mesh] = None
    return [each for each in meshes if each is not None and each.ndim == 1]


def _ranks(mesh: DeviceMesh) -> Tensor:
    with _private.hidden():
        return mesh.mesh.long()


def _line(mesh: DeviceMesh, axis: int) -> list[int]:
    place: list[Any] = list(mesh.get_coordinate() or ())
    place[axis] = slice(None)
    return _ranks(mesh)[tuple(place)].tolist()


def _one_axis(mesh: DeviceMesh, axis: int) -> DeviceMesh:
    if mesh.ndim == 1:
        return mesh
    if mesh.mesh_dim_names:
        return mesh[mesh.mesh_dim_names[axis]]
    return DeviceMesh.from_group(mesh.get_group(axis), mesh.device_type)


@dataclass
class UserMesh:
    """The mesh that the user passed, and the tensor axis that the model is split over, if any."""

    mesh: DeviceMesh
    split: DeviceMesh | None = None
    inside: int | None = None
    """The axis of `mesh` that `split` is, if it is one."""
    split_role: str = "tensor"
    """It is "expert" if the ranks along `split` have different batches."""
    keeps_axes: bool = False
    """Whether shards keep a replicate axis of one rank, as they do under FSDP2."""

    @classmethod
    def of(cls, mesh: DeviceMesh, candidates: Sequence[DeviceMesh] = ()) -> "UserMesh":
        """A candidate that is no tensor axis for this mesh is refused with its parameter."""
        own = set(_ranks(mesh).flatten().tolist())
        for split in candidates:
            members = _ranks(split).tolist()
            if split == mesh:
                continue
            for axis in range(mesh.ndim) if mesh.ndim > 1 else ():
                if _line(mesh, axis) == members:
                    return cls(mesh, split, axis)
            given = cls(mesh, split)
            everyone = given.table.flatten().tolist()
            fits = all(0 <= rank < dist.get_world_size() for rank in everyone)
            if fits and len(set(everyone)) == len(own) * len(members):
                return given
        return cls(mesh)

    @property
    def table(self) -> Tensor:
        """All ranks. A tensor axis outside the mesh comes last, at the strides that it has here."""
        ranks = _ranks(self.mesh)
        if self.split is None or self.inside is not None:
            return ranks
        return ranks[..., None] + (_ranks(self.split) - dist.get_rank())

    def runtime(self) -> Runtime:
        ranks = self.table.flatten().tolist()
        return world.runtime_for(self.mesh, ranks if self.table.dim() == 1 else sorted(ranks))

    def _meanings(self) -> dict[int, Meaning]:
        """Of the axes that can have a role. One of another kind of parallelism is refused."""
        mesh, names = self.mesh, self.mesh.mesh_dim_names or ("",) * self.mesh.ndim
        meanings = dict(enumerate(map(axis_names.meaning_of, names)))
        if self.inside is not None:
            meanings[self.inside] = Meaning.TENSOR
        for axis in [axis for axis, each in meanings.items() if each in axis_names.FOREIGN]:
            if mesh.size(axis) == 1:
                del meanings[axis]
            elif meanings[axis] is Meaning.CONTEXT and mesh.size(axis) == mesh.size():
                # With no other data ranks, this is what flattening it into them would give.
                return {axis: Meaning.SHARD} | {
                    other: each for other, each in meanings.items() if each is Meaning.TENSOR
                }
            else:
                raise ValueError(axis_names.refusal(names, axis))
        if mesh.ndim == 1 and meanings.get(0) is not Meaning.TENSOR:
            return {0: Meaning.SHARD}
        return meanings

    def _roles(self, *, has_plan: bool) -> dict[str, int]:
        """For each role that the mesh has, its axis: by name, and otherwise by position."""
        mesh, meanings = self.mesh, self._meanings()
        roles: dict[str, int] = {}
        if self.split is not None:
            roles["tensor"] = mesh.ndim if self.inside is None else self.inside
        for axis in sorted(meanings, key=lambda axis: mesh.size(axis) == 1):
            if meanings[axis].value in _ORDER:
                roles.setdefault(meanings[axis].value, axis)
        unnamed = [axis for axis, each in meanings.items() if each is Meaning.NONE]
        has_three = len(meanings) == 3 and "shard" not in roles and unnamed[-1:] == [max(meanings)]
        if "tensor" not in roles and unnamed and (has_three or (has_plan and len(meanings) > 1)):
            roles["tensor"] = unnamed[-1]
        free = [axis for axis in meanings if axis not in roles.values()]
        free = [axis for axis in free if meanings[axis] in (Meaning.NONE, Meaning.DATA)]
        if "shard" not in roles and free:
            roles["shard"] = free.pop(min(1, len(free) - 1))
        free = [axis for axis in free if mesh.size(axis) > 1]
        if "replicate" not in roles and free:
            roles["replicate"] = free.pop(0)
        if any(mesh.size(axis) > 1 and axis not in roles.values() for axis in meanings):
            raise ValueError(
                f"The mesh {_described(mesh)} has more axes than one each to replicate, shard and "
                "split tensors. Pass the part to train over, as in "
                "mesh['dp_replicate', 'dp_shard', 'tp']."
            )
        return roles

    def _roles_in_use(self, comm: Communicator, *, has_plan: bool) -> dict[str, int]:
        """Without a replicate axis of one rank, or a tensor axis along which nothing is split."""
        mesh, table = self.mesh, self.table
        roles = self._roles(has_plan=has_plan)
        if has_plan and "tensor" not in roles:
            raise ValueError(
                f"tensor_plan needs a mesh with a tensor axis, and this one is {_described(mesh)}. "
                f"Pass mesh=shardwise.mesh(tensor=N), where N is {divisors(comm.ranks)}."
            )
        if "tensor" in roles and not has_plan and self.split is None:
            if (size := table.size(roles["tensor"])) > 1:
                raise ValueError(
                    f"The mesh has a tensor axis of {size} ranks, and nothing says how to split "
                    'the model along it. Pass tensor_plan="auto" for a transformers model, or a '
                    "dict of names to ParallelStyles, or pass a mesh without that axis."
                )
            del roles["tensor"]
        if self.keeps_axes and mesh.ndim == 2 and roles.get("shard") == 1 and mesh.size(0) == 1:
            if 0 not in roles.values():
                roles["replicate"] = 0
        elif "replicate" in roles and table.size(roles["replicate"]) == 1:
            del roles["replicate"]
        return roles

    def shard_size(self, *, has_plan: bool) -> int:
        roles = self._roles(has_plan=has_plan)
        return self.table.size(roles["shard"]) if "shard" in roles else 1

    def parallel_mesh(
        self, *, has_plan: bool = False, offload: bool = False, pinned: bool = True
    ) -> ParallelMesh:
        mesh, comm = self.mesh, self.runtime().comm
        roles = self._roles_in_use(comm, has_plan=has_plan)
        lines = {
            role: _line(mesh, axis) if axis < mesh.ndim else _line(self.split, 0)  # type: ignore[arg-type]
            for role, axis in roles.items()
        }
        along = (self.split or _one_axis(mesh, roles["tensor"])) if "tensor" in roles else None

        def axis_of(role: str) -> Axis:
            if role == "tensor" and along is not None:
                return ModelAxis(comm, lines[role], along.get_group())
            members = lines.get(role, [dist.get_rank()])
            return comm.axis(members, mesh.get_group(roles.get(role, 0)))

        axes = {role: axis_of(role) for role in _ORDER if role != "tensor" or role in roles}
        kept = [role for role in axes if role in roles or role == "shard"]
        named = {role: self.split_role if role == "tensor" else role for role in axes}
        return ParallelMesh(
            ParallelDims(tuple(MeshAxis(named[e], axes[e].ranks, axes[e].rank) for e in kept)),
            comm,
            {named[role]: axis for role, axis in axes.items()},
            self._mesh_of_shards(roles, axes, along, "cpu" if offload else mesh.device_type),
            along,
            Offloader(comm.device, pinned=pinned) if offload else None,
        )

    def _mesh_of_shards(
        self, roles: dict[str, int], axes: dict[str, Axis], along: DeviceMesh | None, kind: str
    ) -> DeviceMesh:
        """The user's own mesh, or an axis of it, where that has the roles in our order.

        Otherwise it is a mesh with the same axes, under the user's names.
        """
        mesh, table = self.mesh, self.table
        order = [roles[role] for role in _ORDER if role in roles]
        if kind == mesh.device_type and along is None and "shard" in roles:
            if order == list(range(mesh.ndim)):
                return mesh
            if len(order) == 1:
                return _one_axis(mesh, order[0])

        def group_of(role: str) -> dist.ProcessGroup:
            if role == "tensor" or role not in roles:
                group = axes[role].group()
            else:
                group = mesh.get_group(roles[role])
            # Offloaded shards are CPU tensors, which a group with only NCCL refuses.
            return group if kind in world.backends_of(group) else axes[role].host_group

        kept = tuple(role for role in _ORDER if role in roles or role == "shard")
        rest = [axis for axis in range(table.dim()) if axis not in order]
        ranks = table.permute(*order, *rest).reshape([axes[role].ranks for role in kept])
        own = dict(enumerate(mesh.mesh_dim_names or ()))
        own[mesh.ndim] = along.mesh_dim_names[0] if along and along.mesh_dim_names else "tensor"
        names = tuple(own.get(roles.get(role, -1), role) for role in kept)
        names = names if len(set(names)) == len(names) else kept
        return DeviceMesh.from_group(list(map(group_of, kept)), kind, ranks, mesh_dim_names=names)


def _described(mesh: DeviceMesh) -> str:
    names = mesh.mesh_dim_names
    return str(dict(zip(names, mesh.shape, strict=True)) if names else tuple(mesh.shape))
