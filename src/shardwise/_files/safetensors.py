"""The safetensors format. The library itself maps entire files, and writes only full tensors."""

import json
import math
import struct
from collections.abc import Mapping
from typing import Any

import torch

from shardwise._files import boxes, checks
from shardwise._files.boxes import Box
from shardwise._files.checks import BadFileError, RefusedError
from shardwise._files.durable import Put
from shardwise._files.folder import Folder
from shardwise._files.stored import InFile, Stored, bytes_of

_NAMES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool"},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz", "C64": "complex64"},
}
_DTYPES = {code: checks.DTYPES[name] for code, name in _NAMES.items()}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


class _Packed(Stored):
    """A tensor with less than a byte for each element. It does no harm unless it is read."""

    def __init__(self, label: str, name: str, shape: tuple[int, ...], code: str) -> None:
        self.label, self.shape, self.dtype = label, shape, torch.float4_e2m1fn_x2
        self._problem = f"{label} gives {name} the unsupported dtype {code!r}. Dequantize it first."

    def verify(self, box: Box) -> None:
        raise BadFileError(self._problem)

    def read(self, box: Box, out: torch.Tensor) -> None:
        self.verify(box)


def read(folder: Folder, file: str) -> dict[str, Stored]:
    return read_with_metadata(folder, file)[0]


def read_with_metadata(folder: Folder, file: str) -> tuple[dict[str, Stored], dict[str, Any]]:
    """The tensors are in the library's order, since transformers takes the first one's dtype."""
    folder.require(file, 8, "the size of its header")
    with checks.parsing(folder.label(file)):
        (length,) = struct.unpack("<Q", folder.read(file, 0, 8))
        if length > checks.MAX_HEADER_BYTES:
            raise RefusedError(
                f"is damaged, or no safetensors file: it claims a header of {length:,} bytes, and "
                f"the limit is {checks.MAX_HEADER_BYTES:,}. Copy or download it again."
            )
        folder.require(file, 8 + length, "its header")
        header = json.loads(folder.read(file, 8, length).decode())
        metadata = dict(header.pop("__metadata__", None) or {})
        checks.count_tensors(len(header))
        tensors: dict[str, Stored] = {}
        end = 0
        for name, entry in sorted(header.items(), key=lambda each: each[1]["data_offsets"]):
            shape, code, start = checks.shape(entry["shape"], name), entry["dtype"], end
            if code in _DTYPES:
                tensors[name] = InFile(folder, file, 8 + length + start, shape, _DTYPES[code])
                end += tensors[name].nbytes
            elif code in _PACKED_BITS:
                tensors[name] = _Packed(folder.label(file), name, shape, code)
                end += math.prod(shape) * _PACKED_BITS[code] // 8
            else:
                raise RefusedError(f"gives {name} the unsupported dtype {code!r:.40}.")
            if entry["data_offsets"] != [start, end]:
                raise ValueError(f"the bytes of {name} do not fit its shape and its neighbours")
            folder.require(file, 8 + length + end, name)
        if 8 + length + end != folder.size(file):
            raise ValueError("it goes on after its last tensor")
    return dict(sorted(tensors.items())), metadata


def write(
    put: Put, tensors: Mapping[str, Stored], metadata: Mapping[str, str] | None = None
) -> None:
    # The widest dtypes come first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda each: -each[1].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for name, stored in ordered:
        start, end = end, end + stored.nbytes
        code = code_of(stored, name)
        header[name] = {"dtype": code, "shape": stored.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    put(struct.pack("<Q", len(text)) + text)
    for _, stored in ordered:
        for piece in boxes.pieces(stored.box, stored.dtype.itemsize):
            put(bytes_of(stored.get(piece)))


def code_of(stored: Stored, name: str) -> str:
    if isinstance(stored, _Packed):
        stored.verify(stored.box)
    dtype = stored.dtype
    if dtype not in _CODES:
        raise ValueError(f"safetensors cannot hold {name}, which is {dtype}. Use shardwise.save.")
    return _CODES[dtype]
