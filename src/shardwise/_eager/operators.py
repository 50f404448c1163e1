"""What torch's schemas and tags say of a function that is given a shard.

Only torch's own functions are known by name. Of any other, we know at most what its schema writes.
"""

import enum
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise import _private
from shardwise._weights.shard_tensor import digest


class Kind(enum.Enum):
    METADATA = "reads or sets no values"
    ALIAS = "gives the same values under another object"
    CONVERSION = "copies or converts a tensor, or makes one like it"
    POINTWISE = "computes each element from the same element of its operands"
    SUM = "adds up along dims"
    RANDOM_FILL = "draws values, and reads none"
    AUTOGRAD = "runs a backward"
    UNSCALE = "is GradScaler's check"
    REFUSED = "would hand out, or swap, memory that is only a copy"
    OTHER = "may need any element"


LOCAL_KINDS = (Kind.POINTWISE, Kind.CONVERSION)
"""Those that a rank can compute from its own shards."""

_NAMES = {
    Kind.METADATA: """
        size dim ndimension numel nelement stride element_size get_device data_ptr untyped_storage
        storage _typed_storage storage_offset retain_grad register_hook requires_grad_ detach_
        register_post_accumulate_grad_hook record_stream share_memory_ result_type dim_order
        is_floating_point is_complex is_contiguous is_inference is_signed is_conj is_neg is_pinned
        is_shared is_same_size is_distributed has_names _is_view _use_count
        _has_compatible_shallow_copy_type __len__ __hash__ __repr__ __dir__
    """,
    Kind.ALIAS: "data detach",
    Kind.CONVERSION: """
        clone contiguous to type type_as cpu cuda xpu pin_memory float double half bfloat16 long
        int bool byte zeros_like ones_like empty_like full_like
        new new_empty new_empty_strided new_full new_ones new_tensor new_zeros
    """,
    # Besides those that torch tags as pointwise.
    Kind.POINTWISE: """
        copy_ fill_ zero_ constant_ masked_fill masked_fill_ __invert__ __truediv__ __rtruediv__
        __itruediv__ __idiv__ __rdiv__ __floordiv__ __rfloordiv__ __ifloordiv__
        _foreach_copy_ _foreach_zero_ _fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_
    """,
    Kind.SUM: "sum norm linalg_vector_norm _foreach_norm",
    Kind.RANDOM_FILL: """
        normal_ uniform_ kaiming_uniform_ exponential_ random_ rand_like randn_like randint_like
    """,
    Kind.AUTOGRAD: "backward grad",
    Kind.UNSCALE: "_amp_foreach_non_finite_check_and_unscale_",
    Kind.REFUSED: "__dlpack__ set_ resize_ resize_as_ as_strided_",
    # Each has a pointwise overload, and others that are not.
    Kind.OTHER: "max min where equal _foreach_max",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_VIEW_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag"}
_AUGMENTED = "add sub mul truediv div floordiv mod pow and or xor lshift rshift"
_WRITE_FIRST = {"__setitem__", *(f"__i{name}__" for name in _AUGMENTED.split())}
_TORCHS_MODULES = {
    *("torch", "torch._tensor", "torch.functional", "torch.autograd", "torch.nn.init"),
    *("torch.nn.functional", "torch._C._nn", "torch._C._special", "torch._C._linalg"),
}

SCALINGS = {"zero_", "mul_", "div_", "__imul__", "__itruediv__"}


@dataclass(frozen=True)
class Operator:
    name: str
    kind: Kind
    id: int
    """The same on every rank."""
    written: tuple[tuple[int | None, str], ...] = ()
    """The position, if it has one, and the keyword of each argument that it writes."""
    makes_views: bool = False
    is_init: bool = False
    """From `nn.init`, whose functions switch gradients off themselves."""

    @property
    def takes_lists(self) -> bool:
        return self.name.startswith(("_foreach_", "_fused_"))

    @property
    def has_backward_kernel(self) -> bool:
        """Whether its derivative is an operator of its own, for which DTensor may have no rule."""
        return hasattr(torch.ops.aten, f"{self.name}_backward")

    def targets(self, args: Any, kwargs: Any) -> list[Tensor]:
        """The tensors that a call with these arguments says it writes."""
        given = [kwargs.get("out")]
        for position, keyword in self.written:
            is_positional = position is not None and position < len(args)
            given.append(args[position] if is_positional else kwargs.get(keyword))
        if kwargs.get("inplace") is True:
            given.append(args[0])
        return list({id(each): each for each in operands(given)}.values())


def operands(values: Any) -> list[Tensor]:
    """The tensors among an operator's arguments or results, in order. Those nest only in lists."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += operands(value)
    return found


@functools.lru_cache(maxsize=4096)
def operator_of(func: Any) -> Operator:
    """For the function that `__torch_function__` is given."""
    name, access = _private.name_of(func)
    written: tuple[tuple[int | None, str], ...]
    if access:
        kind = Kind.OTHER if name in _VIEW_PROPERTIES else Kind.METADATA
        kind = Kind.ALIAS if (name, access) == ("data", "__get__") else kind
        written = ((0, "self"),) if kind is Kind.OTHER and access == "__set__" else ()
        return Operator(f"{name}{access}", kind, digest(name), written, name in _VIEW_PROPERTIES)
    if overloads := _private.overloads_of(func):
        namespace, name = _private.name_of_operator(overloads[0])
        kind = _kind_of(name) if namespace == "aten" else Kind.OTHER
        written = tuple({each for one in overloads for each in _private.written_by(one)})
        return Operator(name, kind, digest(name), written, any(e.is_view for e in overloads))
    module = getattr(getattr(func, "__objclass__", func), "__module__", None)
    if module not in _TORCHS_MODULES and module != "torch._C":
        return Operator(name or "a function", Kind.OTHER, digest(name))
    writes = (name.endswith("_") and not name.endswith("__")) or name in _WRITE_FIRST
    is_init = module == "torch.nn.init"
    written = ((0, "tensor" if is_init else "input"),) if writes else ()
    views = name == "__getitem__" or any(each.is_view for each in _aten(name))
    return Operator(name, _kind_of(name), digest(name), written, views, is_init)


def _aten(name: str) -> list[Any]:
    return _private.overloads_of(getattr(torch.ops.aten, name, None)) if name.strip("_") else []


def _kind_of(name: str) -> Kind:
    if name in _KINDS:
        return _KINDS[name]
    bare = name.removeprefix("_foreach_").strip("_")
    # Python's operators have reflected and in-place forms.
    names = (bare, bare[1:]) if name.startswith(("__r", "__i")) else (bare,)
    for tags in (overload.tags for each in names for overload in _aten(each)):
        if torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags:
            return Kind.POINTWISE
    return Kind.OTHER
