"""Where a quantized weight's codes and scales lie in its bytes, and how its library gets them."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

NESTED_BLOCK = 256
"""How many scales share a scale under bitsandbytes' double quantization."""
_ALIGNMENT = 64


class Field(NamedTuple):
    """One of the tensors that make up a quantized weight."""

    name: str
    dtype: torch.dtype
    numel: int
    """In each row."""
    is_shared: bool = False
    """Whether each row has a copy of all of it."""

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


class Scheme:
    """Stacked experts have a row of bytes each, which is complete. Other weights are one row."""

    @property
    def label(self) -> str:
        """Tells apart the schemes whose bytes have the same shape."""
        raise NotImplementedError

    @property
    def fields(self) -> tuple[Field, ...]:
        raise NotImplementedError

    @property
    def stack(self) -> tuple[int, ...]:
        return ()

    def dequantize(self, packed: Tensor) -> Tensor:
        raise NotImplementedError

    def spans(self) -> Iterator[tuple[Field, int]]:
        """Each field, with the position of its first byte in a row."""
        start = 0
        for field in self.fields:
            yield field, start
            start += _aligned(field.nbytes)

    @property
    def packed_shape(self) -> tuple[int, ...]:
        return (*self.stack, sum(_aligned(each.nbytes) for each in self.fields))

    def pack(self, tensors: Mapping[str, Tensor]) -> Tensor:
        device = tensors[self.fields[0].name].device
        packed = torch.zeros(self.packed_shape, dtype=torch.uint8, device=device)
        for field, start in self.spans():
            values = tensors[field.name].detach().reshape(-1).contiguous().view(torch.uint8)
            rows = () if field.is_shared else self.stack
            packed[..., start : start + field.nbytes] = values.view(*rows, field.nbytes)
        return packed

    def unpack(self, packed: Tensor) -> dict[str, Tensor]:
        """Flat tensors. Those of a single row are views."""
        rows, tensors = packed.detach().view(-1, packed.shape[-1]), {}
        for field, start in self.spans():
            own = (rows[:1] if field.is_shared else rows)[:, start : start + field.nbytes]
            tensors[field.name] = own.reshape(-1).view(field.dtype)
        return tensors


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class FourBit(Scheme):
    """bitsandbytes' NF4 or FP4. The fields have the names that its files give them."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    quant_type: str
    blocksize: int
    is_double: bool
    """Whether the scales are quantized too."""

    @property
    def label(self) -> str:
        return f"bitsandbytes_{self.quant_type}_{self.blocksize}" + "_double" * self.is_double

    @property
    def stack(self) -> tuple[int, ...]:
        has_rows = len(self.shape) == 3 and math.prod(self.shape[1:]) % self.blocksize == 0
        return self.shape[:1] if has_rows else ()

    @property
    def row_numel(self) -> int:
        return math.prod(self.shape[len(self.stack) :])

    @property
    def blocks(self) -> int:
        return -(-self.row_numel // self.blocksize)

    @property
    def is_nested(self) -> bool:
        """Scales whose blocks would span experts are kept as the values that they stand for."""
        return self.is_double and not (self.stack and self.blocks % NESTED_BLOCK)

    @property
    def fields(self) -> tuple[Field, ...]:
        plain = (
            Field("codes", torch.uint8, -(-self.row_numel // 2)),
            Field("absmax", torch.uint8 if self.is_nested else torch.float32, self.blocks),
            Field("quant_map", torch.float32, 16, is_shared=True),
        )
        nested = (
            Field("nested_absmax", torch.float32, -(-self.blocks // NESTED_BLOCK)),
            Field("nested_quant_map", torch.float32, 256, is_shared=True),
            Field("nested_offset", torch.float32, 1, is_shared=True),
        )
        return plain + nested if self.is_nested else plain

    @classmethod
    def of(cls, state: Any) -> "FourBit":
        if state.nested and state.state2.blocksize != NESTED_BLOCK:
            raise ValueError(
                f"Double quantization in blocks of {state.state2.blocksize} cannot be sharded. "
                f"Use bitsandbytes' default of {NESTED_BLOCK}."
            )
        return cls(tuple(state.shape), state.dtype, state.quant_type, state.blocksize, state.nested)

    def scales(self, state: Any) -> dict[str, Tensor]:
        """All fields but the codes, from a `QuantState`."""
        from bitsandbytes.functional import dequantize_blockwise

        found = {"absmax": state.absmax, "quant_map": state.code.float()}
        if self.is_nested:
            found["nested_absmax"], found["nested_offset"] = state.state2.absmax, state.offset
            found["nested_quant_map"] = state.state2.code
        elif self.is_double:
            found["absmax"] = dequantize_blockwise(state.absmax, state.state2) + state.offset
        return found

    def for_library(self, packed: Tensor) -> tuple[Tensor, Any]:
        """The codes and the `QuantState`, of as many experts as there are rows."""
        from bitsandbytes.functional import QuantState

        own, nested = self.unpack(packed), dict[str, Any]()
        if self.is_nested:
            nested["offset"] = own["nested_offset"].view(())
            nested["state2"] = QuantState(
                own["nested_absmax"],
                code=own["nested_quant_map"],
                blocksize=NESTED_BLOCK,
                dtype=torch.float32,
            )
        state = QuantState(
            own["absmax"],
            shape=torch.Size((*packed.shape[:-1], *self.shape[len(self.stack) :])),
            code=own["quant_map"],
            blocksize=self.blocksize,
            quant_type=self.quant_type,
            dtype=self.dtype,
            **nested,
        )
        return own["codes"].view(-1, 1), state

    def dequantize(self, packed: Tensor) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(*self.for_library(packed))

    def product(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        from bitsandbytes import matmul_4bit

        codes, state = self.for_library(packed)
        return matmul_4bit(x, codes, bias=bias, quant_state=state)

    @property
    def SCB(self) -> NoReturn:
        """The first thing that PEFT reads of a weight's `quant_state` when it merges."""
        raise RuntimeError(
            "An adapter cannot be merged into sharded 4-bit weights. Export the adapter, and "
            "merge it into the base model in one process."
        )


