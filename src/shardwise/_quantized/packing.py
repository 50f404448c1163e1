"""Turning a model's quantized weights into bytes. It computes as before, sharded or not."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from shardwise import _hf_conventions, _private
from shardwise._quantized import modules
from shardwise._quantized.schemes import FourBit, Subclass

_TORCHAO = ("NF4Tensor", "Int8Tensor")
_CURE = "Use bitsandbytes' 4 bits, or torchao's NF4 or int8 weights."


def method_of(config: Any) -> str:
    """The name of the scheme in one of transformers' quantization configs, or in its dict."""
    read = config.get if isinstance(config, dict) else lambda key: getattr(config, key, None)
    if read("load_in_4bit") or read("load_in_8bit"):
        return "bitsandbytes' 4 bits" if read("load_in_4bit") else "bitsandbytes' LLM.int8"
    method = read("quant_method") or f"{config!r:.60}"
    return str(getattr(method, "value", method))


def is_four_bit(config: Any) -> bool:
    return method_of(config) == "bitsandbytes' 4 bits"


def is_a(value: Any, package: str, *names: str) -> bool:
    """Without importing the package."""
    kinds = type(value).__mro__
    return any(each.__name__ in names and each.__module__.startswith(package) for each in kinds)


def pack(model: nn.Module, ignored: Collection[int]) -> None:
    """`ignored` has the ids of modules and parameters. Other schemes are refused first."""
    found = list(_modules_in(model, type(model).__name__, ignored, set()))
    own = [
        (f"{path}.{name}", module, name, each)
        for path, module in found
        for name, each in _private.parameters_of(module).items()
        if each is not None and id(each) not in ignored and name not in modules.schemes_of(module)
    ]
    for path, module in found:
        _check_method(path, module)
    for path, module, name, each in own:
        _check(path, module, name, each)
    tied: dict[int, Subclass] = {}
    for _, module, name, weight in own:
        if is_a(module, "bitsandbytes.", "Linear4bit") and name == "weight":
            if is_a(weight, "bitsandbytes.", "Params4bit") or _is_bytes(weight):
                modules.as_linear(module, weight, _pack_linear(module, weight))
        elif id(weight) in tied or is_a(weight, "torchao.", *_TORCHAO):
            tied[id(weight)] = tied.get(id(weight)) or _pack_subclass(weight)
            modules.as_subclass(module, name, tied[id(weight)])
    for path, module in found:
        lists: Any = module.parametrizations if parametrize.is_parametrized(module) else {}
        for name, each in lists.items():
            is_theirs = is_a(each[0], "bitsandbytes.", "Bnb4bitParametrization")
            if is_theirs and id(each.original) not in ignored:
                state = each[0].quant_state
                check_experts(f"{path}.{name}", module, FourBit.of(state))
                modules.as_parametrized(module, name, each.original, _refill(each.original, state))


def _modules_in(
    module: nn.Module, path: str, ignored: Collection[int], seen: set[int]
) -> Iterator[tuple[str, nn.Module]]:
    if id(module) not in ignored and id(module) not in seen:
        seen.add(id(module))
        yield path, module
        for name, child in module.named_children():
            yield from _modules_in(child, f"{path}.{name}", ignored, seen)


def _is_bytes(weight: Tensor) -> bool:
    return isinstance(vars(weight).get("quant_state"), FourBit)


def _check_method(path: str, module: nn.Module) -> None:
    config = getattr(vars(module).get("hf_quantizer"), "quantization_config", None)
    is_quantized = config is not None and getattr(module, "is_quantized", False)
    if is_quantized and not is_four_bit(config) and method_of(config) != "torchao":
        raise ValueError(
            f"{path} is quantized with {method_of(config)}, which cannot be sharded. {_CURE}"
        )


def _check(path: str, module: nn.Module, name: str, weight: Any) -> None:
    if is_a(weight, "bitsandbytes.", "Params4bit", "Int8Params"):
        owner = next(each for each in type(module).__mro__ if "forward" in vars(each))
        if owner.__name__ != "Linear4bit" or not owner.__module__.startswith("bitsandbytes."):
            raise ValueError(
                f"{path} is quantized as {type(weight).__name__} in a {type(module).__name__}, "
                f"which cannot be sharded. List its module in `ignore`, or use Linear4bit."
            )
        if weight.is_meta:
            raise ValueError(
                f"{path} is a 4-bit weight on the meta device, and has no values to quantize. "
                "Use shardwise.from_pretrained(..., quantization_config=...)."
            )
    elif not is_a(weight, "torchao.", *_TORCHAO):
        return
    if weight.requires_grad:
        raise ValueError(
            f"{path} is a quantized {type(weight).__name__}, which cannot train. Freeze it."
        )


def check_experts(path: str, module: nn.Module, scheme: FourBit) -> None:
    if _hf_conventions.is_experts(module) and not scheme.stack:
        raise ValueError(
            f"{path} has the shape {list(scheme.shape)}, so its blocks of {scheme.blocksize} would "
            "span experts. Leave it unquantized, or use a smaller blocksize."
        )


def _pack_linear(module: nn.Module, weight: Any) -> FourBit:
    if _is_bytes(weight):  # It is tied to an earlier layer's.
        return weight.quant_state
    if weight.quant_state is None:
        weight.to(weight.device)  # This quantizes it.
    if getattr(weight.quant_state, "packing_format_for_cpu", False):
        module.state_dict()  # This undoes what a forward on a CPU has done.
    return _refill(weight, weight.quant_state)


def _refill(parameter: Tensor, state: Any) -> FourBit:
    """It stays the same object, which an optimizer may refer to."""
    scheme = FourBit.of(state)
    vars(parameter).clear()
    parameter.__class__ = nn.Parameter
    with torch.no_grad():
        parameter.data = scheme.pack({"codes": parameter.data, **scheme.scales(state)})
    return scheme


def _pack_subclass(weight: Tensor) -> Subclass:
    scheme = Subclass.of(weight)
    packed = scheme.pack({name: getattr(weight, name) for name in scheme.inner})
    torch.utils.swap_tensors(weight, nn.Parameter(packed, requires_grad=False))
    return scheme
