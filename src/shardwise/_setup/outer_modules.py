"""Sharding the trainable parameters of a wrapper around a sharded model, at its first call."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._hooks import unaveraged
from shardwise._modules import late_parameters, module_state, outer_modules
from shardwise._options import Precision
from shardwise._setup.install import install
from shardwise._setup.options import ShardOptions
from shardwise._spec.dims import SHARD
from shardwise._spec.units import read_units
from shardwise._transforms.precision.casts import Cast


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
    units = (unit for module in inner for unit in module_state.of(module).units)
    meshes = {unit.mesh for unit in units if not unit.parallelism.exchanges}
    is_one_mesh = len({mesh.device_mesh for mesh in meshes}) == 1
    if module_state.find(wrapper) is None and is_one_mesh and meshes.pop().dims.data_size > 1:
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
    mesh = next(unit.mesh for unit in state.units if not unit.parallelism.exchanges)
    choose_heads = read_units("auto", wrapper)
    options = ShardOptions(
        mesh, Precision(), mesh.dims[SHARD].size, choose_heads, state.parallelism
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
    for module, name in frozen:
        late_parameters.adopt_when_unfrozen(module, name)
    for module in inner:
        # Only the outermost call casts its output, and that is now the wrapper's.
        if (dtype := module_state.of(module).precision.output_dtype) is not None:
            module.register_forward_hook(functools.partial(_cast_output, dtype))


def _cast_output(dtype: torch.dtype, module: nn.Module, args: Any, output: Any) -> Any:
    return Cast(dtype)(output)
