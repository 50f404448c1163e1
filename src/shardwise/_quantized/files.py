"""4-bit weights that are still in their files, of which any range of bytes can be read."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise._files import boxes, checks
from shardwise._files.boxes import Box
from shardwise._files.checks import BadFileError
from shardwise._files.deferred import Derived
from shardwise._files.stored import InMemoryTensor, Stored, bytes_of
from shardwise._quantized.schemes import NESTED_BLOCK, Field, FourBit

PIECE = 1 << 22
"""How many elements are quantized at a time. Every block size divides it."""
STATE = ".quant_state.bitsandbytes__"

Reader = Callable[[Field, int, int, int], Tensor]
"""Given a field, a row and a range of bytes, it returns those bytes."""


def _elements(source: Stored, start: int, end: int, outer: Box = ()) -> Tensor:
    """A range of the flattened tensor, or of the part of it at `outer`."""
    inner = source.shape[len(outer) + 1 :]
    width = math.prod(inner)
    first, last = start // width, -(-end // width)
    values = source.get((*outer, (first, last - first), *boxes.full(inner))).view(-1)
    return values[start - first * width : end - first * width]


class _Bytes(Derived):
    def __init__(self, scheme: FourBit, origins: list[Stored]) -> None:
        like = torch.empty(scheme.packed_shape, dtype=torch.uint8, device="meta")
        super().__init__(like, origins)
        self.scheme = scheme

    def _reader(self, device: torch.device) -> Reader:
        raise NotImplementedError

    def _read(self, box: Box, out: Tensor) -> None:
        (first, _), (start, length) = box if len(box) == 2 else ((0, 1), *box)
        read = self._reader(out.device)
        for row, own in enumerate(out.zero_() if len(box) == 2 else [out.zero_()], first):
            for field, at in self.scheme.spans():
                low, high = max(start, at), min(start + length, at + field.nbytes)
                if low < high:
                    own[low - start : high - start] = read(field, row, low - at, high - at)


class Quantizing(_Bytes):
    """Quantizes what is read, a piece at a time, to the bits that the entire weight would get.

    Under double quantization every scale depends on the mean of all. So whoever reads scales
    passes over the entire weight, and keeps only those.
    """

    def __init__(self, source: Stored, scheme: FourBit) -> None:
        super().__init__(scheme, [source])
        kind = torch.accelerator.current_accelerator(check_available=True)
        self._device = torch.device("cpu")
        if kind is not None:
            self._device = torch.device(kind.type, torch.accelerator.current_device_index())

    def _pieces(self, row: int, start: int, end: int, device: torch.device) -> Iterator[Any]:
        """The codes and the state of each piece of these blocks."""
        from bitsandbytes.functional import quantize_4bit

        scheme, size = self.scheme, self.scheme.blocksize
        outer, end = ((row, 1),) if scheme.stack else (), min(end * size, scheme.row_numel)
        for at in range(start * size, end, PIECE):
            values = _elements(self.origins[0], at, min(at + PIECE, end), outer)
            values = values.to(device, scheme.dtype, copy=True)
            yield quantize_4bit(values, blocksize=size, quant_type=scheme.quant_type)

    def _double(self, device: torch.device) -> dict[str, Tensor]:
        from bitsandbytes.functional import QuantState, quantize_blockwise

        scheme, scales = self.scheme, []
        for row in range(math.prod(scheme.stack)):
            for _, state in self._pieces(row, 0, scheme.blocks, device):
                scales.append(state.absmax)
        absmax = torch.cat(scales)
        offset = absmax.mean()
        codes, nested = quantize_blockwise(absmax - offset, blocksize=NESTED_BLOCK)
        return scheme.scales(QuantState(codes, code=state.code, offset=offset, state2=nested))

    def _reader(self, device: torch.device) -> Reader:
        scheme, double = self.scheme, dict[str, Tensor]()
        device = self._device if device.type == "cpu" else device

        def read(field: Field, row: int, start: int, end: int) -> Tensor:
            if field.name == "quant_map":
                _, state = next(self._pieces(row, 0, 1, device))
                return state.code.float().view(torch.uint8)[start:end]
            if field.name != "codes" and scheme.is_double:
                double.update(double or self._double(device))
                rows = double[field.name].reshape(-1).view(torch.uint8).view(-1, field.nbytes)
                return rows[0 if field.is_shared else row, start:end]
            per_block = scheme.blocksize // 2 if field.name == "codes" else field.dtype.itemsize
            pieces = self._pieces(row, start // per_block, -(-end // per_block), device)
            values = torch.cat(
                [a.view(-1) if field.name == "codes" else b.absmax for a, b in pieces]
            )
            return values.view(torch.uint8)[start % per_block :][: end - start]

        return read


class _Copying(_Bytes):
    """Has a stored tensor for each field."""

    def _reader(self, device: torch.device) -> Reader:
        def read(field: Field, row: int, start: int, end: int) -> Tensor:
            source = self.origins[self.scheme.fields.index(field)]
            size = source.dtype.itemsize
            values = _elements(source, start // size, -(-end // size)).view(torch.uint8)
            return values[start % size :][: end - start]

        return read


class Dequantizing(Derived):
    """A weight that is quantized in its file, as the matrix that transformers' rules expect."""

    def __init__(self, packed: _Bytes) -> None:
        super().__init__(packed.scheme, [packed])
        self.packed = packed

    def _read(self, box: Box, out: Tensor) -> None:
        out.copy_(boxes.view(self.packed.scheme.dequantize(self.packed.get()), self.box, box))


