"""Tensors that a module keeps as plain attributes, which are neither parameters nor buffers.

Nothing initialises one that is on the meta device, and torch lets some products with it return
uninitialised memory. It may be unused, or be replaced in time, so the error comes at its use.
"""

import collections
import contextlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from shardwise import _private
from shardwise._modules.module_state import ModuleState

_DEPTH = 12
_NAME = "shardwise_attribute"
_OPAQUE = (ModuleState, type, types.ModuleType, types.FunctionType, types.MethodType)
_ONLY_DESCRIBE = ("_like", "_as", "is_same_size", "_has_compatible_shallow_copy_type")


def _contents(value: Any) -> tuple[list[tuple[str, Any]], int]:
    """What it holds, and the depth that this counts for. No code of the object's own runs."""
    kind = type(value)
    if issubclass(kind, dict):
        return [(f"[{key!r}]", item) for key, item in dict.items(value)], 1
    if issubclass(kind, (list, tuple, collections.deque)):
        return [(f"[{index}]", item) for index, item in enumerate(value)], 1
    if issubclass(kind, nn.Module):  # One that is in a plain list, and so no part of the model.
        tables = (_private.parameters_of, _private.buffers_of, _private.children_of)
        return [(f".{k}", v) for table in tables for k, v in dict.items(table(value))], 1
    if not issubclass(kind, _OPAQUE):
        with contextlib.suppress(AttributeError):
            own = object.__getattribute__(value, "__dict__")
            return [(f".{key}", item) for key, item in own.items()], _DEPTH // 3
    return [], 0


def tensors_of(modules: Mapping[nn.Module, str]) -> Iterator[tuple[str, Tensor]]:
    """Each once, with its name. Also those in lists, dicts and the attributes of other objects."""
    seen = set(map(id, modules))

    def search(value: Any, name: str, depth: int) -> Iterator[tuple[str, Tensor]]:
        if id(value) in seen or depth > _DEPTH:
            return
        seen.add(id(value))
        if issubclass(type(value), Tensor):
            yield name, value
            return
        items, cost = _contents(value)
        for suffix, item in items:
            yield from search(item, name + suffix, depth + cost)

    for module, prefix in modules.items():
        tables = _private.tables_of(module)
        for key, value in vars(module).items():
            if key not in tables:
                yield from search(value, f"{prefix}.{key}" if prefix else key, 0)


class MetaAttribute(Tensor):
    """Such an attribute, or what is computed from it. It refuses to meet real tensors."""

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tensors = [each for each in _private.leaves_of((args, kwargs)) if isinstance(each, Tensor)]
        name = next((vars(e)[_NAME] for e in tensors if isinstance(e, MetaAttribute)), "A tensor")
        called = _private.name_of(func)[0]
        error = RuntimeError(
            f"{name} is still on the meta device, and has no values for {called}. Sharding does "
            "not initialise plain tensor attributes or what is ignored. Build the model under "
            "shardwise.deferred_init(), or assign a real tensor there."
        )
        with _private.no_subclass_torch_function():
            meets_real = any(not each.is_meta and each.dim() for each in tensors)
            if meets_real and not called.endswith(_ONLY_DESCRIBE):
                raise error
            try:
                result = func(*args, **(kwargs or {}))
            except (RuntimeError, TypeError) as cause:  # As from `item` or `to`.
                raise error from cause
        for each in _private.leaves_of(result):
            _guard(each, name)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()


class MetaParameter(MetaAttribute, nn.Parameter):
    """A parameter that is ignored, or is only in a plain list."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with _private.no_subclass_torch_function():
            new = nn.Parameter(self.detach().clone(), self.requires_grad)
        _guard(new, vars(self)[_NAME])
        return new


def _guard(value: Any, name: str) -> None:
    if type(value) in (Tensor, nn.Parameter) and value.is_meta:
        value.__class__ = MetaAttribute if type(value) is Tensor else MetaParameter
        vars(value)[_NAME] = name


def registered(modules: Mapping[nn.Module, str]) -> Iterator[tuple[str, Tensor]]:
    """Their parameters and buffers."""
    for module, prefix in modules.items():
        yield from module.named_parameters(prefix, recurse=False)
        yield from module.named_buffers(prefix, recurse=False)


def guard_meta(modules: Mapping[nn.Module, str], *, awaits_to_empty: bool) -> None:
    """After sharding, when a parameter or buffer is still meta only if it was ignored.

    Under `fully_shard` they all are, and a parameter in a list may be an outer module's.
    """
    for name, tensor in (*(() if awaits_to_empty else registered(modules)), *tensors_of(modules)):
        if not (awaits_to_empty and isinstance(tensor, nn.Parameter)):
            _guard(tensor, name)
