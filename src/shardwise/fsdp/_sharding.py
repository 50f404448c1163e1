"""`fully_shard` and the functions beside it."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from shardwise import _options
from shardwise._api import world
from shardwise._api.install import Request, install, refuse_sharded
from shardwise._api.inventory import Recipe
from shardwise._api.shard import device_type_of
from shardwise._hooks import calls, sites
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
        mesh: A one-axis mesh. Default: all ranks.
        reshard_after_forward: `False` keeps gathered weights until backward. `None` does so for
            the root only.
        shard_placement_fn: Gives a parameter's `Shard(dim)`, or `None` for `Shard(0)`.
        mp_policy: The dtypes of computation, reduction and outputs.
        offload_policy: Only `OffloadPolicy()`, which offloads nothing.
        ignored_params: Parameters to leave untouched.
        dp_mesh_dims: Only the one axis of `mesh`, as `shard`.
    """
    modules = list(module) if isinstance(module, (list, tuple)) else [module]
    if not modules or not all(isinstance(each, nn.Module) for each in modules):
        raise ValueError(
            f"fully_shard() takes an nn.Module or a list of them, and got {module!r:.200}."
        )
    inner = {part for each in modules for part in each.modules() if part is not each}
    roots = [each for each in dict.fromkeys(modules) if each not in inner]
    axis = world.read_mesh(mesh, device_type_of(roots))

    def read_request() -> Request:
        for root in roots:
            refuse_sharded(root)
        _check_one_axis(axis, offload_policy, dp_mesh_dims)
        recipe = Recipe(
            axis,
            _options.read_precision(mp_policy),
            _read_reshard(reshard_after_forward, axis.size()),
            choose=lambda _: set(),
            dim_of=functools.partial(_dim_of, shard_placement_fn, axis),
            as_fsdp=mp_policy,
        )
        return roots, recipe, {id(each) for each in ignored_params or ()}

    install(world.runtime_for(axis), read_request)
    for root in roots:
        root.__class__ = _sharded_class(type(root))  # type: ignore[arg-type]
        for unit in sites.site(root).units:
            if unit.settings.kept_as_root:
                unit.settings.reshard_after_forward, unit.settings.kept_as_root = True, False
    for unit in (unit for root in roots for unit in sites.site(root).owned):
        unit.settings.kept_as_root = reshard_after_forward is None
        unit.settings.reshard_after_forward &= reshard_after_forward is not None
    return module


@functools.cache
def _sharded_class(kind: type) -> type:
    return (
        kind
        if issubclass(kind, FSDPModule)
        else type(f"FSDP{kind.__name__}", (FSDPModule, kind), {})
    )


def _read_reshard(value: Any, ranks: int) -> bool:
    if value is None:
        return True
    if type(value) is int and value in (1, ranks):
        return value > 1
    return _options.read_reshard(value)


def _check_one_axis(axis: DeviceMesh, offload: Any, dims: Any) -> None:
    if hasattr(offload, "pin_memory") or type(offload).__name__ != "OffloadPolicy":
        raise ValueError(
            f"offload_policy={offload!r} is not supported: shardwise cannot offload. Omit it."
        )
    names = axis.mesh_dim_names or ()
    if dims is not None and (dims.replicate or dims.shard not in (*names, names)):
        raise ValueError(
            f"dp_mesh_dims={dims!r} is not supported: shardwise shards over one axis, here "
            f"{names}. Name that as `shard`, or leave it out."
        )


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
    sites.site(module).forwards |= {method_name}
    calls.wrap(module, method_name)


def share_comm_ctx(modules: list[FSDPModule]) -> None:
    """Holds already: all models on the same ranks share their buffers and process groups."""
    check_sharded(modules, "share_comm_ctx")
