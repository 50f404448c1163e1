"""Weights in bitsandbytes' 4 bits: the bytes that `shard` makes of them, and their arithmetic."""

import copy
import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from shardwise import _private
from shardwise._quantized import modules
from shardwise._quantized.packing import is_a
from shardwise._quantized.schemes import FourBit


class PlannedFourBit(FourBit):
    """Allocates what bitsandbytes does inside its kernels, where a trace cannot see."""

    def dequantize(self, packed: Tensor) -> Tensor:
        rows = packed.shape[:-1]
        scales = packed.new_empty(self.is_nested * self.blocks * rows.numel(), dtype=torch.float32)
        values = packed.amax().to(self.dtype).expand(*rows, *self.shape[len(self.stack) :]).clone()
        del scales
        return values

    def product(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, self.dequantize(packed).to(x.dtype), bias)


def schemes_in(model: nn.Module) -> dict[Tensor, Any]:
    """For each parameter that is bytes already."""
    return {
        _private.parameters_of(module)[name]: scheme
        for module in model.modules()
        for name, scheme in modules.schemes_of(module).items()
    }


def sizes_in(model: nn.Module) -> dict[Tensor, int]:
    """How many values each parameter stands for."""
    quantized = {each: math.prod(scheme.shape) for each, scheme in schemes_in(model).items()}
    return {each: quantized.get(each, each.numel()) for each in model.parameters()}


def hollow(scheme: FourBit) -> nn.Parameter:
    return nn.Parameter(torch.empty(scheme.packed_shape, dtype=torch.uint8, device="meta"), False)


def as_sharded(model: nn.Module, ignored: Collection[int]) -> nn.Module:
    """The model, or a copy with bytes for its 4-bit weights. It shares all other tensors."""
    found = list(_unpacked(model))
    weights = {id(weight): hollow(scheme) for _, _, weight, scheme in found}
    for name, each in model.named_parameters():
        is_other = is_a(each, "torchao.", "NF4Tensor", "Int8Tensor") or (
            is_a(each, "bitsandbytes.", "Params4bit", "Int8Params") and id(each) not in weights
        )
        if is_other or (id(each) in weights and id(each) in ignored):
            raise ValueError(
                f"{name} is a quantized {type(each).__name__}, which cannot be planned. A plan "
                "follows bitsandbytes' 4-bit linear layers and experts that are not in `ignore`."
            )
    if not found:
        return model
    memo: dict[int, Any] = {id(each): each for each in (*model.parameters(), *model.buffers())}
    states = (vars(each).get("quant_state") for each in model.modules())
    memo |= {id(each): each for each in states} | weights
    new = copy.deepcopy(model, memo)
    for module, key, weight, scheme in found:
        if key is None:
            modules.as_linear(memo[id(module)], weights[id(weight)], scheme)
        else:
            modules.as_parametrized(memo[id(module)], key, weights[id(weight)], scheme)
    return new


def _unpacked(model: nn.Module) -> Iterator[tuple[nn.Module, str | None, Tensor, FourBit]]:
    """A linear layer's weight comes without a name."""
    module: Any
    for module in model.modules():
        is_linear = is_a(module, "bitsandbytes.", "Linear4bit")
        if is_linear and is_a(weight := module.weight, "bitsandbytes.", "Params4bit"):
            if weight.quant_state is not None:
                yield module, None, weight, FourBit.of(weight.quant_state)
            else:
                settings = weight.quant_type, weight.blocksize, weight.compress_statistics
                yield module, None, weight, FourBit(tuple(weight.shape), weight.dtype, *settings)
        lists = module.parametrizations if parametrize.is_parametrized(module) else {}
        for name, each in lists.items():
            if is_a(each[0], "bitsandbytes.", "Bnb4bitParametrization"):
                yield module, name, each.original, FourBit.of(each[0].quant_state)
