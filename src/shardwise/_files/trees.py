"""Nested plain values as JSON, with their exact types, so that our own files need no pickle.

JSON's own types stand for themselves. Anything else is an object with one key, its kind.
"""

import base64
import collections
import copy
import datetime
import fractions
import math
import pathlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from shardwise._files import checks
from shardwise._files.stored import Stored

KeyPath = tuple[str | int, ...]
"""Where a value is in a nested state dict. Its name is these keys, joined by dots."""


class StateOf(NamedTuple):
    """Marks the result of an object's `state_dict()`, to tell it from a plain dict."""

    state: Any


_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_MAPPINGS = {"dict": dict, "OrderedDict": collections.OrderedDict, "Counter": collections.Counter}
_FACTORIES = {each.__name__: each for each in (list, dict, set, int, float, str, bool, tuple)}


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _array(array: numpy.ndarray) -> list[Any]:
    return [array.dtype.str, array.shape, _text(array.tobytes())]


def _from_array(given: list[Any]) -> Any:
    dtype, shape, data = given
    if not numpy.dtype(str(dtype)).itemsize:
        return numpy.ndarray(shape, str(dtype))
    return numpy.frombuffer(base64.b64decode(data), str(dtype)).reshape(shape).copy()


def _from_scalar(given: list[Any]) -> Any:
    """Taking text out of an array would drop its trailing NULs."""
    dtype = numpy.dtype(str(given[0]))
    data = base64.b64decode(given[2])[: dtype.itemsize]
    if dtype.kind == "U":
        return numpy.str_(
            data.decode(f"utf-32-{'be' if dtype.str[0] == '>' else 'le'}", "surrogatepass")
        )
    return numpy.bytes_(data) if dtype.kind == "S" else _from_array(given)[()]


def _iso(kind: Any) -> tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]:
    return kind, kind.isoformat, kind.fromisoformat


def _datetime(text: str) -> datetime.datetime:
    """A final slash marks the second of two equal local times."""
    return datetime.datetime.fromisoformat(text.rstrip("/")).replace(fold=int(text.endswith("/")))


def _fields(kind: Any, *names: str) -> tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]:
    return kind, lambda value: [getattr(value, each) for each in names], lambda given: kind(*given)


_LEAVES: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, _text, base64.b64decode),
    "bytearray": (bytearray, _text, lambda text: bytearray(base64.b64decode(text))),
    "range": _fields(range, "start", "stop", "step"),
    "Fraction": _fields(fractions.Fraction, "numerator", "denominator"),
    "timedelta": _fields(datetime.timedelta, "days", "seconds", "microseconds"),
    "datetime": (datetime.datetime, lambda value: value.isoformat() + "/" * value.fold, _datetime),
    "date": _iso(datetime.date),
    "Path": (type(pathlib.Path()), str, pathlib.Path),
    "dtype": (torch.dtype, checks.dtype_name, checks.DTYPES.__getitem__),
    "device": _fields(torch.device, "type", "index"),
    "ndarray": (numpy.ndarray, _array, _from_array),
    "scalar": (numpy.generic, _array, _from_scalar),
}
_KINDS: dict[Any, str] = {
    **{kind: name for name, kind in (_COLLECTIONS | _MAPPINGS).items()},
    **{kind: name for name, (kind, _, _) in _LEAVES.items()},
}


def encode(value: Any, path: KeyPath, name_of: Callable[[Tensor, KeyPath], str]) -> Any:
    """Return `value` as JSON. A tensor is replaced by the name that `name_of` gives it."""
    if len(path) > checks.MAX_DEPTH:
        raise ValueError(
            f"{dotted(path[:4])} contains itself, or is nested more than {checks.MAX_DEPTH} deep."
        )

    def listed(items: Iterable[Any]) -> list[Any]:
        return [encode(each, (*path, index), name_of) for index, each in enumerate(items)]

    def pairs() -> list[Any]:
        return [
            [encode(key, (*path, "keys"), _no_tensor), encode(each, (*path, str(key)), name_of)]
            for key, each in value.items()
        ]

    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if isinstance(value, Tensor):
        return {"tensor": name_of(value, path)}
    if kind is list:
        return listed(value)
    if kind is StateOf:
        return {"state": encode(value.state, path, name_of)}
    if kind is collections.deque:
        return {"deque": [listed(value), value.maxlen]}
    if kind is collections.defaultdict:
        factory = value.default_factory
        if factory in _FACTORIES.values():
            return {"defaultdict": [pairs(), factory.__name__]}
    name = "scalar" if isinstance(value, numpy.generic) else _KINDS.get(kind)
    if name in _MAPPINGS:
        return {name: pairs()}
    if name in _COLLECTIONS:
        return {name: listed(sorted(value, key=repr) if name.endswith("set") else value)}
    if name is not None and (name not in ("ndarray", "scalar") or value.dtype.kind in "biufcSU"):
        return {name: _LEAVES[name][1](value)}
    raise ValueError(
        f"{dotted(path)} is a {kind.__name__}, which only a pickle could hold. Pass tensors, "
        "numbers, text and built-in containers, or an object with state_dict() and "
        "load_state_dict() that gives those."
    )


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _no_tensor(_: Tensor, path: KeyPath) -> str:
    raise ValueError(f"{dotted(path[:-1])} has a tensor for a key. Use its name.")


def decode(tree: Any, tensor: Callable[[str], Stored]) -> Any:
    if isinstance(tree, list):
        return [decode(each, tensor) for each in tree]
    if not isinstance(tree, dict):
        return tree
    ((name, given),) = tree.items()
    if name in _LEAVES:
        return _LEAVES[name][2](given)
    if name == "tensor":
        return tensor(given)
    if name == "defaultdict":
        return collections.defaultdict(_FACTORIES[given[1]], decode(given[0], tensor))
    inner = decode(given, tensor)
    if name == "state":
        return StateOf(inner)
    if name == "deque":
        return collections.deque(*inner)
    return _MAPPINGS[name](dict(inner)) if name in _MAPPINGS else _COLLECTIONS[name](inner)


def mapped(value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """Copy a container with `change(key, item)` for each item. Return other values unchanged."""
    if isinstance(value, dict):
        new = copy.copy(value)
        for key, item in value.items():
            new[key] = change(key, item)
        return new
    if type(value) not in (list, tuple, collections.deque):
        return value
    items = [change(index, item) for index, item in enumerate(value)]
    return type(value)(items, *([value.maxlen] if type(value) is collections.deque else []))
