"""`shard`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise import _options, _quantized
from shardwise._api import experts
from shardwise._comm.mesh import ParallelMesh
from shardwise._hooks import patches
from shardwise._modules import late_parameters, outer_modules
from shardwise._options import Precision
from shardwise._parallel.context.parallelism import ContextAndTensorParallelism, ContextParallelism
from shardwise._parallel.tensor.parallelism import TensorParallelism
from shardwise._parallel.tensor.state import TENSOR
from shardwise._setup import world
from shardwise._setup.install import Request, install, refuse_sharded
from shardwise._setup.mesh_roles import UserMesh, split_meshes_of
from shardwise._setup.options import ShardOptions
from shardwise._setup.outer_modules import on_registration
from shardwise._setup.same_model import together
from shardwise._spec.dims import SHARD
from shardwise._spec.plan import ModelSplits
from shardwise._spec.units import read_units
from shardwise._transforms import fused_loss as fusing
from shardwise._weights.parallelism import Parallelism

Model = TypeVar("Model", bound=nn.Module)


def shard(
    model: Model,
    *,
    mesh: DeviceMesh | dist.ProcessGroup | None = None,
    units: str | int | type | Iterable[str | type] | Callable[..., bool] = "auto",
    precision: str | Precision | None = None,
    reshard_after_forward: bool | int = True,
    init: Callable[[nn.Module], object] | None = None,
    ignore: nn.Module | Tensor | Iterable[nn.Module | Tensor] = (),
    tensor_plan: str | Mapping[str, Any] | None = None,
    recompute: bool | float | str = False,
    offload: bool = False,
    compile: bool | dict[str, Any] = False,
    fused_loss: bool = False,
    expert_parallel: int = 1,
) -> Model:
    """Shard a model in place, and return it. Every rank calls this.

        model = shardwise.shard(MyModel(), precision="bf16")
        optimizer = torch.optim.AdamW(model.parameters())

    Parameters become DTensors, and their gradients are the mean over ranks. Initial weights
    and buffers are broadcast from rank 0. If no process group exists, this starts one.

    A module that is built around the result, such as a head, has its own trainable parameters
    sharded at its first call with gradients. Any other plain parameter that would train with the
    model is an error, unless it is ignored or under DDP or torch's FSDP.

    Args:
        mesh: `shardwise.mesh(...)`, a `DeviceMesh` or a `ProcessGroup`. Default: all ranks shard.
            Two axes are (replicate, shard). For a model that is split already, the other axes.
        units: Which modules are all-gathered together. "auto" finds repeated blocks and large
            leftovers. Or a predicate on a module, classes or class names, a least number of
            parameters, or a wrap policy of FSDP1.
        precision: "bf16" or "fp16" computes in that dtype, sums gradients in fp32, and gives
            each weight that trains an fp32 shard. A `Precision` sets each dtype separately.
        reshard_after_forward: `False` keeps unsharded weights until backward. A number shares them
            among that many ranks, so that backward all-gathers only from those.
        init: For a model on the meta device, initialises one module. The default is the
            module's `reset_parameters`, followed by the model's own initialiser.
        ignore: Modules or parameters to leave untouched. Their gradients are not averaged.
        tensor_plan: For a mesh with a tensor axis: "auto" for a transformers model's own plan, or
            modules' names to torch's `ParallelStyle`s.
        recompute: Recompute each block in backward, or this fraction of the blocks. With "offload",
            the blocks' inputs also wait in host memory.
        offload: Keep shards, gradients and optimizer state in host memory.
        compile: `torch.compile` each block. A dict holds its keyword arguments.
        fused_loss: Compute a language model's own loss without all its logits in memory.
            `output.logits` is computed if it is read.
        expert_parallel: Divide each layer's experts among this many of the ranks that shard, and
            send tokens to them.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"shard() takes an nn.Module, and got a {type(model).__name__}.")
    shard_over(
        world.read_mesh(mesh, device_type_of([model])),
        model,
        units=units,
        precision=precision,
        reshard_after_forward=reshard_after_forward,
        init=init,
        ignore=ignore,
        tensor_plan=tensor_plan,
        recompute=recompute,
        offload=offload,
        compile=compile,
        fused_loss=fused_loss,
        expert_parallel=expert_parallel,
    )
    return model


