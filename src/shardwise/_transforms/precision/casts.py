"""Finding and casting the tensors in arguments and outputs of any shape."""

import dataclasses
import operator
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils.rnn import PackedSequence

from shardwise import _hf_conventions, _private
from shardwise._comm.offload import moved
from shardwise._options import is_packed
from shardwise._transforms.precision import late_casts

MAX_DEPTH = 16
_OPAQUE = (str, bytes, int, float, type, type(None), nn.Module, torch.optim.Optimizer)


PROJECTIONS = (nn.Linear, _private.Convolution, nn.RNNBase)


def matched(value: Any, weight: Tensor) -> Any:
    """The model may make fp32 tensors of its own, which in one process fit its weights."""
    if type(value) not in (Tensor, type(weight)) or value.dtype == weight.dtype:
        return value
    if not late_casts.is_castable(value):
        return value
    if not late_casts.is_castable(weight) or is_packed(weight):
        is_marked = not torch.compiler.is_compiling() and late_casts.is_marked(value)
        return late_casts.narrowed(value) if is_marked else value
    return value if torch.is_autocast_enabled(value.device.type) else value.to(weight.dtype)


def match_input(module: Any, args: Any) -> Any:
    if not args:
        return args
    if not isinstance(module, nn.RNNBase):
        return (matched(args[0], module.weight), *args[1:])
    # An RNN checks the dtype in Python, before any operation.
    first, weight = args[0], cast(Tensor, module.weight_ih_l0)
    if isinstance(first, PackedSequence):
        return (first._replace(data=matched(first.data, weight)), *args[1:])
    return (matched(first, weight), *args[1:])


def match_inputs(modules: Iterable[nn.Module]) -> None:
    """For modules that the engine does not wrap."""
    for module in modules:
        if isinstance(module, PROJECTIONS):
            module.register_forward_pre_hook(match_input)


def tensors_in(value: Any, *, objects: bool) -> Iterator[Tensor]:
    """Searches containers and dataclasses, and with `objects` the attributes of anything."""
    stack, seen = [(value, MAX_DEPTH)], set()
    while stack:
        value, depth = stack.pop()
        if isinstance(value, Tensor):
            yield value
        elif depth and not isinstance(value, _OPAQUE) and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, (tuple, list, deque, set)):
                stack += [(each, depth - 1) for each in value]
            elif isinstance(value, (dict, UserDict)):
                stack += [(each, depth - 1) for each in value.values()]
            elif dataclasses.is_dataclass(value):
                stack += [(each, depth - 1) for each in _fields(value).values()]
            elif objects and not callable(value):
                # Not far: an object may lead to all that the program has.
                stack += [
                    (each, min(depth - 1, 2)) for each in getattr(value, "__dict__", {}).values()
                ]


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    """XLA has no pinned memory."""
    return tensor.to(device) if device.type == "xla" else moved(tensor, device)


class Cast:
    """Casts floating-point tensors, and moves all. Mutable containers stay the same objects."""

    def __init__(self, dtype: torch.dtype | None, device: torch.device | None = None) -> None:
        self._dtype, self._device = dtype, device
        self._done: dict[int, Any] = {}
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._originals: dict[int, tuple[Any, Any]] = {}
        self._changed: list[Any] = []

    def __call__(self, value: Any, depth: int = MAX_DEPTH) -> Any:
        if isinstance(value, _OPAQUE) or not depth:
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value
            new = self._done[id(value)] = self._convert(value, depth - 1)
            if new is not value:
                self._originals[id(new)] = (new, value)
        return self._done[id(value)]

    def _convert(self, value: Any, depth: int) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value, self._dtype)
        if isinstance(value, PackedSequence) and self._device is not None:
            value = cast(Any, value).to(self._device)  # Its batch sizes stay on the host.
            return value._replace(data=self(value.data))
        if isinstance(value, tuple):
            items = [self(each, depth) for each in value]
            if all(map(operator.is_, items, value)):
                return value
            return value._make(items) if hasattr(value, "_make") else type(value)(items)
        if _replace_in(value, lambda each: self(each, depth)):
            self._changed.append(value)
        return value

    def _tensor(self, value: Tensor, dtype: torch.dtype | None) -> Tensor:
        dtype = dtype if dtype and late_casts.is_castable(value) else value.dtype
        device = self._device if self._device and not value.is_meta else value.device
        if isinstance(value, DTensor) or (device, dtype) == (value.device, value.dtype):
            return value
        if torch.is_inference_mode_enabled():
            with _private.hidden():  # So that the copy has a version, which shows an edit.
                new = _moved(value, device).to(dtype)
        else:
            new = _moved(value, device).to(dtype)
        self._tensors.append((value, new))
        return new

    def only_moved(self, value: Any) -> Any:
        return _moved(value, self._device) if self._device and isinstance(value, Tensor) else value

    def restore_containers(self) -> None:
        for container in self._changed:
            _replace_in(container, lambda each: self._originals.get(id(each), (None, each))[1])

    def undo(self) -> None:
        """Give the caller its own tensors back, with any edits that the model made in place."""
        self.restore_containers()
        for original, new in self._tensors:
            if _private.version(new) and not (original.is_leaf and original.requires_grad):
                self._refuse_overlap(original)
                edited = new.to(original.device)
                original.copy_(torch.where(edited == original.to(new.dtype), original, edited))

    def _refuse_overlap(self, edited: Tensor) -> None:
        others = (each for each, _ in self._tensors if each is not edited)
        if any(_overlap(edited, each) for each in others):
            raise RuntimeError(
                "The forward edits an argument in place that shares memory with another, and it "
                "was given separate copies of them. Move and cast the batch before you slice it."
            )


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors have an element in common."""
    if any(each.layout != torch.strided for each in (first, second)):
        return False
    if first.untyped_storage() is not second.untyped_storage() or first.dtype != second.dtype:
        return False
    used = torch.zeros(first.untyped_storage().nbytes(), dtype=torch.bool, device="cpu")
    used.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(used.as_strided(second.shape, second.stride(), second.storage_offset()).any())


def cast_arguments(cast: Cast, args: Any, kwargs: Any, depth: int = MAX_DEPTH) -> tuple[Any, Any]:
    named = dict(kwargs)
    for key, each in kwargs.items():
        if key == _hf_conventions.LOSS_DIVISOR:
            named[key] = cast.only_moved(each)
        elif not isinstance(each, _OPAQUE):
            named[key] = cast(each, depth)
    return [cast(each, depth) for each in args], named


def _replace_in(container: Any, replace: Callable[[Any], Any]) -> bool:
    put: Callable[[Any, Any, Any], None] = operator.setitem
    items: Mapping[Any, Any]
    if isinstance(container, (list, deque)):
        items = dict(enumerate(container))
    elif isinstance(container, (dict, UserDict)):
        items = dict(container.items())
    elif dataclasses.is_dataclass(container):
        items, put = _fields(container), object.__setattr__
    else:
        return False
    changed = False
    for key, old in items.items():
        if (new := replace(old)) is not old:
            put(container, key, new)
            changed = True
    return changed
