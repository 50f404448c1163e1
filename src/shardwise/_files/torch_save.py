"""Reading `torch.save` files, in the zip or the legacy format, without loading their tensors."""

import functools
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from shardwise._files import checks, pickles
from shardwise._files.checks import RefusedError
from shardwise._files.folder import Window
from shardwise._files.pickles import Record
from shardwise._files.stored import InFile, span

ZIP_START = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    **{"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
    **{"Bool": "bool", "ComplexFloat": "complex64", "ComplexDouble": "complex128"},
}


def _number(kind: Record, data: bytes) -> Any:
    """Rebuild a NumPy scalar. Some schedulers store the learning rate as one."""
    dtype = numpy.dtype(str(kind.arguments[0])[:3])
    if dtype.kind not in "biuf":
        raise ValueError("a NumPy scalar is not a number")
    return numpy.frombuffer(data, dtype).item()


TORCH_VALUES: dict[str, Any] = {
    **{f"torch.{name}": dtype for name, dtype in checks.DTYPES.items()},
    "torch.Size": lambda sizes: checks.shape(sizes, "a tensor"),
}
_ALLOWED: dict[str, Any] = {
    **TORCH_VALUES,
    **{f"torch.{kind}Storage": checks.DTYPES[name] for kind, name in _STORAGES.items()},
    "torch.storage.UntypedStorage": torch.uint8,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": lambda make, _, arguments, __: make(*arguments),
    "torch.torch_version.TorchVersion": lambda text: str.strip(text),
    **{f"numpy.{core}.multiarray.scalar": _number for core in ("core", "_core")},
    # These are often saved with the weights. They are skipped, and cannot be restored.
    **{f"numpy.{core}.multiarray._reconstruct": Record for core in ("core", "_core")},
    **dict.fromkeys(("numpy.dtype", "numpy.ndarray", "torch.device", "torch.Tensor"), Record),
    **dict.fromkeys(("argparse.Namespace", "pathlib.PosixPath"), Record),
}


@dataclass
class _Storage:
    key: str
    dtype: torch.dtype
    numel: int


def read(window: Window) -> Any:
    """Return the saved value, with a `Stored` in place of each tensor."""
    with checks.parsing(window.folder.label(window.name)):
        is_zip = window.read(4) == ZIP_START
        window.seek(0)
        reader = _Reader(window)
        return reader.zipped() if is_zip else reader.legacy()


class _Reader:
    def __init__(self, window: Window) -> None:
        self._window = window
        self._storages: dict[str, _Storage] = {}
        self._tensors: dict[tuple[Any, ...], InFile] = {}

    def zipped(self) -> Any:
        window = self._window
        entries = {
            each.filename.partition("/")[2]: each
            for each in zipfile.ZipFile(window).infolist()  # type: ignore[call-overload]
        }

        @functools.cache
        def locate(name: str) -> tuple[int, int]:
            entry = entries[name]
            if entry.compress_type != zipfile.ZIP_STORED:
                raise RefusedError("was compressed after it was saved. Save it again with torch.")
            window.seek(checks.natural(entry.header_offset))
            start, *lengths = struct.unpack("<4s22xHH", window.read(30))
            if start != ZIP_START:
                raise ValueError(f"the entry {name} is not where the directory says")
            return entry.header_offset + 30 + sum(lengths), entry.file_size

        if "byteorder" in entries:
            window.seek(locate("byteorder")[0])
            if window.read(6) != b"little":
                raise RefusedError("is from a big-endian machine. Save it again with torch.")
        window.seek(locate("data.pkl")[0])
        value = self._unpickle()
        self._place(lambda key: locate(f"data/{key}"))
        return value

    def legacy(self) -> Any:
        """The legacy format is five pickles, followed by each storage's length and bytes."""
        window = self._window
        if pickles.load(window, {}) != _LEGACY_MAGIC:
            raise RefusedError("is a pickle that torch.save did not write. Save it with that.")
        pickles.load(window, {})
        pickles.load(window, {})
        value, places = self._unpickle(), {}
        keys = pickles.load(window, {})
        end = window.tell()
        for key in keys:
            storage = self._storages[str.strip(key)]
            places[key] = (end + 8, storage.numel * storage.dtype.itemsize)
            end = sum(places[key])
        self._place(places.__getitem__)
        return value

    def _unpickle(self) -> Any:
        # After four arguments come `requires_grad` and the hooks, which are not needed.
        def rebuild_v3(*given: Any) -> InFile:
            dtype, flags = given[6], given[7:]
            return self._tensor(*given[:4], *flags, dtype=dtype)  # type: ignore[misc]

        rebuilders = {
            "torch._utils._rebuild_tensor": self._tensor,
            "torch._utils._rebuild_tensor_v2": lambda *given: self._tensor(*given[:4], *given[6:]),
            "torch._utils._rebuild_tensor_v3": rebuild_v3,
        }
        return pickles.load(self._window, _ALLOWED | rebuilders, self._storage)

    def _storage(self, reference: Any) -> _Storage:
        _, dtype, key, _, numel, *view = reference
        if not isinstance(dtype, torch.dtype) or not isinstance(key, str) or any(view):
            raise ValueError("a storage is of an unknown kind")
        return self._storages.setdefault(key, _Storage(key, dtype, checks.natural(numel)))

    def _tensor(
        self,
        storage: _Storage,
        first: int,
        sizes: Any,
        steps: Any,
        flags: Any = None,
        dtype: torch.dtype | None = None,
    ) -> InFile:
        dtype, shape = dtype or storage.dtype, checks.shape(sizes, "a tensor")
        strides, offset = tuple(map(checks.natural, steps)), checks.natural(first) * dtype.itemsize
        if flags or len(strides) != len(shape) or not isinstance(dtype, torch.dtype):
            raise ValueError("a tensor is a conjugate view, or has impossible strides")
        checks.count_tensors(len(self._tensors))
        # Tied weights come out as one object.
        new = InFile(self._window.folder, self._window.name, offset, shape, dtype, strides)
        return self._tensors.setdefault((storage.key, offset, shape, strides, dtype), new)

    def _place(self, locate: Callable[[str], tuple[int, int]]) -> None:
        for (key, *_), tensor in self._tensors.items():
            start, length = locate(key)
            reach = span(tensor.shape, tensor.strides) * tensor.dtype.itemsize
            if start + length > self._window.length or (reach and tensor.offset + reach > length):
                raise ValueError(f"it ends before the tensor of shape {list(tensor.shape)} does")
            tensor.offset += self._window.start + start