def shard_over(
    mesh: DeviceMesh,
    model: nn.Module,
    *,
    units: Any = "auto",
    precision: Any = None,
    reshard_after_forward: Any = True,
    init: Any = None,
    ignore: Any = (),
    tensor_plan: Any = None,
    recompute: Any = False,
    offload: Any = False,
    compile: Any = False,
    fused_loss: Any = False,
    expert_parallel: Any = 1,
    read: Any = None,
) -> None:
    ignore = _listed(ignore)
    mesh, context = world.without_context(mesh)
    given = UserMesh.of(mesh, split_meshes_of([model], _ids_of(ignore)))

    # Their mesh connects the ranks, so all must first be known to want the same one.
    with together(given.runtime()) as vote:
        sharding = given.shard_size(has_plan=tensor_plan is not None)
        _quantized.pack(model, {*_ids_of(ignore), *late_parameters.ignored})
        if tensor_plan is not None and _quantized.has_quantized(model):
            raise ValueError(
                "Tensor parallelism cannot split quantized weights. Use a mesh without a tensor "
                "axis, and leave tensor_plan out."
            )
        has_experts = experts.check(model, expert_parallel, sharding)
        vote.compare("experts", expert_parallel)
    if vote.differs("experts"):
        raise ValueError(
            "The ranks pass different values of expert_parallel. Pass the same on all."
        )

    def read_request() -> Request:
        refuse_sharded(model)
        check_init(init)
        if _options.read_flag("fused_loss", fused_loss):
            fusing.check(model)
        ignored = read_ignore(ignore, model)
        parallel_mesh = given.parallel_mesh(
            has_plan=tensor_plan is not None, offload=_options.read_flag("offload", offload)
        )
        options = ShardOptions(
            parallel_mesh,
            _options.read_precision(precision),
            _options.read_reshard(reshard_after_forward, parallel_mesh.dims[SHARD].size),
            read_units(units, model),
            init=init,
            read=read,
            recompute=_options.read_recompute(recompute),
            offloads_inputs=recompute == "offload",
            compile=_options.read_compile(compile),
        )
        parallelism = _parallelism_for(parallel_mesh, context)
        splits: ModelSplits = {}
        if isinstance(parallelism, TensorParallelism):
            splits = parallelism.apply_plan(model, tensor_plan, ignored, undo)
        options = dataclasses.replace(options, parallelism=parallelism, model_splits=splits)
        if has_experts:
            options = experts.with_experts(options, model, expert_parallel)
            if ignored.intersection(id(getattr(*place)) for place in options.other_meshes):
                raise ValueError("expert_parallel cannot divide experts that are in `ignore`.")
        return [model], options, ignored

    with contextlib.ExitStack() as undo:
        install(given.runtime(), read_request)
        undo.pop_all()
    if fused_loss:
        fusing.attach(model)
    outer_modules.forget(model)
    patches.for_new_submodules(on_registration)


def _parallelism_for(mesh: ParallelMesh, context: dist.ProcessGroup | None) -> Parallelism:
    if context is None:
        return TensorParallelism(mesh) if TENSOR in mesh.axes else Parallelism()
    axis = mesh.comm.axis(dist.get_process_group_ranks(context), context)
    return (ContextAndTensorParallelism if TENSOR in mesh.axes else ContextParallelism)(mesh, axis)


def check_init(init: Any) -> None:
    if init is not None and not callable(init):
        raise ValueError(f"init={init!r} is not a function. Pass one that initialises a module.")


def device_type_of(modules: Iterable[nn.Module]) -> str | None:
    return next((each.device.type for module in modules for each in module.parameters()), None)


def _ids_of(given: list[Any]) -> set[int]:
    """Of the modules, and of all their parameters, which may have other names too."""
    inner = (p for each in given if isinstance(each, nn.Module) for p in each.parameters())
    return set(map(id, (*given, *inner)))


def _listed(given: Any) -> list[Any]:
    is_one = isinstance(given, (nn.Module, Tensor, str)) or not isinstance(given, Iterable)
    return [given] if is_one else list(given)


def read_ignore(given: Any, model: nn.Module) -> set[int]:
    given = _listed(given)
    known = {id(each) for each in (*model.modules(), *model.parameters())}
    for each in given:
        if id(each) not in known:
            raise ValueError(
                f"ignore: this {type(each).__name__} is not a module or a parameter of the model. "
                "Pass the objects themselves, as in ignore=[model.head]."
            )
    return _ids_of(given)
