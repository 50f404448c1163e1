"""Sharding the trainable parameters of a wrapper around a sharded model, at its first call."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._comm.mesh import ParallelMesh
from shardwise._engine.runtime import Runtime
from shardwise._hooks import unaveraged
from shardwise._modules import late_parameters, module_state, outer_modules
from shardwise._options import Precision
from shardwise._setup import same_model
from shardwise._setup.install import install
from shardwise._setup.options import ShardOptions
from shardwise._spec.dims import SHARD
from shardwise._spec.units import read_units
from shardwise._transforms.precision.casts import Cast
from shardwise._weights.shard_tensor import digest


@_private.opaque
def before_forward(wrapper: nn.Module, args: Any) -> None:
    """Where this does nothing, `_hooks/unaveraged.py` refuses the parameters in backward."""
    if module_state.find(wrapper) is not None:
        return outer_modules.forget(wrapper)
    if not torch.is_grad_enabled():
        return None
    if (compiled := _private.children_of(wrapper).get(_private.COMPILED)) is not None:
        return before_forward(compiled, args)  # Now, before the compiler traces it.
    inner, plain = _parts(wrapper)
    trainable = [p for module in plain for p in _own(module).values() if p.requires_grad]
    if not trainable or not inner or not all(map(_is_at_rest, inner)):
        return None
    for module in inner:  # New adapters belong to the inner model, and this may be one of them.
        late_parameters.adopt_new_parameters(module)
    meshes = {state.mesh for module in inner for state in module_state.with_weights_under(module)}
    is_one_mesh = len({mesh.device_mesh for mesh in meshes}) == 1
    if module_state.find(wrapper) is None and is_one_mesh and meshes.pop().device_mesh.size() > 1:
        own = unaveraged.among(trainable)
        if own:
            _shard(wrapper, inner, plain, set(map(id, own)))
    return None


on_registration = functools.partial(outer_modules.on_registration, before_forward)


def _own(module: nn.Module) -> dict[str, Tensor]:
    return {k: v for k, v in _private.parameters_of(module).items() if v is not None}


def _parts(wrapper: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """The outermost sharded modules under it, and the plain modules outside those."""
    inner, plain, seen = [], [wrapper], {wrapper}
    for module in plain:
        for child in _private.children_of(module).values():
            if child is not None and child not in seen:
                seen.add(child)
                state = module_state.find(child)
                if state is None:
                    plain.append(child)
                elif state.units:
                    inner.append(child)
    return inner, plain


def _is_at_rest(module: nn.Module) -> bool:
    """Under `shardwise.fsdp`, as under FSDP2, only the user's own calls shard."""
    state = module_state.of(module)
    return not (
        state.runtime.calls
        or _private.current_task() != _private.NO_TASK
        or module_state.of(module_state.root_of(module)).as_fsdp
        or any(weight.unsharded_param is not None for weight in state.weights)
    )


def _shard(
    wrapper: nn.Module, inner: list[nn.Module], plain: list[nn.Module], chosen: set[int]
) -> None:
    """On the inner model's mesh, and in the parameters' own dtypes."""
    state = module_state.of(inner[0])
    mesh = module_state.with_weights_under(inner[0])[0].mesh
    choose_heads = read_units("auto", wrapper)
    options = ShardOptions(
        mesh, Precision(), mesh.dims[SHARD].size, choose_heads, state.parallelism, is_late=True
    )
    left = [(m, k, p) for m in plain for k, p in _own(m).items() if id(p) not in chosen]
    frozen = [
        (module, name)
        for module, name, each in left
        if not (
            each.requires_grad or isinstance(each, DTensor) or id(each) in late_parameters.ignored
        )
    ]
    install(state.runtime, lambda: ([wrapper], options, {id(each) for _, _, each in left}))
    outer_modules.forget(wrapper)
    _broadcast(state.runtime, mesh, [_own(module)[name] for module, name in frozen])
    for module, name in frozen:
        late_parameters.adopt_when_unfrozen(module, name)
    for module in inner:
        # Only the outermost call casts its output, and that is now the wrapper's.
        if (dtype := module_state.of(module).precision.output_dtype) is not None:
            module.register_forward_hook(functools.partial(_cast_output, dtype))


def _broadcast(runtime: Runtime, mesh: ParallelMesh, frozen: list[Tensor]) -> None:
    """They stay plain, but take rank 0's values as the others do. Only those that differ change."""
    frozen = [each for each in frozen if type(each) is nn.Parameter and not each.is_meta]
    with same_model.together(runtime) as vote:
        vote.compare("frozen", digest([(each.shape, each.dtype) for each in frozen]))
    if vote.differs("frozen"):
        raise RuntimeError(
            "The module around a sharded model has different frozen parameters on different "
            "ranks. Build the same one on all, or call shardwise.shard on it with `ignore`."
        )
    with _private.hidden():
        for each in frozen:
            values = each.to(mesh.comm.device, memory_format=torch.contiguous_format, copy=True)
            mesh.broadcast(values, "rank 0's frozen parameters")
            if not torch.equal(values := values.to(each.device), each):
                each.copy_(values)


def _cast_output(dtype: torch.dtype, module: nn.Module, args: Any, output: Any) -> Any:
    return Cast(dtype)(output)
