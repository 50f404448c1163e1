"""Choosing the modules that head a unit. A unit has the weights under its head and no inner one."""

import collections
import inspect
import statistics
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

Chooser = Callable[[nn.Module], set[nn.Module]]

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_STACK_SHARE = 4
"""A block with over a quarter of the model, such as a stage, is searched for blocks itself."""
_SPECK_SHARE = 64
"""A block this much smaller than the largest is not worth collectives of its own."""


def _size(module: nn.Module, *, recurse: bool = True) -> int:
    return sum(
        each.numel() for each in module.parameters(recurse) if not nn.parameter.is_lazy(each)
    )


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def _repeated(parent: nn.Module) -> list[nn.Module]:
    children = [child for child in parent.children() if _is_callable(child) and _size(child)]
    if isinstance(parent, nn.ModuleList):
        return children
    counts = collections.Counter(map(type, children))
    listed = isinstance(parent, _CONTAINERS)
    return [
        child for child in children if counts[type(child)] > 1 and (listed or not _is_leaf(child))
    ]


def _auto(model: nn.Module) -> set[nn.Module]:
    total, seen = _size(model), {model}
    blocks: dict[nn.Module, int] = {}
    leftovers: list[nn.Module] = []

    def visit(parent: nn.Module, *, in_block: bool) -> None:
        repeated = _repeated(parent)
        for child in parent.children():
            if child in seen:
                continue
            seen.add(child)
            if child in repeated and not (in_block and _is_leaf(child)):
                blocks[child] = _size(child)
                if blocks[child] * _STACK_SHARE > total:
                    visit(child, in_block=in_block or not isinstance(child, _CONTAINERS))
            else:
                if not in_block and _is_callable(child):
                    leftovers.append(child)
                visit(child, in_block=in_block)

    visit(model, in_block=False)
    # The closure refers to itself, and that cycle would keep the model alive.
    visit = None  # type: ignore[assignment]
    largest = max(blocks.values(), default=0)
    sizes = {block: size for block, size in blocks.items() if size * _SPECK_SHARE >= largest}
    large = statistics.median(sizes.values()) / 2 if sizes else total / 8
    return {*sizes, *(each for each in leftovers if _size(each, recurse=False) >= max(large, 1))}


def _at_least(count: int, model: nn.Module) -> set[nn.Module]:
    heads, seen = set(), set()

    def unclaimed(module: nn.Module) -> int:
        seen.add(module)
        size = _size(module, recurse=False)
        size += sum(unclaimed(child) for child in module.children() if child not in seen)
        if size < count or not _is_callable(module):
            return size
        heads.add(module)
        return 0

    unclaimed(model)
    # The closure refers to itself, and that cycle would keep the model alive.
    unclaimed = None  # type: ignore[assignment]
    return heads


def _size_keyword(function: Callable[..., Any]) -> str | None:
    """What a wrap policy calls the size that it is given. `None` for a predicate on a module."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    recurse = signature.parameters.get("recurse")
    if recurse is None or recurse.default is not recurse.empty:
        return None
    keyword = "unwrapped_params"  # Torch_xla's, and FSDP1's at first.
    keyword = keyword if keyword in signature.parameters else "nonwrapped_numel"
    try:
        signature.bind(module=None, recurse=False, **{keyword: 0})
    except TypeError as error:
        raise ValueError(
            f"units: the wrap policy {function!r:.100} cannot be called ({error}). Give it its "
            "settings with functools.partial."
        ) from None
    return keyword


def _by_policy(policy: Callable[..., bool], keyword: str, model: nn.Module) -> set[nn.Module]:
    """It is asked whether to look inside a module, and then whether what is left makes a unit."""
    heads, seen = set(), set()

    def claimed(module: nn.Module) -> int:
        seen.add(module)
        size = _size(module)
        if not policy(module=module, recurse=True, **{keyword: size}):
            return 0
        inner = sum(claimed(child) for child in module.children() if child not in seen)
        is_head = policy(module=module, recurse=False, **{keyword: size - inner})
        if not is_head or not _is_callable(module):
            return inner
        heads.add(module)
        return size

    claimed(model)
    # The closure refers to itself, and that cycle would keep the model alive.
    claimed = None  # type: ignore[assignment]
    return heads


def is_of_class(module: nn.Module, kind: type | str) -> bool:
    if isinstance(kind, type):
        return isinstance(module, kind)
    return any(base.__name__ == kind for base in type(module).__mro__)


def read_units(value: Any, model: nn.Module) -> Chooser:
    if isinstance(value, str) and value == "auto":
        return _auto
    if type(value) is int and value > 0:
        return lambda root: _at_least(value, root)
    if callable(value) and not isinstance(value, (type, nn.Module)):
        if (keyword := _size_keyword(value)) is not None:
            return lambda root: _by_policy(value, keyword, root)
        return lambda root: {module for module in root.modules() if value(module)}
    kinds = (
        [value]
        if isinstance(value, (str, type)) or not isinstance(value, Iterable)
        else list(value)
    )
    if not all(isinstance(kind, (str, type)) for kind in kinds):
        raise ValueError(
            f"units={value!r:.200} is not understood. Use 'auto', a predicate on a module, classes "
            "or class names, a positive number of parameters, or a wrap policy of FSDP1."
        )
    for kind in kinds:
        if not any(is_of_class(module, kind) for module in model.modules()):
            names = sorted(
                {
                    type(each).__name__
                    for each in model.modules()
                    if any(True for _ in each.parameters())
                }
            )
            raise ValueError(
                f"units: the model has no module of class {getattr(kind, '__name__', kind)!r}. "
                f"Its classes with parameters are {', '.join(names)}. Name one, or use 'auto'."
            )
    return lambda root: {m for m in root.modules() if any(is_of_class(m, kind) for kind in kinds)}