class _Restacked(_Bytes):
    """Stacked experts that were saved as one row. Whoever reads any reads all."""

    def __init__(self, scheme: FourBit, row: _Bytes) -> None:
        super().__init__(scheme, [row])
        self._row = row

    def _read(self, box: Box, out: Tensor) -> None:
        codes, state = self._row.scheme.for_library(self._row.get())
        packed = self.scheme.pack({"codes": codes, **self.scheme.scales(state)})
        out.copy_(boxes.view(packed, self.box, box))


def as_matrices(tensors: dict[str, Any]) -> dict[str, Any]:
    """With one `Dequantizing` in place of the tensors that bitsandbytes saves for each weight."""
    tensors = dict(tensors)
    for key in [each for each in tensors if STATE in each]:
        packed = take(tensors, key)
        if len(packed.scheme.shape) != 2:
            raise BadFileError(
                f"{packed.label} has the shape {list(packed.scheme.shape)} in {key}, and only "
                "matrices can be read from 4-bit files. Use the unquantized weights."
            )
        tensors[key.partition(STATE)[0]] = Dequantizing(packed)
    return tensors


def take(tensors: dict[str, Any], key: str) -> _Bytes:
    """Remove the tensors of the weight whose state is at `key`, and return them as its bytes."""
    name, stored = key.partition(STATE)[0], tensors.pop(key)
    with checks.parsing(f"{key} in {stored.label}"):
        state = json.loads(bytes(bytes_of(stored.get())))
        is_double, shape = "nested_offset" in state, tuple(map(int, state["shape"]))
        dtype, size = checks.DTYPES[state["dtype"]], int(state["blocksize"])
        scheme = FourBit(shape, dtype, state["quant_type"], size, is_double)
        offset = torch.tensor([state.get("nested_offset", 0)], dtype=torch.float32, device="cpu")
        if state.get("nested_blocksize", NESTED_BLOCK) != NESTED_BLOCK or size < 2:
            raise ValueError(f"only weights in the usual blocks can be read, not {state}")
    row = dataclasses.replace(scheme, shape=(math.prod(shape),)) if scheme.stack else scheme
    known = {"codes": tensors.pop(name, None), "nested_offset": InMemoryTensor(offset)}
    origins = []
    for field in row.fields:
        own = known.get(field.name) or tensors.pop(f"{name}.{field.name}", None)
        if not isinstance(own, Stored) or own.nbytes != field.nbytes:
            raise BadFileError(
                f"{stored.label} has no {field.name} of the right size for the 4-bit weight "
                f"{name}. Copy or download it again."
            )
        origins.append(own)
    return _Restacked(scheme, _Copying(row, origins)) if scheme.stack else _Copying(row, origins)
