"""`shard`, for XLA."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor, nn

from shardwise import _hf_conventions, _options
from shardwise._api import shard as main
from shardwise._modules import module_state
from shardwise._options import Precision
from shardwise._spec.units import read_units
from shardwise._transforms import blocks
from shardwise.xla import _spmd, _units, _weights
from shardwise.xla._spmd import Layout

Model = TypeVar("Model", bound=nn.Module)

_ROOT = "_shardwise_root"
"""On each module of a sharded model: that model's class, or `None` on the model itself."""
_INSTEAD = {
    "reshard_after_forward": "the compiler decides how long gathered weights live",
    "tensor_plan": "mark those weights with torch_xla's mark_sharding before this call",
    "offload": "the state stays on the devices",
    "compile": "every step is compiled already",
    "fused_loss": "the compiler decides what is fused",
    "expert_parallel": "mark the experts' weights with torch_xla's mark_sharding before this call",
}


def shard(
    model: Model,
    *,
    mesh: Any = None,
    units: str | int | type | Iterable[str | type] | Callable[..., bool] = "auto",
    precision: str | Precision | None = None,
    init: Callable[[nn.Module], object] | None = None,
    ignore: nn.Module | Tensor | Iterable[nn.Module | Tensor] = (),
    recompute: bool | float = False,
    shard_output: Callable[[Any, Any], object] | None = None,
    **others: Any,
) -> Model:
    """Shard a model in place over XLA's devices, and return it. It may be on the CPU or on meta.

        model = shardwise.xla.shard(MyModel(), precision="bf16")

    Weights, gradients and optimizer state are sharded on the mesh's "fsdp" axis, and activations
    by batch. The model takes the whole batch. The other options are those of `shardwise.shard`.

    Args:
        mesh: A `Mesh` of torch_xla. The default is the global one, or else all devices. The batch
            is also split over an axis named "dcn". Weights that you have marked keep their marks.
        shard_output: Takes the model's output and the mesh, and marks it in place of the default.
    """
    for name in others:
        if name not in _INSTEAD:
            known = list(inspect.signature(shard).parameters)[1:-1]
            raise TypeError(f"shardwise.xla.shard has no option {name}. It has {', '.join(known)}.")
        raise ValueError(f"{name} has no meaning on XLA: {_INSTEAD[name]}. Leave it out.")
    options = {"units": units, "init": init, "ignore": ignore, "recompute": recompute}
    shard_over(
        _spmd.read_mesh(mesh, None), model, read_precision(precision), shard_output, **options
    )
    return model


def read_precision(given: Any) -> Precision:
    precision = _options.read_precision(given)
    if precision.reduce_dtype is not None and not isinstance(given, str):
        raise ValueError(
            "reduce_dtype has no meaning on XLA: the compiler decides what gradients are summed "
            "in. Leave it out."
        )
    if precision.gather_dtype is not None:
        raise ValueError("gather_dtype has no meaning on XLA: the compiler gathers. Leave it out.")
    return precision


def is_new(module: nn.Module) -> bool:
    return _ROOT not in vars(module) and "shardwise_wrapped" not in vars(module)


def check(model: Any, shard_output: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(f"shard() takes an nn.Module, and got a {type(model).__name__}.")
    name = type(model).__name__
    if (outer := vars(model).get(_ROOT)) is not None:
        raise RuntimeError(
            f"This {name} is part of a {outer} that is sharded already. Shard inner modules first, "
            "and the outer one last."
        )
    if not is_new(model) or module_state.units_under(model):
        raise RuntimeError(f"This {name} is sharded already. Shard each module only once.")
    if shard_output is not None and not callable(shard_output):
        raise ValueError("shard_output is not a function of the output and the mesh.")


def shard_over(
    layout: Layout,
    model: nn.Module,
    precision: Precision,
    shard_output: Any,
    *,
    units: Any = "auto",
    init: Any = None,
    ignore: Any = (),
    recompute: Any = False,
) -> None:
    check(model, shard_output)
    main.check_init(init)
    if recompute == "offload":
        raise ValueError('recompute="offload" is not supported on XLA. Use recompute=True.')
    fraction, ignored = _options.read_recompute(recompute), main.read_ignore(ignore, model)
    chosen = read_units(units, model)(model) | {model}
    _hf_conventions.refuse_ties_broken_by_xla(model)
    _weights.place(model, layout, precision, chosen, init, ignored)

    modules = list(model.modules())
    new = list(filter(is_new, modules))
    heads = [m for m in new if m in chosen and (m is model or any(True for _ in m.parameters()))]
    inner = blocks.innermost(blocks.candidates(heads, [model]), modules)
    recomputed = {each for index, each in enumerate(inner) if blocks.is_recomputed(index, fraction)}
    casts = precision.param_dtype is not None
    for module in new:
        if module in heads:
            marks = shard_output if module is model else None
            head = _units.Head(layout, precision, marks, module in recomputed)
            _units.attach(module, head, casts=casts)
        elif casts and [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
            _units.attach(module, None, casts=True)
    for module in modules:
        vars(module)[_ROOT] = None if module is model else type(model).__name__
