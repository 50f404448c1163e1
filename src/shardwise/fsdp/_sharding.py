"""`fully_shard` and the functions beside it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from shardwise import _options
from shardwise._api.shard import device_type_of
from shardwise._hooks import wrapping
from shardwise._modules import module_state
from shardwise._setup import world
from shardwise._setup.install import Request, install, refuse_sharded
from shardwise._setup.mesh_roles import UserMesh
from shardwise._setup.options import OtherMesh, ShardOptions
from shardwise._spec.dims import SHARD
from shardwise._spec.inventory import Place
from shardwise.fsdp import _meshes, _torch_state
from shardwise.fsdp._module import FSDPModule, check_sharded, sharded_class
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
        shard_placement_fn: Gives a parameter's `Shard(dim)`, or `None` for `Shard(0)`. Torch's
            `ShardPlacementResult` also gives it a mesh of its own.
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
    hint = device_type_of(roots)
    whole = _meshes.default_mesh(hint) if mesh is None else world.read_mesh(mesh, hint)
    data = _meshes.data_axes(whole, dp_mesh_dims)
    parameters = _meshes.new_parameters(roots, ignored)
    choices: dict[int, _meshes.Choice] = {}
    refusal = None
    try:
        for each in {id(each): each for each in parameters.values()}.values():
            choices[id(each)] = _meshes.choose(shard_placement_fn, data, each)
    except Exception as error:  # It is raised on all ranks, once they have met.
        refusal = error
    elsewhere = {key: each.mesh for key, each in choices.items() if each.mesh is not None}
    own = [each for each in parameters.values() if id(each) not in elsewhere]
    given = _meshes.CallMesh.main(data, roots, own, {*ignored, *elsewhere})
    runtime = given.user.runtime()

    def read_request() -> Request:
        if refusal is not None:
            raise refusal
        for root in roots:
            refuse_sharded(root)
        pinned = _read_offload(offload_policy)
        parallel_mesh, parallelism = given.connect(roots, pinned=pinned)
        other_meshes: dict[Place, OtherMesh] = {}
        for other in dict.fromkeys(elsewhere.values()):
            chosen = {k: v for k, v in parameters.items() if elsewhere.get(id(v)) == other}
            second = _meshes.CallMesh.other(other, chosen.values())
            _check_same_ranks(second.user, given.user)
            other_meshes |= dict.fromkeys(chosen, second.connect(roots, pinned=pinned))
        reshard = True if reshard_after_forward is None else reshard_after_forward
        options = ShardOptions(
            parallel_mesh,
            _read_policy(mp_policy),
            _options.read_reshard(reshard, parallel_mesh.dims[SHARD].size),
            choose_heads=lambda _: set(),
            parallelism=parallelism,
            dim_of=functools.partial(_dim_of, choices, shard_placement_fn, data),
            as_fsdp=mp_policy,
            other_meshes=other_meshes,
        )
        # Buffers that the user has distributed stay as they are. A partial one holds a rank's own
        # term of a sum, such as its count of tokens for each expert.
        buffers = (each for root in roots for each in root.buffers() if isinstance(each, DTensor))
        kept = [
            id(each)
            for each in buffers
            if parallelism.splits_of(each) is not None
            or any(placement.is_partial() for placement in each.placements)
        ]
        return roots, options, {*ignored, *kept}

    install(runtime, read_request)
    choices.clear()
    for root in roots:
        root.__class__ = sharded_class(type(root))  # type: ignore[arg-type]
        _torch_state.attach(root)
        for unit in module_state.of(root).units:
            if unit.reshard.is_root_default:
                unit.reshard.after_forward, unit.reshard.is_root_default = True, False
    for unit in (unit for root in roots for unit in module_state.of(root).owned):
        unit.reshard.is_root_default = reshard_after_forward is None
        unit.reshard.after_forward &= reshard_after_forward is not None
    return module


fully_shard.state = _torch_state.state_of  # type: ignore[attr-defined]


def _check_same_ranks(other: UserMesh, main: UserMesh) -> None:
    ranks, wanted = (sorted(each.table.flatten().tolist()) for each in (other, main))
    if ranks != wanted:
        raise ValueError(
            f"shard_placement_fn chose a mesh that puts a parameter on the ranks {ranks!s:.80}, "
            f"and the module's other parameters are on {wanted!s:.80}. Both must span the same "
            "ranks. Call fully_shard with that mesh on the module that has the parameter."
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


def _dim_of(
    known: dict[int, _meshes.Choice], place: Any, data: DeviceMesh, parameter: Tensor
) -> int:
    """Parameters that are added later are not `known`."""
    return (known.get(id(parameter)) or _meshes.choose(place, data, parameter)).dim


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
