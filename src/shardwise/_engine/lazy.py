"""Parameters that the model reaches other than by `module.weight`: through `parameters()`, a
list of its own, an argument, or a reference from before sharding."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._engine.unit import Weight, weight_of

COMPUTED_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag"}
_ALIASES = {"data", "detach"}
DESCRIPTIONS = {
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "get_device"),
    *("is_floating_point", "is_complex", "is_contiguous", "is_inference", "is_signed", "is_conj"),
    *("data_ptr", "untyped_storage", "storage_offset", "retain_grad", "backward", "grad"),
    *("register_hook", "register_post_accumulate_grad_hook", "_has_compatible_shallow_copy_type"),
    *("__len__", "__hash__", "__repr__", "__format__", "__dir__", "__deepcopy__", "__reduce_ex__"),
}  # fmt: skip
_NAMING_THE_CLASS = {"__repr__", "__deepcopy__", "__reduce_ex__", "grad", "backward"}
_PLACES = {"device", "get_device", "is_cpu", "is_cuda"}
_FACTORIES = {"new", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"}
_AUGMENTED = {
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__idiv__",
    "__ipow__",
    "__setitem__",
}


def is_in_place(name: str) -> bool:
    return (name.endswith("_") and not name.endswith("__")) or name in _AUGMENTED


class Lazy(DTensor):
    """The class of a shard while a model runs: computing with it gathers the weight."""

    __slots__ = ()

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = (args, kwargs or {})
        tensors = [each for each in _private.leaves_of(given) if isinstance(each, Tensor)]
        weights = [weight for each in tensors if (weight := weight_of(each)) is not None]
        runtime = weights[0].unit.runtime
        name, access = _private.name_of(func)
        first = weight_of(tensors[0])
        if first is not None and name in _FACTORIES:
            return func(
                torch.empty(0, dtype=_seen_dtype(first), device=runtime.link.device),
                *args[1:],
                **given[1],
            )
        if first is not None and name in _PLACES and runtime.computing and first.unit.settings.host:
            return func(torch.empty(0, device=runtime.link.device))
        if first is not None and name == "dtype":
            return _seen_dtype(first)

        edits = first is not None and (is_in_place(name) or access == "__set__" or name in _ALIASES)
        # In a forward, values from plain tensors may be one rank's own: see `write_back`.
        merges = runtime.gives_full and any(not isinstance(t, DTensor) and t.dim() for t in tensors)
        describes = name in DESCRIPTIONS or (access and name not in COMPUTED_PROPERTIES)
        along = weights[0].grid.tensor_mesh  # Where activations are, under tensor parallelism.
        among_shards = any(type(e) is DTensor and e.device_mesh != along for e in tensors)
        if describes or among_shards or (edits and not merges):
            if edits and name != "grad":
                for weight in weights:
                    runtime.invalidate(weight.unit)
            if describes and not edits and name not in _NAMING_THE_CLASS:
                with _private.no_subclass_torch_function():
                    return func(*args, **given[1])
            with _as_shards(weights):
                return func(*args, **given[1])

        def read(value: Any) -> Any:
            weight = weight_of(value)
            return value if weight is None else weight.unit.runtime.read_loose(weight)

        args, kwargs = _private.map_leaves(read, given)
        return func(*args, **kwargs)


def _seen_dtype(weight: Weight) -> torch.dtype:
    return weight.dtype if weight.unit.runtime.computing else weight.local.dtype


@contextlib.contextmanager
def _as_shards(weights: list[Weight]) -> Iterator[None]:
    lazy: list[Any] = [weight.shard for weight in weights if type(weight.shard) is Lazy]
    for shard in lazy:
        shard.__class__ = DTensor
    try:
        yield
    finally:
        for shard in lazy if weights[0].unit.runtime.is_lazy else ():
            shard.__class__ = Lazy


class Retired(nn.Parameter):
    """A parameter from before sharding. It has no memory, and stands for its weight."""

    shardwise_successor: Weight

    @classmethod
    def retire(cls, old: Tensor, weight: Weight) -> None:
        vars(old)["shardwise_successor"] = weight
        if isinstance(old, DTensor):
            return  # It cannot change its class. Only optimizers follow it.
        if not _private.is_wrapper_subclass(old):
            old.grad = None
            old.data = old.data.new_empty(0)
        old.__class__ = cls

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _private.name_of(func) == ("data", "__set__"):
            return setattr(current(args[0]), "data", current(args[1]))
        args, kwargs = _private.map_leaves(current, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.shardwise_successor.shard)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.shardwise_successor, memo).shard


def current(value: Any) -> Any:
    """The parameter that has taken a retired one's place."""
    if not isinstance(value, Retired):
        return value
    weight = value.shardwise_successor
    return weight.shard if weight.stand_in is None else weight.stand_in
