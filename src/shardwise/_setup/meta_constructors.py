"""Reading a module's constructor for what leaves no trace on a meta tensor.

An edit through `.data` moves no version counter, `trunc_normal_` and `orthogonal_` return at once,
and `torch.Tensor(n, n)` ignores the meta device. The bytecode still names them, and is there even
where the source is not.
"""

import dis
import functools
import inspect
import itertools
import re
import types
from collections.abc import Iterator
from dataclasses import dataclass, field

DEFAULT_INITIALISERS = ("reset_parameters", "_reset_parameters", "init_weights", "_init_weights")
_SKIP_META = {"trunc_normal_", "orthogonal_", "dirac_", "sparse_"}
_LEGACY_TYPE = re.compile("(Float|Double|Half|BFloat16)?Tensor")
_IN_PLACE = re.compile(r"[a-z][a-z0-9_]*[a-z0-9]_")
_DECORATED = (staticmethod, classmethod)
_NAMES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")


@dataclass
class Constructor:
    """What a class's `__init__` names, with the helpers that it calls."""

    loads: set[str] = field(default_factory=set)
    stores: set[str] = field(default_factory=set)
    hidden_edit: str | None = None
    """An initialiser that meta tensors do not show."""
    has_legacy_tensor: bool = False
    transformers_edits: bool = False
    """Whether code of transformers edits tensors there, which `_init_weights` then repeats."""


def is_from(kind: object, *packages: str) -> bool:
    return (getattr(kind, "__module__", None) or "").partition(".")[0] in packages


@functools.lru_cache(maxsize=1024)
def read(kind: type) -> Constructor:
    found = Constructor()
    waiting = [vars(base).get("__init__") for base in kind.__mro__]
    seen = set()
    while waiting:
        function = waiting.pop()
        if isinstance(function, types.FunctionType):
            function = inspect.unwrap(function)
        if not isinstance(function, types.FunctionType) or function in seen:
            continue
        seen.add(function)
        if is_from(function, "torch", "shardwise"):
            continue
        # Transformers sets every weight in `_init_weights`, whatever its constructors do.
        is_trusted = is_from(function, "transformers")
        for code in _with_nested(function.__code__):
            names = _scan(code, found, is_trusted=is_trusted)
            if is_trusted and any(_IN_PLACE.fullmatch(e) or "reset" in e for e in names):
                found.transformers_edits = True
            for name in names.difference(DEFAULT_INITIALISERS, ["post_init"]):
                helper = inspect.getattr_static(kind, name, function.__globals__.get(name))
                waiting.append(helper.__func__ if type(helper) in _DECORATED else helper)
    return found


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _with_nested(each)


def _scan(code: types.CodeType, found: Constructor, *, is_trusted: bool) -> set[str]:
    """Add to `found`, and return the names that this code loads."""
    steps = [e for e in dis.get_instructions(code) if e.opname not in ("PUSH_NULL", "EXTENDED_ARG")]
    loads, after_data = set(), False
    for step, following in itertools.pairwise(steps):
        name, edit = step.argval, None
        if step.opname in _NAMES:
            loads.add(name)
            # Arguments follow a call, and none follows the type in `isinstance(x, torch.Tensor)`.
            is_call = following.opname.startswith("LOAD_")
            found.has_legacy_tensor |= is_call and bool(_LEGACY_TYPE.fullmatch(name))
            after_data |= name == "data"
            if name.lstrip("_") in _SKIP_META:
                edit = name
            elif after_data and _IN_PLACE.fullmatch(name) and name != "requires_grad_":
                edit = f".data.{name}"
            elif name == "data" and any(_IN_PLACE.fullmatch(each) for each in loads):
                edit = ".data"  # As in `nn.init.zeros_(weight.data)`.
        elif step.opname == "STORE_ATTR":
            if not is_trusted:
                found.stores.add(name)
            edit, after_data = ".data =" if name == "data" else None, False
        elif step.opname == "STORE_SUBSCR" and after_data:
            edit = ".data[...] ="
        if edit and not is_trusted:
            found.hidden_edit = found.hidden_edit or edit
    if not is_trusted:
        found.loads |= loads
    return loads
