"""`shard`."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise import _options
from shardwise._api import world
from shardwise._api.install import Request, install, refuse_sharded
from shardwise._api.inventory import Recipe
from shardwise._api.units import read_units
from shardwise._options import Precision

Model = TypeVar("Model", bound=nn.Module)


def shard(
    model: Model,
    *,
    mesh: DeviceMesh | dist.ProcessGroup | None = None,
    units: str | int | type | Iterable[str | type] | Callable[[nn.Module], bool] = "auto",
    precision: str | Precision | None = None,
    reshard_after_forward: bool = True,
    init: Callable[[nn.Module], object] | None = None,
    ignore: nn.Module | Tensor | Iterable[nn.Module | Tensor] = (),
) -> Model:
    """Shard a model in place, and return it. Every rank calls this.

        model = shardwise.shard(MyModel(), precision="bf16")
        optimizer = torch.optim.AdamW(model.parameters())

    Parameters become DTensors, and their gradients are the mean over ranks. The first rank's
    weights and buffers win. If no process group exists, this starts one.

    Args:
        mesh: The ranks to shard over: a one-axis `DeviceMesh` or a `ProcessGroup`. Default: all.
        units: Which modules are gathered together. "auto" finds repeated blocks and large
            leftovers. Or a predicate on a module, classes or class names, or a least number of
            parameters.
        precision: "bf16" or "fp16" computes in that dtype, sums gradients in fp32 and keeps the
            shards' dtype. A `Precision` sets each dtype separately.
        reshard_after_forward: `False` keeps gathered weights until backward.
        init: For a model on the meta device, initialises one module. The default is the
            module's `reset_parameters`, followed by the model's own initialiser.
        ignore: Modules or parameters to leave untouched. Their gradients are not averaged.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"shard() takes an nn.Module, and got a {type(model).__name__}.")
    axis = world.read_mesh(mesh, device_type_of([model]))
    shard_over(
        axis,
        model,
        units=units,
        precision=precision,
        reshard_after_forward=reshard_after_forward,
        init=init,
        ignore=ignore,
    )
    return model


def shard_over(
    axis: DeviceMesh,
    model: nn.Module,
    *,
    units: Any = "auto",
    precision: Any = None,
    reshard_after_forward: Any = True,
    init: Any = None,
    ignore: Any = (),
    read: Any = None,
) -> None:
    def read_request() -> Request:
        refuse_sharded(model)
        if init is not None and not callable(init):
            raise ValueError(
                f"init={init!r} is not a function. Pass one that initialises a module."
            )
        recipe = Recipe(
            axis,
            _options.read_precision(precision),
            _options.read_reshard(reshard_after_forward),
            read_units(units, model),
            init=init,
            read=read,
        )
        return [model], recipe, _read_ignore(ignore, model)

    install(world.runtime_for(axis), read_request)


def device_type_of(modules: Iterable[nn.Module]) -> str | None:
    return next((each.device.type for module in modules for each in module.parameters()), None)


def _read_ignore(given: Any, model: nn.Module) -> set[int]:
    """The ids of the modules, and of all their parameters, which may have other names too."""
    alone = isinstance(given, (nn.Module, Tensor, str)) or not isinstance(given, Iterable)
    known = {id(each) for each in (*model.modules(), *model.parameters())}
    ids = set()
    for each in [given] if alone else given:
        if id(each) not in known:
            raise ValueError(
                f"ignore: this {type(each).__name__} is not a module or a parameter of the model. "
                "Pass the objects themselves, as in ignore=[model.head]."
            )
        ids.add(id(each))
        if isinstance(each, nn.Module):
            ids.update(map(id, each.parameters()))
    return ids
