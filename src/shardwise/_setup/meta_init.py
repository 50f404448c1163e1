"""Giving values to a model on the meta device, one unit at a time.

Every rank computes the same unit from the same seeds, and keeps its part. Meanwhile all other
tensors are meta tensors, on which an initialiser does nothing.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _private
from shardwise._spec.inventory import Entry, Inventory

_UNSET_BYTE = 0xA5

Initialiser = Callable[[nn.Module], object]
Order = list[tuple[nn.Module, list[nn.Module]]]
"""Modules, children first, each with the modules above it."""


def _method(module: nn.Module, names: Sequence[str], arguments: int) -> Any:
    """The first of these methods that can be called with that many arguments."""
    for name in names:
        method = getattr(type(module), name, None)
        if callable(method):
            with contextlib.suppress(TypeError):
                inspect.signature(method).bind(module, *[None] * arguments)
                return method.__get__(module)
    return None


def _default_steps(order: Order) -> list[Callable[[], object]]:
    """As a constructor goes: each module's own initialiser, then the model's."""
    return [*_module_steps(order), *_model_steps(order)]


def _module_steps(order: Order) -> Iterator[Callable[[], object]]:
    for module, _ in order:
        if own := _method(module, ("reset_parameters", "_reset_parameters"), 0):
            yield own


def _model_steps(order: Order) -> Iterator[Callable[[], object]]:
    for module, above in order:
        chain = [module, *above[::-1]]
        if general := next(filter(None, (_method(m, ("_init_weights",), 1) for m in chain)), None):
            yield lambda general=general, module=module: general(module)  # type: ignore[misc]
        else:
            names = ("init_weights", "_init_weights")
            own = _method(module, names, 0)
            if own and not any(_method(each, names, 0) for each in above):
                yield own


def _children_first(root: nn.Module) -> Order:
    order, seen = [], set()

    def visit(module: nn.Module, above: list[nn.Module]) -> None:
        seen.add(module)
        for child in module.children():
            if child not in seen:
                visit(child, [*above, module])
        order.append((module, above))

    visit(root, [])
    # The closure refers to itself, and that cycle would keep the model alive.
    visit = None  # type: ignore[assignment]
    return order


def _table(entry: Entry, module: nn.Module) -> dict[str, Any]:
    return _private.buffers_of(module) if not entry.is_parameter else _private.parameters_of(module)


def _like(tensor: Tensor, device: torch.device | str) -> Tensor:
    new = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if not new.is_meta and (new.is_floating_point() or new.is_complex()):
        new.fill_(torch.nan)
    elif not new.is_meta:
        new.view(-1).view(torch.uint8).fill_(_UNSET_BYTE)
    if isinstance(tensor, nn.Parameter):
        new = nn.Parameter(new, tensor.requires_grad)
    vars(new).update({k: v for k, v in vars(tensor).items() if type(tensor) is nn.Parameter})
    return new


def _is_unset(tensor: Tensor) -> bool:
    if tensor.is_meta or tensor.is_floating_point() or tensor.is_complex():
        return tensor.is_meta or bool(tensor.isnan().any())
    return bool(tensor.numel() and (tensor.reshape(-1).view(torch.uint8) == _UNSET_BYTE).all())


@contextlib.contextmanager
def _all_meta(root: nn.Module) -> Iterator[Callable[[], None]]:
    """Yields a function that makes every tensor meta. The real ones come back afterwards."""
    tables = [
        table
        for m in root.modules()
        for table in (_private.parameters_of(m), _private.buffers_of(m))
    ]
    real = [dict(table.items()) for table in tables]
    meta = [{k: v if v is None else _like(v, "meta") for k, v in each.items()} for each in real]

    def fill(contents: list[dict[str, Any]]) -> None:
        for table, content in zip(tables, contents, strict=True):
            dict.clear(table)
            dict.update(table, content)

    try:
        yield lambda: fill(meta)
    finally:
        fill(real)


def default_edits(root: nn.Module, entries: list[Entry]) -> dict[Entry, tuple[int, int]]:
    """How far the defaults move each meta tensor's version: its modules' own, and all of them."""
    order = _children_first(root)
    above_of = dict(order)
    owners = {module for entry in entries for module, _ in entry.places}
    involved = owners.union(*(above_of[module] for module in owners))
    order = [pair for pair in order if pair[0] in involved]
    with _all_meta(root) as clear, torch.random.fork_rng([], device_type="cpu"), torch.no_grad():
        clear()
        # Each name has a tensor of its own here. A tied one gets the edits under all its names.
        twins = {e: [dict.get(_table(e, m), name) for m, name in e.places] for e in entries}
        counts = []
        for steps in (_module_steps(order), _model_steps(order)):
            for step in steps:
                # One that needs values cannot have run in a constructor on meta either.
                with contextlib.suppress(Exception):
                    step()
            counts.append({e: list(map(_private.version, twins[e])) for e in entries})  # type: ignore[arg-type]
    # Only one module made the tensor that was then tied, and so only one reset it.
    own = {entry: max(counts[0][entry]) for entry in entries}
    return {e: (own[e], own[e] + sum(counts[1][e]) - sum(counts[0][e])) for e in entries}


def materialise(
    root: nn.Module, found: Inventory, init: Initialiser | None, seed: int, device: torch.device
) -> Iterator[tuple[Entry, Tensor]]:
    """The full value of each meta tensor. The model is left as it was."""
    order = _children_first(root)
    above_of = dict(order)
    devices = [] if device.type == "cpu" else [device]
    with _all_meta(root) as clear, torch.random.fork_rng(devices, device_type=device.type):
        for number, group in enumerate(found.groups().values()):
            entries = [entry for entry in group if entry.is_meta]
            if not entries:
                continue
            clear()
            involved: set[nn.Module] = set()
            for entry in entries:
                # Under its first name only: tying keeps the values of the first.
                module, name = entry.places[0]
                _table(entry, module)[name] = _like(entry.tensor, device)
                involved.update((module, *above_of[module]))
            part = [pair for pair in order if pair[0] in involved]
            steps = [lambda m=m: init(m) for m, _ in part] if init else _default_steps(part)  # type: ignore[misc]
            for index, step in enumerate(steps):
                _seed(hash((seed, number, index)) % 2**63, device)
                with torch.no_grad():
                    step()
            for entry in entries:
                module, name = entry.places[0]
                yield entry, _checked(dict.get(_table(entry, module), name), entry, init)


def _seed(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device.type).manual_seed(seed)


def _checked(value: Tensor | None, entry: Entry, init: Initialiser | None) -> Tensor:
    if value is None or value.shape != entry.tensor.shape or _is_unset(value):
        owner = type(entry.places[0][0]).__name__
        cure = (
            f"Make your `init` set it when it is given the {owner}."
            if init
            else f"Give {owner} a reset_parameters() that sets it, or pass `init`."
        )
        where = (
            "on the meta device" if entry.tensor.is_meta else "from torch.Tensor(...) or its like"
        )
        raise ValueError(
            f"{entry.name} is {where}, and nothing initialises it. {cure} Or build the model under "
            "shardwise.deferred_init(), which replays its constructor."
        )
    return value.detach().to(entry.tensor.dtype)