@dataclass(frozen=True, eq=False)
class Subclass(Scheme):
    """A tensor subclass of torchao, taken apart by torch's protocol for subclasses."""

    kind: Any
    shape: torch.Size
    dtype: torch.dtype
    strides: tuple[int, ...]
    inner: dict[str, tuple[torch.dtype, torch.Size]]
    context: Any

    @classmethod
    def of(cls, tensor: Any) -> "Subclass":
        names, context = tensor.__tensor_flatten__()
        inner = {name: (getattr(tensor, name).dtype, getattr(tensor, name).shape) for name in names}
        return cls(type(tensor), tensor.shape, tensor.dtype, tensor.stride(), inner, context)

    @property
    def label(self) -> str:
        return f"torchao_{self.kind.__name__}"

    @property
    def fields(self) -> tuple[Field, ...]:
        return tuple(Field(k, dtype, shape.numel()) for k, (dtype, shape) in self.inner.items())

    def for_library(self, packed: Tensor) -> Any:
        inner = {k: each.view(self.inner[k][1]) for k, each in self.unpack(packed).items()}
        context = self.context
        if isinstance(context, dict) and "tensor_meta" in context:  # NF4 remembers its device.
            moved = dataclasses.replace(context["tensor_meta"], device=packed.device)
            context = context | {"tensor_meta": moved}
        return self.kind.__tensor_unflatten__(inner, context, self.shape, self.strides)

    def dequantize(self, packed: Tensor) -> Tensor:
        tensor = self.for_library(packed)
        is_nf4 = hasattr(tensor, "get_original_weight")
        return tensor.get_original_weight() if is_nf4 else tensor.dequantize()
