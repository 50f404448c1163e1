"""Reading a pickle as data.

This imports nothing and calls only what the caller allows. An `Unpickler` with `find_class` would
still let a file set attributes on the allowed classes, and ask for gigabytes with five bytes.
"""

import collections
import pickletools
from collections.abc import Callable, Mapping
from typing import Any

from shardwise._files import checks
from shardwise._files.checks import RefusedError

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"),
    *("BINSTRING", "SHORT_BINSTRING", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_FRESH: dict[str, Callable[[], Any]] = {
    **{"NEWTRUE": lambda: True, "NEWFALSE": bool},
    **{"EMPTY_LIST": list, "EMPTY_TUPLE": tuple, "EMPTY_DICT": dict, "EMPTY_SET": set},
}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class Record:
    """An inert placeholder for a pickled object: its constructor's arguments and its state."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = {}

    def __getitem__(self, name: str) -> Any:
        return self.state[name]


def _key(value: Any) -> Any:
    """Refuse nested tuples as keys: hashing them can overflow the stack, or never end."""
    if isinstance(value, tuple) and any(isinstance(each, tuple) for each in value):
        raise ValueError("a key is nested")
    return value


def _mapping(kind: type) -> Callable[..., Any]:
    def make(items: Any = ()) -> Any:
        pairs = items.items() if isinstance(items, dict) else items
        return kind({_key(key): value for key, value in pairs})

    return make


def _encode(text: str, encoding: str) -> bytes:
    """Pickle protocol 2 stores bytes as a call of `codecs.encode`."""
    return text.encode({"latin1": "latin1"}[encoding])


_PLAIN: dict[str, Any] = {
    "collections.OrderedDict": _mapping(collections.OrderedDict),
    "collections.Counter": _mapping(collections.Counter),
    "builtins.set": lambda items=(): set(map(_key, items)),
    "builtins.complex": lambda real, imaginary: complex(float(real), float(imaginary)),
    "builtins.bytes": lambda: b"",
    "_codecs.encode": _encode,
}


def load(file: Any, allowed: Mapping[str, Any], persistent: Callable[[Any], Any] = str) -> Any:
    """Read one pickle from the file's position. `allowed` maps its globals to what to use."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def since(start: int) -> list[Any]:
        if not 0 <= start <= len(stack):
            raise ValueError("the pickle's stack is empty")
        items = stack[start:]
        del stack[start:]
        return items

    for op, argument, _ in pickletools.genops(file):
        name = op.name
        if name in _LITERALS:
            stack.append(argument)
        elif name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            memo[len(memo) if argument is None else argument] = stack[-1]  # type: ignore[index]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])  # type: ignore[index]
        elif name == "MARK":
            marks.append(len(stack))
        elif name in _FRESH:
            stack.append(_FRESH[name]())
        elif name in _TUPLES or name == "TUPLE":
            start = len(stack) - _TUPLES[name] if name in _TUPLES else marks.pop()
            stack.append(tuple(since(start)))
        elif name in ("SETITEM", "SETITEMS"):
            items = since(len(stack) - 2 if name == "SETITEM" else marks.pop())
            for key, value in zip(items[::2], items[1::2], strict=True):
                _of(dict, stack[-1])[_key(key)] = value
        elif name in ("APPEND", "APPENDS"):
            items = since(len(stack) - 1 if name == "APPEND" else marks.pop())
            _of(list, stack[-1]).extend(items)
        elif name == "ADDITEMS":
            items = since(marks.pop())
            _of(set, stack[-1]).update(map(_key, items))
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            parts = str(argument).split(" ") if name == "GLOBAL" else since(len(stack) - 2)
            stack.append(_find(".".join(parts), allowed))
        elif name in ("REDUCE", "NEWOBJ"):
            make, arguments = since(len(stack) - 2)
            stack.append(make(*_of(tuple, arguments)))
        elif name == "BUILD":
            state = stack.pop()
            if isinstance(stack[-1], Record):  # Other objects' attributes are not needed.
                stack[-1].state = state
        elif name == "BINPERSID":
            stack.append(persistent(stack.pop()))
        elif name == "POP":
            stack.pop()
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise RefusedError(
                f"has the pickle instruction {name}, which is not allowed. {_WHAT_TO_DO}"
            )
        if len(stack) + len(memo) > checks.MAX_VALUES:
            raise RefusedError(f"holds more than {checks.MAX_VALUES:,} values, the limit.")
    return stack.pop()


_WHAT_TO_DO = (
    "Unpickling can run any code, so shardwise reads only tensors and plain values. If you trust "
    "the file, open it with torch, and save the state dict alone."
)


def _of(kind: type, value: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"the pickle has a {type(value).__name__} in place of a {kind.__name__}")
    return value


def _find(name: str, allowed: Mapping[str, Any]) -> Any:
    name = name.replace("__builtin__.", "builtins.")
    if name in allowed or name in _PLAIN:
        return allowed.get(name, _PLAIN.get(name))
    raise RefusedError(f"is a pickle that names {name:.200}, which is not allowed. {_WHAT_TO_DO}")
