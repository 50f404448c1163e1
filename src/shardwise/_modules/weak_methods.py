"""Bound methods that a module can keep as attributes, without keeping itself alive.

An ordinary one would be a reference cycle, and `del model` would free nothing until a garbage
collection. These refer to their module weakly. A method that is held elsewhere, as after
`f = model.forward; del model`, must still keep its module, which can die in two ways:

- Its last reference goes. `nn.Module.__del__` then looks for such a method, and if there is one
  makes the reference strong for good.
- It is in a cycle of the user's, and is collected. The collector clears weak references before it
  calls `__del__`, so all references are strong for as long as a collection runs.
"""

import copy
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from shardwise import _private


class _Reference:
    """From all the methods of one module to that module."""

    __slots__ = ("__weakref__", "is_kept", "strong", "weak")

    def __init__(self, module: nn.Module) -> None:
        self.weak = weakref.ref(module)
        self.strong: nn.Module | None = None
        self.is_kept = False


_references: "weakref.WeakValueDictionary[int, _Reference]" = weakref.WeakValueDictionary()
"""By the id of the module."""
_young: list["weakref.ref[_Reference]"] = []
"""Those made since the last collection. The frequent, small collections free no older module."""
_strong: list["weakref.ref[_Reference]"] = []
"""Those that are strong for the running collection."""
_HAS_GENERATIONS = not sysconfig.get_config_var("Py_GIL_DISABLED")


class WeakMethod:
    """It passes for a bound method, also to `inspect` and `isinstance`."""

    __slots__ = ("__func__", "__weakref__", "_reference")

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        reference = _references.get(id(module))
        if reference is None or reference.weak() is not module:
            reference = _references[id(module)] = _Reference(module)
            _young.append(weakref.ref(reference))
        self.__func__, self._reference = function, reference

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self._reference.weak(), *args, **kwargs)

    @property
    def __self__(self) -> Any:
        return self._reference.weak()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.MethodType

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self.__func__.__doc__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)

    def _plain(self) -> types.MethodType:
        return types.MethodType(self.__func__, self.__self__)

    def __eq__(self, other: object) -> bool:
        return self._plain() == (other._plain() if type(other) is WeakMethod else other)

    def __hash__(self) -> int:
        return hash(self._plain())

    def __repr__(self) -> str:
        return repr(self._plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return bind(self.__func__, copy.deepcopy(self.__self__, memo))


_private.opaque(WeakMethod.__call__, recursive=False)


def bind(function: Callable[..., Any], module: nn.Module) -> Any:
    """A class with a `__del__` of its own gets an ordinary method, since ours would not run."""
    finalizers = [vars(each)["__del__"] for each in type(module).__mro__ if "__del__" in vars(each)]
    return (WeakMethod if finalizers == [finalize] else types.MethodType)(function, module)


@_private.opaque
def finalize(module: nn.Module, base: Any = nn.Module, is_exit: Any = sys.is_finalizing) -> None:
    """The defaults are for the interpreter's exit, when globals may be gone."""
    if (inherited := getattr(super(base, module), "__del__", None)) is not None:
        inherited()  # That of a mixin which comes after `nn.Module`.
    elif not is_exit() and id(module) in _references:
        _keep_if_held(module)


def _keep_if_held(module: nn.Module) -> None:
    """Once the module's attributes are ordinary methods, only one held elsewhere is left."""
    own = vars(module)
    names = [k for k, v in own.items() if type(v) is WeakMethod and v.__self__ is module]
    own.update({name: own[name]._plain() for name in names})
    if (reference := _references.get(id(module))) is not None:
        reference.is_kept, reference.strong = True, module
    else:
        for name in names:
            del own[name]


@_private.opaque
def around_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "start":
        is_small = info["generation"] == 0 and _HAS_GENERATIONS
        _strong[:] = _young if is_small else _references.valuerefs()
        _young.clear()
    for known in _strong:
        if (reference := known()) is not None and not reference.is_kept:
            reference.strong = reference.weak() if phase == "start" else None
    if phase == "stop":
        _strong.clear()
