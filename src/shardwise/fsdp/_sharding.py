"""`fully_shard` and the functions beside it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from shardwise import _hf_conventions, _options, _private
from shardwise._api.shard import device_type_of
from shardwise._hooks import wrapping
from shardwise._modules import module_state
from shardwise._parallel.tensor.parallelism import TensorParallelism
from shardwise._parallel.tensor.state import TENSOR
from shardwise._setup import world
from shardwise._setup.install import Request, install, refuse_sharded
from shardwise._setup.mesh_roles import UserMesh, split_meshes_of
from shardwise._setup.options import ShardOptions
from shardwise._spec.dims import SHARD
from shardwise._weights.parallelism import Parallelism
from shardwise.fsdp._module import FSDPModule, check_sharded
from shardwise.fsdp._policies import DataParallelMeshDims, MixedPrecisionPolicy, OffloadPolicy


def fully_shard(
    module: Any,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Shard | None] | None = None,
    mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),  # noqa: B008
    offload_policy: OffloadPolicy = OffloadPolicy(),  # noqa: B008
    ignored_params: set[nn.Parameter] | None = None,
    dp_mesh_dims: DataParallelMeshDims | None = None,
) -> Any:
    """Make one unit of a module, or of a list of modules, and return it. Inner modules go first.

        for block in model.layers:
            fully_shard(block)
        fully_shard(model)

    Args:
        mesh: One axis, or two as (replicate, shard). Default: all ranks. The module may be split
            along a further axis already, by `parallelize_module`.
        reshard_after_forward: `False` keeps unsharded weights until backward. `None` does so for
            the root only. A number shares them among that many ranks.
        shard_placement_fn: Gives a parameter's `Shard(dim)`, or `None` for `Shard(0)`.
        mp_policy: The dtypes of computation, reduction and outputs.
        offload_policy: `CPUOffloadPolicy()` keeps the shards in host memory.
        ignored_params: Parameters to leave untouched.
        dp_mesh_dims: The axes of `mesh` to shard and replicate over.
    """
    modules = list(module) if isinstance(module, (list, tuple)) else [module]
    if not modules or not all(isinstance(each, nn.Module) for each in modules):
        raise ValueError(
            f"fully_shard() takes an nn.Module or a list of them, and got {module!r:.200}."
        )
    inner = {part for each in modules for part in each.modules() if part is not each}
    roots = [each for each in dict.fromkeys(modules) if each not in inner]
    ignored = {id(each) for each in ignored_params or ()}
    data = _data_axes(world.read_mesh(mesh, device_type_of(roots)), dp_mesh_dims)
    given = UserMesh.of(data, split_meshes_of(roots, ignored))

    def read_request() -> Request:
        for root in roots:
            refuse_sharded(root)
        pinned = _read_offload(offload_policy)
        parallel_mesh = given.parallel_mesh(offload=pinned is not None, pinned=bool(pinned))
        parallelism = Parallelism()
        if TENSOR in parallel_mesh.axes:
            parallelism = TensorParallelism(parallel_mesh)
            for root in roots:
                _hf_conventions.refuse_ties_broken_by_styles(root)
        reshard = True if reshard_after_forward is None else reshard_after_forward
        options = ShardOptions(
            parallel_mesh,
            _read_policy(mp_policy),
            _options.read_reshard(reshard, parallel_mesh.dims[SHARD].size),
            choose_heads=lambda _: set(),
            parallelism=parallelism,
            dim_of=functools.partial(_dim_of, shard_placement_fn, data),
            as_fsdp=mp_policy,
        )
        return roots, options, ignored

    install(given.runtime(), read_request)
    for root in roots:
        root.__class__ = _sharded_class(type(root))  # type: ignore[arg-type]
        for unit in module_state.of(root).units:
            if unit.reshard.is_root_default:
                unit.reshard.after_forward, unit.reshard.is_root_default = True, False
    for unit in (unit for root in roots for unit in module_state.of(root).owned):
        unit.reshard.is_root_default = reshard_after_forward is None
        unit.reshard.after_forward &= reshard_after_forward is not None
    return module


@functools.cache
def _sharded_class(kind: type) -> type:
    return (
        kind
        if issubclass(kind, FSDPModule)
        else type(f"FSDP{kind.__name__}", (FSDPModule, kind), {})
    )


def _read_policy(policy: Any) -> _options.Precision:
    """As in FSDP2, shards keep their dtype, and inputs are cast unless the policy says no.

    Since torch 2.15, FSDP2's default is to sum gradients in the shards' dtype, so in fp32.
    """
    precision = _options.read_precision(policy)
    casts = precision.cast_forward_inputs is not False
    precision = dataclasses.replace(precision, cast_forward_inputs=casts, master_weights=False)
    is_narrow = precision.param_dtype is not None and precision.param_dtype.itemsize < 4
    if is_narrow and precision.reduce_dtype is None and torch.__version__ >= "2.15":
        return dataclasses.replace(precision, reduce_dtype=torch.float32)
    return precision


def _read_offload(policy: Any) -> bool | None:
    """Whether to pin the host's memory, or `None` for no offloading."""
    if hasattr(policy, "pin_memory"):
        return bool(policy.pin_memory)
    if type(policy).__name__ != "OffloadPolicy":
        raise ValueError(
            f"offload_policy={policy!r} is not understood. Use CPUOffloadPolicy(), or omit it."
        )
    return None


def _data_axes(mesh: DeviceMesh, dims: Any) -> DeviceMesh:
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
    return DeviceMesh.from_group(groups, mesh.device_type, ranks, mesh_dim_names=tuple(roles))


def _dim_of(place: Callable[[Any], Any] | None, axis: DeviceMesh, parameter: Tensor) -> int:
    chosen = None if place is None else place(parameter)
    if hasattr(chosen, "mesh_info"):
        if chosen.mesh_info.mesh != axis:  # type: ignore[union-attr]
            raise ValueError(
                "shard_placement_fn chose another mesh, which is not supported. Call fully_shard "
                "with that mesh on the module that has the parameter."
            )
        chosen = chosen.placement  # type: ignore[union-attr]
    if chosen is None:
        return 0
    if not isinstance(chosen, Shard) or not -max(parameter.dim(), 1) <= chosen.dim < max(
        parameter.dim(), 1
    ):
        raise ValueError(
            f"shard_placement_fn gave {chosen!r} for a parameter of shape {list(parameter.shape)}. "
            "Return None, or a Shard of one of its dims."
        )
    return chosen.dim


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Treat a method exactly as `forward`, with its casts. Methods work without this too.

    As in torch, it does nothing for a module that `fully_shard` has not been called on.
    """
    if not isinstance(module, FSDPModule):
        return
    if not callable(getattr(module, method_name, None)):
        raise ValueError(f"{type(module).__name__} has no method {method_name!r}.")
    module_state.of(module).calls.forward_methods |= {method_name}
    wrapping.wrap(module, method_name)


def share_comm_ctx(modules: list[FSDPModule]) -> None:
    """No-op, kept for FSDP2's signature: models on the same ranks always share their buffers."""
    check_sharded(modules, "share_comm_ctx")
