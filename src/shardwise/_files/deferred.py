"""Lazy tensors over `Stored` values, which record operations instead of running them.

Other libraries' code can then rename, cast, stack and split all of a model's weights while none is
in memory. Afterwards each result is a `Stored`, whose boxes are read straight from the origins
where the operations only moved elements, and computed from full operands otherwise.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import _private
from shardwise._files import boxes
from shardwise._files.boxes import Box
from shardwise._files.stored import InMemoryTensor, Stored, row_major

_aten = torch.ops.aten
_UNCHANGED = (_aten.detach.default, _aten.alias.default)


class Derived(Stored):
    """A `Stored` that is computed from others, its `origins`."""

    def __init__(self, like: Any, origins: Sequence[Stored]) -> None:
        self.shape, self.dtype, self.origins = tuple(like.shape), like.dtype, origins
        self.label = origins[0].label

    def read(self, box: Box, out: Tensor) -> None:
        if out.dtype == self.dtype:
            return self._read(box, out)
        # Go through `self.dtype`, so that the values are rounded as the recorded cast would.
        for piece in boxes.pieces(box, self.dtype.itemsize):
            boxes.view(out, box, piece).copy_(self.get(piece))

    def _read(self, box: Box, out: Tensor) -> None:
        raise NotImplementedError

    def verify(self, box: Box) -> None:
        for origin in self.origins:
            origin.verify(origin.box)


class Cast(Derived):
    def __init__(self, origin: Stored, dtype: torch.dtype) -> None:
        super().__init__(origin, [origin])
        self.dtype = dtype

    def _read(self, box: Box, out: Tensor) -> None:
        self.origins[0].read(box, out)


class _Joined(Derived):
    """The result of `torch.cat` or `torch.stack`."""

    def __init__(self, like: Tensor, origins: Sequence[Stored], dim: int) -> None:
        super().__init__(like, origins)
        self._dim = dim % like.dim()

    def _read(self, box: Box, out: Tensor) -> None:
        dim, end = self._dim, 0
        for origin in self.origins:
            is_stacked = len(origin.shape) < len(self.shape)
            start, end = end, end + (1 if is_stacked else origin.shape[dim])
            common = boxes.overlap(box, boxes.along(box, dim, start, end - start))
            if common is None:
                continue
            target = boxes.view(out, box, common)
            if is_stacked:
                origin.read((*common[:dim], *common[dim + 1 :]), target.select(dim, 0))
            else:
                origin.read(
                    boxes.along(common, dim, common[dim][0] - start, common[dim][1]), target
                )


class _Cutout(Derived):
    """A slice, selection or transposition: a box of the origin, with its dims in any order."""

    def __init__(self, like: Tensor, origin: Stored, starts: list[int], dims: dict[int, int]):
        super().__init__(like, [origin])
        self._starts, self._dims = starts, dims

    @classmethod
    def of(cls, view: Tensor, origin: Stored) -> "_Cutout | None":
        """`view` is a view of a contiguous meta copy of the origin. `None` if it is no box."""
        if view.dtype != origin.dtype or not view.numel():
            return None
        pairs = list(zip(origin.shape, row_major(origin.shape), strict=True))
        starts = [int(view.storage_offset()) // stride % size for size, stride in pairs]
        free = {stride: dim for dim, (size, stride) in enumerate(pairs) if size > 1}
        dims = {}
        for own, (size, stride) in enumerate(zip(view.shape, view.stride(), strict=True)):
            if size > 1:
                dim = free.pop(stride, None)
                if dim is None or starts[dim] + size > origin.shape[dim]:
                    return None
                dims[dim] = own
        return cls(view, origin, starts, dims)

    def _read(self, box: Box, out: Tensor) -> None:
        own = [self._dims.get(dim) for dim in range(len(self._starts))]
        spans = [(0, 1) if dim is None else box[dim] for dim in own]
        inner = tuple((a + b, n) for a, (b, n) in zip(self._starts, spans, strict=True))
        strides = [1 if dim is None else out.stride(dim) for dim in own]
        self.origins[0].read(inner, out.as_strided(boxes.shape_of(inner), strides))


class _Computed(Derived):
    """Any other operation. The latest result is cached, since it is usually read in pieces."""

    _lock = threading.RLock()
    latest: "tuple[_Computed, Tensor] | None" = None

    def __init__(self, like: Tensor, origins: Sequence[Stored], compute: Callable[[], Tensor]):
        super().__init__(like, origins)
        self._compute = compute

    def _read(self, box: Box, out: Tensor) -> None:
        with self._lock:
            if _Computed.latest is None or _Computed.latest[0] is not self:
                forget()
                _Computed.latest = (self, self._compute())
            out.copy_(boxes.view(_Computed.latest[1], self.box, box))


def forget() -> None:
    _Computed.latest = None


def origins_of(stored: Stored) -> list[Stored]:
    """The tensors in files or in memory that `stored` is computed from."""
    if not isinstance(stored, Derived):
        return [stored]
    return [leaf for origin in stored.origins for leaf in origins_of(origin)]


class Deferred(Tensor):
    """A tensor that owns a `Stored` instead of memory, and poses as contiguous on the CPU."""

    __torch_function__ = _private.NO_TORCH_FUNCTION
    stored: Stored
    _as_view: Callable[[], Tensor] | None

    def __new__(
        cls, stored: Any, as_view: Callable[[], Tensor] | None = None, **kwargs: Any
    ) -> Any:
        if isinstance(stored, Tensor):  # For `type(parameter)(values)`.
            return torch.nn.Parameter(stored, **kwargs)
        new = _private.empty_wrapper(cls, stored.shape, stored.dtype)
        new.stored, new._as_view = stored, as_view
        return new

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})"

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        value = Deferred(stored_of(value))
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.stored, self._as_view = value.stored, None

    def tolist(self) -> Any:
        return self.stored.get().tolist()

    def pin(self) -> Tensor:
        """Load this tensor and its base into memory for good, so that it can be edited in place."""
        if not isinstance(self.stored, InMemoryTensor):
            self.stored = InMemoryTensor(self._as_view() if self._as_view else self.stored.get())
        return self.stored.tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in _UNCHANGED:
            return Deferred(args[0].stored, args[0].pin)
        if func is _private.CONVERT or func is _aten.clone.default:
            return Deferred(Cast(args[0].stored, kwargs.get("dtype") or args[0].dtype))
        if func is _aten.equal.default:
            return _equal(*map(stored_of, args))
        if func is _aten.stack.default and (stacked := _stack_of_equals(*args, **kwargs)):
            return Deferred(stacked)
        if _private.mutates(func):
            result = _call(func, (args, kwargs), Deferred, Deferred.pin)
            return args[0] if torch.Tag.inplace_view not in func.tags and args else result
        try:
            given = _private.map_leaves(_as_meta, (args, kwargs))
            shapes = func(*given[0], **given[1])
        except (NotImplementedError, RuntimeError):
            shapes = None
        results = shapes if isinstance(shapes, (list, tuple)) else [shapes]
        known = all(isinstance(each, Tensor) and each.is_meta for each in results)
        if not known or torch.Tag.nondeterministic_seeded in func.tags:
            # It depends on the values, draws random numbers, or makes a new tensor.
            return _call(func, (args, kwargs), Deferred, lambda each: each.stored.get())
        made = [
            _record(func, args, kwargs, like, None if like is shapes else index)
            for index, like in enumerate(results)
        ]
        return made[0] if isinstance(shapes, Tensor) else type(shapes)(made)  # type: ignore[misc]


def stored_of(tensor: Tensor) -> Stored:
    return tensor.stored if isinstance(tensor, Deferred) else InMemoryTensor(tensor.detach())


def _as_meta(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


def _stack_of_equals(tensors: Sequence[Tensor], dim: int = 0) -> Stored | None:
    """A shortcut for a layer's hundreds of experts, since torch's meta kernel is slow for each."""
    parts = list(map(stored_of, tensors))
    if len({(each.shape, each.dtype) for each in parts}) > 1 or 0 in parts[0].shape:
        return None
    like = _as_meta(tensors[0]).expand(len(parts), *parts[0].shape).movedim(0, dim)
    return _Joined(like, parts, dim)


def _call(func: Any, given: Any, kind: type, value_of: Callable[[Any], Tensor]) -> Any:
    args, kwargs = _private.map_leaves(lambda x: value_of(x) if isinstance(x, kind) else x, given)
    return func(*args, **kwargs)


def _record(func: Any, args: Any, kwargs: Any, like: Tensor, index: int | None) -> Deferred:
    def pick(result: Any) -> Tensor:
        return result if index is None else result[index]

    given = _private.map_leaves(
        lambda each: each.stored if isinstance(each, Deferred) else each, (args, kwargs)
    )
    origins = [each for each in _private.leaves_of(given) if isinstance(each, Stored)]
    stored: Stored | None = None
    if func in (_aten.cat.default, _aten.stack.default):
        parts = [stored_of(each) for each in args[0] if each.numel()]
        if parts:
            stored = _Joined(like, parts, args[1] if len(args) > 1 else 0)
    elif func.is_view:
        stored = _Cutout.of(like, origins[0])
    stored = stored or _Computed(
        like, origins, lambda: pick(_call(func, given, Stored, Stored.get))
    )
    if not func.is_view:
        return Deferred(stored)
    return Deferred(stored, lambda: pick(_call(func, (args, kwargs), Deferred, Deferred.pin)))


def _equal(one: Stored, other: Stored) -> bool:
    if one.shape != other.shape:
        return False
    plain = [each.origins[0] if isinstance(each, Cast) else each for each in (one, other)]
    if plain[0] is plain[1] and one.dtype == other.dtype:
        return True
    pieces = boxes.pieces(one.box, one.dtype.itemsize)
    return all(torch.equal(one.get(piece), other.get(piece)) for piece in pieces)
