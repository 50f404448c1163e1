"""Putting weights on the device, and keeping their gradients and optimizer state sharded."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shardwise import _options, _private
from shardwise._api import inventory
from shardwise._api.initialise import materialise
from shardwise._api.install import keeps_dtype
from shardwise._api.inventory import Entry
from shardwise._checkpoint import on_xla
from shardwise._files import unread
from shardwise._options import Precision
from shardwise.xla import _spmd
from shardwise.xla._spmd import DEVICE, Layout

_ATTRIBUTE = "shardwise_xla"


@dataclass
class Placed:
    """What we keep on a parameter."""

    sharding: Any
    """`None` for one that the user has chosen to ignore."""
    dtype: torch.dtype | None = None
    """To compute in."""
    is_hooked: bool = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Placed":
        return Placed(self.sharding, self.dtype)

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
    """Those that are placed already stay as they are. The model changes only once all is known."""
    found = inventory.of_one_process(model, precision, lambda _: set(heads), ignored)
    found.entries = [each for each in found.entries if placed(each.tensor) is None]
    for entry in found.entries:
        entry.is_meta = entry.tensor.is_meta
    if init is not None and not any(entry.is_meta for entry in found.entries):
        raise ValueError(inventory.NOT_META)
    values: dict[Entry, Tensor] = {}
    if any(entry.is_meta for entry in found.entries):
        seed = int(torch.randint(2**62, (), device="cpu"))
        for entry, value in materialise(model, found, init, seed, torch.device("cpu")):
            values[entry] = _moved(entry, value, layout)
    for entry in found.entries:
        old = unread.settled(entry.tensor)
        value = values.pop(entry) if entry in values else _moved(entry, old, layout)
        if entry.split is None:
            is_cast = (
                precision.buffer_dtype and value.is_floating_point() and not keeps_dtype(entry)
            )
            for module, name in entry.places:
                _private.buffers_of(module)[name] = (
                    value.to(precision.buffer_dtype) if is_cast else value
                )
        else:
            wanted = None if keeps_dtype(entry) else precision.param_dtype
            _take_place(entry, value, wanted, layout)
    for parameter in model.parameters():
        if id(parameter) in ignored:
            vars(parameter)[_ATTRIBUTE] = Placed(None)
    _watch_optimizers()


def _moved(entry: Entry, value: Tensor, layout: Layout) -> Tensor:
    if value.device.type != "xla":
        value = value.detach().to(DEVICE)
    if entry.split is not None:
        _spmd.mark(value, layout.of_weight(value.shape))
    return value


def _take_place(entry: Entry, value: Tensor, wanted: torch.dtype | None, layout: Layout) -> None:
    """In the same object, so that ties and optimizers hold."""
    old = entry.tensor
    if value is not old:
        new = nn.Parameter(value, old.requires_grad)
        _spmd.mark(new, layout.of_weight(new.shape))
        new.grad = None if old.grad is None or old.is_meta else old.grad.to(DEVICE)
        vars(new).update(vars(old))
        hooks = (
            list(_private.hooks_of(old).values()),
            list(_private.accumulate_hooks_of(old).values()),
        )
        torch.utils.swap_tensors(old, new)
        for hook in hooks[0]:
            old.register_hook(hook)
        for hook in hooks[1]:
            old.register_post_accumulate_grad_hook(hook)
    sharding = _spmd.sharding_of(old) if _spmd.is_split(old) else layout.of_weight(old.shape)
    vars(old)[_ATTRIBUTE] = Placed(sharding, _options.computed_in(old.dtype, wanted))


def ready(parameter: Tensor, own: Placed) -> None:
    """Before a forward. It may have been loaded, copied or unfrozen since the last one."""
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


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_mark_state)
    register_optimizer_step_post_hook(_mark_state)
    on_xla.restorers.append(_mark_state)
