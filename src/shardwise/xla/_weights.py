"""Putting weights on the device, and keeping their gradients and optimizer state sharded."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _private
from shardwise._checkpoint import on_xla
from shardwise._files import unread
from shardwise._hooks import patches
from shardwise._options import Precision
from shardwise._setup.meta_init import materialise
from shardwise._setup.options import NOT_META
from shardwise._setup.survey import survey
from shardwise._spec.inventory import Entry
from shardwise._spec.param_spec import ParamSpec
from shardwise._spec.plan import ShardingPlan, make_plan
from shardwise._transforms.precision import master_weights
from shardwise._weights.master_weights import PROMOTED_FROM, note_promotion, promote_statistics
from shardwise.xla import _spmd
from shardwise.xla._spmd import DEVICE, Layout

_ATTRIBUTE = "shardwise_xla"


@dataclass
class Placed:
    """What we keep on a parameter or a buffer."""

    spec: ParamSpec | None = None
    """`None` for a buffer, and for a parameter that the user has chosen to ignore."""
    sharding: Any = None
    is_hooked: bool = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Placed":
        return Placed(self.spec, self.sharding)

    def __reduce__(self) -> Any:
        return type(None), ()


def placed(tensor: Tensor) -> Placed | None:
    return vars(tensor).get(_ATTRIBUTE)


def place(
    model: nn.Module,
    layout: Layout,
    precision: Precision,
    heads: Collection[nn.Module] = (),
    init: Any = None,
    ignored: Collection[int] = (),
) -> None:
    """Those that are placed already stay as they are."""
    entries, plan = move(model, layout, heads, precision, init, ignored)
    for entry in entries:
        tensor, own = entry.tensor, Placed()
        if entry in plan.buffer_dtypes:
            _set_buffer(entry, tensor.to(plan.buffer_dtypes[entry]))
        elif (spec := plan.params.get(entry)) is not None:
            is_split = _spmd.is_split(tensor)
            own = Placed(spec, _spmd.sharding_of(tensor) if is_split else layout.of_weight(spec))
            _ready(tensor, own)
        vars(entry.tensor)[_ATTRIBUTE] = own
    if precision.has_master_weights:
        for module in {module for entry in plan.params for module, _ in entry.places}:
            master_weights.attach(module)
    if precision.param_dtype is not None:
        patches.for_mixed_precision()
    patches.for_xla(_mark_state)


def move(
    model: nn.Module,
    layout: Layout,
    heads: Collection[nn.Module],
    precision: Precision = Precision(),  # noqa: B008
    init: Any = None,
    ignored: Collection[int] = (),
) -> tuple[list[Entry], ShardingPlan]:
    """Move the new tensors to the device. Returns them, and the plan for those not ignored."""
    found = survey([model], lambda _: set(heads), ())
    found.entries = [each for each in found.entries if placed(each.tensor) is None]
    skipped = {id(b) for each in model.modules() if id(each) in ignored for b in each.buffers()}
    skipped.update(ignored)
    planned = [each for each in found.entries if id(each.tensor) not in skipped]
    plan = make_plan(
        dataclasses.replace(found, entries=planned), layout.dims, precision, dim_of=layout.dim_of
    )
    for entry in found.entries:
        entry.is_meta = entry.tensor.is_meta
    if init is not None and not any(entry.is_meta for entry in found.entries):
        raise ValueError(NOT_META)

    def moved(entry: Entry, value: Tensor) -> Tensor:
        if value.device.type != "xla":
            value = value.detach().to(DEVICE)
            if entry.is_parameter:
                value = nn.Parameter(value, entry.tensor.requires_grad)
        if entry in plan.params:
            _spmd.mark(value, layout.of_weight(plan.params[entry]))
        return value

    values: dict[Entry, Tensor] = {}
    if any(entry.is_meta for entry in found.entries):
        seed = int(torch.randint(2**62, (), device="cpu"))
        for entry, value in materialise(model, found, init, seed, torch.device("cpu")):
            values[entry] = moved(entry, value)
    for entry in found.entries:
        old = unread.materialize(entry.tensor)
        value = values.pop(entry) if entry in values else moved(entry, old)
        if not entry.is_parameter:
            _set_buffer(entry, value)
        elif value is not entry.tensor:
            _take_place(entry.tensor, value)
    return found.entries, plan


def _set_buffer(entry: Entry, value: Tensor) -> None:
    entry.tensor = value
    for module, name in entry.places:
        _private.buffers_of(module)[name] = value


def _take_place(old: Tensor, new: Tensor) -> None:
    """In the same object, so that ties and optimizers hold."""
    new.grad = None if old.grad is None or old.is_meta else old.grad.to(DEVICE)
    vars(new).update(vars(old))
    hooks, accumulate_hooks = (list((each or {}).values()) for each in _private.all_hooks_of(old))
    torch.utils.swap_tensors(old, new)
    for hook in hooks:
        old.register_hook(hook)
    for hook in accumulate_hooks:
        old.register_post_accumulate_grad_hook(hook)


def before_training(model: nn.Module) -> None:
    for parameter in (each for each in model.parameters() if each.requires_grad):
        _promote(parameter)


def _promote(parameter: Tensor) -> None:
    own = placed(parameter)
    if (
        own is None
        or own.spec is None
        or own.spec.trained_dtype(parameter.dtype) == parameter.dtype
    ):
        return
    note_promotion(parameter)
    grad, parameter.grad = parameter.grad, None
    parameter.data = parameter.data.float()
    parameter.grad = None if grad is None else grad.float()
    _spmd.mark(parameter, own.sharding)
    _mark_gradient(parameter)


def settle_statistics(norm: nn.Module) -> None:
    """A norm's running statistics follow its weights to fp32."""
    if any(PROMOTED_FROM in vars(each) for each in norm.parameters()):
        promote_statistics(_private.buffers_of(norm))


def for_forward(parameter: Tensor) -> Tensor:
    """It may have been loaded, copied, converted or unfrozen since the last one."""
    own = placed(parameter)
    if own is None or own.spec is None:
        return parameter
    _ready(parameter, own)
    dtype = own.spec.codec.compute_dtype(parameter.dtype)
    return parameter if dtype == parameter.dtype else parameter.to(dtype)


def _ready(parameter: Tensor, own: Placed) -> None:
    _spmd.mark(parameter, own.sharding)
    if parameter.requires_grad and not own.is_hooked:
        own.is_hooked = True
        parameter.register_post_accumulate_grad_hook(_mark_gradient)


def _mark_gradient(parameter: Tensor) -> None:
    own = placed(parameter)
    if own is not None and parameter.grad is not None:
        _spmd.mark(parameter.grad, own.sharding)


def _mark_state(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for parameter, state in optimizer.state.items():
        own = placed(parameter) if isinstance(parameter, Tensor) else None
        for key, value in state.items() if own is not None and own.sharding is not None else ():
            if isinstance(value, Tensor) and value.dim() and value.shape == parameter.shape:
                state[key] = value if value.device.type == "xla" else value.to(DEVICE)
                _spmd.mark(state[key], own.sharding)  # type: ignore[union-attr]


on_xla.restorers.append(_mark_state)
master_weights.other_engines.append(_promote)
