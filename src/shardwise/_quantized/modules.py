"""How a module computes with a weight that has become bytes."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize

from shardwise import _private
from shardwise._quantized.schemes import FourBit, Scheme, Subclass

_SCHEMES = "_shardwise_schemes"
TAGS = ("quant_state", "quant_type", "compress_statistics")
"""The attributes that PEFT reads of a 4-bit weight."""


def schemes_of(module: nn.Module) -> dict[str, Any]:
    """The `Scheme` of each of the module's own parameters that is quantized, by name."""
    return vars(module).get(_SCHEMES, {})


def has_quantized(model: nn.Module) -> bool:
    return any(map(schemes_of, model.modules()))


def dequantized(module: nn.Module, name: str) -> Tensor:
    """The full values of the parameter `name`, one of `schemes_of(module)`. All ranks call this."""
    with torch.no_grad():
        return schemes_of(module)[name].dequantize(_full(_private.parameters_of(module)[name]))


def _full(packed: Tensor) -> Tensor:
    return _private.waited(packed.full_tensor()) if isinstance(packed, DTensor) else packed


def marker(name: str, scheme: Scheme) -> str:
    """A buffer's name, by which a checkpoint with another scheme's bytes is refused."""
    return f"{name}_in_{scheme.label}"


def _note(module: nn.Module, name: str, scheme: Scheme) -> None:
    vars(module)[_SCHEMES] = {**schemes_of(module), name: scheme}
    module.register_buffer(marker(name, scheme), torch.zeros(1, dtype=torch.uint8, device="cpu"))


# bitsandbytes' linear layers


class _Product(Function):
    """bitsandbytes' own node hides the weight from autograd, so it would stay gathered."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, bias: Any, scheme: FourBit) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.scheme = scheme
        return scheme.product(x, packed, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (packed,), (of_input, _, of_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            grad @ ctx.scheme.dequantize(packed).to(grad.dtype) if of_input else None,
            None,
            grad.reshape(-1, grad.shape[-1]).sum(0) if of_bias else None,
            None,
        )


@_private.opaque
def _product(x: Tensor, packed: Tensor, bias: Tensor | None, scheme: FourBit) -> Tensor:
    """The compiler cannot follow views of bytes in other dtypes."""
    return _Product.apply(x, packed, bias, scheme)


def _forward(self: Any, x: Tensor) -> Tensor:
    if not x.is_floating_point():
        raise TypeError(
            f"A sharded {type(self).__name__} got an input of {x.dtype}. If the model casts it to "
            "weight.dtype, which is uint8, leave this layer unquantized or list it in `ignore`."
        )
    if not self.compute_type_is_set:
        self.set_compute_type(x)
        self.compute_type_is_set = True
    dtype = self.compute_dtype or x.dtype
    bias = None if self.bias is None else self.bias.to(dtype)
    return _product(x.to(dtype), self.weight, bias, schemes_of(self)["weight"]).to(x.dtype)


@functools.cache
def _linear_class(kind: type) -> type:
    """It is still the library's class to PEFT, whose DoRA calls `dequantize` if it finds `W_q`."""
    members = {
        "forward": _forward,
        _private.SAVE_TO_STATE_DICT: getattr(nn.Module, _private.SAVE_TO_STATE_DICT),
        "W_q": property(lambda self: self.weight),
        "dequantize": lambda self: dequantized(self, "weight"),
    }
    return type(kind.__name__, (kind,), {"__module__": __name__, **members})


def as_linear(module: Any, packed: Any, scheme: FourBit) -> None:
    """Give a `Linear4bit` its weight as bytes, with the attributes that PEFT reads."""
    vars(packed).update(zip(TAGS, (scheme, scheme.quant_type, scheme.is_double), strict=True))
    module.__class__ = _linear_class(type(module))  # type: ignore[arg-type]
    module.weight, module.quant_state = packed, None
    _note(module, "weight", scheme)


# Any other parameter in 4 bits, such as stacked experts


class Dequantize(nn.Module):
    """A parametrization."""

    def __init__(self, scheme: FourBit) -> None:
        super().__init__()
        self.scheme = scheme

    @_private.opaque
    def forward(self, packed: Tensor) -> Tensor:
        return self.scheme.dequantize(_full(packed))


def as_parametrized(module: Any, name: str, packed: Any, scheme: FourBit) -> None:
    if parametrize.is_parametrized(module, name):
        module.parametrizations[name][0] = Dequantize(scheme)
        _private.remove_state_dict_hooks(module, "bitsandbytes.")
    else:
        setattr(module, name, nn.Parameter(torch.empty(0, device="meta"), requires_grad=False))
        parametrize.register_parametrization(module, name, nn.Identity(), unsafe=True)
        module.parametrizations[name][0] = Dequantize(scheme)
        if len(module.parametrizations) == 1:
            module.register_forward_pre_hook(_start_caching)
            module.register_forward_hook(_stop_caching, always_call=True)
    if not has_quantized(module):
        module.register_forward_hook(_let_peft_remove_its_adapter, always_call=True)
    module.parametrizations[name].original = packed
    _note(module.parametrizations[name], "original", scheme)


def _let_peft_remove_its_adapter(module: Any, *_: Any) -> None:
    """PEFT 0.22 adds an adapter as a parametrization of one class, and then looks for another.

    It would stay, so each forward would add the adapter once more.
    """
    for each in module.parametrizations.modules():
        if type(each).__name__ == "_LoraFactorsProxy":
            each.__class__ = vars(sys.modules[type(each).__module__])["_LoraParameterProxy"]


def _start_caching(module: nn.Module, *_: Any) -> None:
    """A loop over the experts reads the weight once for each."""
    stack = vars(module)["_shardwise_caching"] = contextlib.ExitStack()
    stack.enter_context(parametrize.cached())


def _stop_caching(module: nn.Module, *_: Any) -> None:
    vars(module).pop("_shardwise_caching", contextlib.ExitStack()).close()


@contextlib.contextmanager
def as_plain(module: Any) -> Iterator[None]:
    """Meanwhile, quantized experts are plain entries in the module's table of parameters."""
    if not parametrize.is_parametrized(module) or not has_quantized(module):
        yield
        return
    kind, table = type(module), _private.parameters_of(module)
    values = {name: each.forward() for name, each in module.parametrizations.items()}
    table.update(values)
    module.__class__ = parametrize.type_before_parametrizations(module)
    try:
        yield
    finally:
        module.__class__ = kind
        for name in values:
            del table[name]


# torchao's tensors


@functools.cache
def _class_with_subclass(kind: type, name: str) -> type:
    @_private.opaque
    def read(self: nn.Module) -> Tensor:
        value = _private.parameters_of(self)[name]
        is_packed = value.dtype == torch.uint8 and not isinstance(value, DTensor)
        return schemes_of(self)[name].for_library(value) if is_packed else value

    return type(kind.__name__, (kind,), {"__module__": __name__, name: property(read)})


def as_subclass(module: nn.Module, name: str, scheme: Subclass) -> None:
    module.__class__ = _class_with_subclass(type(module), name)  # type: ignore[arg-type]
    _note(module, name, scheme)
    if getattr(vars(module).get("extra_repr"), "__self__", None) is module:
        del module.extra_repr  # It describes the weight, which is now a shard.
