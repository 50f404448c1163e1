"""The `.metadata` file of `torch.distributed.checkpoint` (DCP), a pickle of its classes.

Neither the reader nor the writer imports those classes. Their package imports torch's FSDP, and at
millions of chunks it would take minutes and gigabytes to build the objects only to pickle them.
"""

import pickle
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch

from shardwise._files import boxes, checks, pickles, torch_save
from shardwise._files.checks import RefusedError
from shardwise._files.chunked import UNCHECKED, Chunked, Files, Place
from shardwise._files.folder import Folder, Window
from shardwise._files.pickles import Record
from shardwise._files.trees import KeyPath

METADATA = ".metadata"

_PACKAGE = "torch.distributed.checkpoint"
_CLASSES = {
    "Metadata": "metadata",
    "MetadataIndex": "metadata",
    "TensorStorageMetadata": "metadata",
    "BytesStorageMetadata": "metadata",
    "ChunkStorageMetadata": "metadata",
    "TensorProperties": "metadata",
    "StorageMeta": "metadata",
    "_MEM_FORMAT_ENCODING": "metadata",
    "_StorageInfo": "filesystem",
}
_ALLOWED = {
    **torch_save.TORCH_VALUES,
    **{f"{_PACKAGE}.{module}.{name}": Record for name, module in _CLASSES.items()},
    **dict.fromkeys(("pathlib.PosixPath", "pathlib._local.PosixPath"), Record),
    **dict.fromkeys(("pathlib.WindowsPath", "pathlib._local.WindowsPath"), Record),
    "torch.serialization._get_layout": Record,
    # Python 3.11.2 pickles enum members as a `getattr` call. A `Record` looks nothing up.
    "builtins.getattr": Record,
}


# Reading


class Pickled:
    """A non-tensor entry, which is only read on demand."""

    def __init__(self, window: Window) -> None:
        self._window = window

    def read(self) -> Any:
        self._window.seek(0)
        return torch_save.read(self._window)


def read(folder: Folder) -> dict[str, Any]:
    """Return the nested state dict, with a `Stored` or a `Pickled` for each entry."""
    window = Window(folder, METADATA, 0, folder.size(METADATA))
    window.limit = checks.MAX_MANIFEST_BYTES
    with checks.parsing(folder.label(METADATA)):
        metadata = pickles.load(window, _ALLOWED)
        entries, paths = metadata["state_dict_metadata"], metadata["planner_data"] or {}
        checks.count_tensors(len(entries))
        storage = metadata["storage_data"]
        names = sorted({checks.inside(where["relative_path"]) for where in storage.values()})
        numbers = {file: number for number, file in enumerate(names)}
        files, places = Files(folder, names), {}
        for index, where in storage.items():
            name = str.__str__(index["fqn"])
            if where.state.get("transform_descriptors"):
                raise RefusedError(f"says that {name} is compressed. Save it without extensions.")
            offset, length = checks.natural(where["offset"]), checks.natural(where["length"])
            place = Place(numbers[checks.inside(where["relative_path"])], offset, length, UNCHECKED)
            files.require(place, name)
            places[name, checks.shape(index.state.get("offset") or (), name)] = place

        root: dict[str, Any] = {}
        for name, entry in entries.items():
            value: Any
            if "chunks" not in entry.state:
                value = Pickled(files.window(places[str.__str__(name), ()]))
            else:
                value = _tensor(files, str.__str__(name), entry, places)
            _insert(root, paths.get(name, [name]), value)
        return _with_lists(root)


def _tensor(files: Files, name: str, entry: Record, places: Mapping[Any, Place]) -> Chunked:
    shape, properties = checks.shape(entry["size"], name), entry["properties"].state
    dtype = properties["dtype" if isinstance(properties, dict) else 0]
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name} has no dtype")
    rows = []
    for chunk in entry["chunks"]:
        starts, lengths = checks.shape(chunk["offsets"], name), checks.shape(chunk["sizes"], name)
        if len(starts) != len(shape) or len(lengths) != len(shape):
            raise ValueError(f"a chunk of {name} has the wrong number of dims")
        if 0 not in lengths:
            rows.append([*places[name, starts], *starts, *lengths])
    return Chunked(files, name, shape, dtype, numpy.array(rows, dtype=numpy.int64))


def _insert(root: dict[Any, Any], path: KeyPath, value: Any) -> None:
    if len(path) > checks.MAX_DEPTH or not all(type(key) in (str, int) for key in path):
        raise ValueError("an entry's path is too deep, or not made of keys")
    for key in path[:-1]:
        root = root.setdefault(key, {})
    root[path[-1]] = value


def _with_lists(value: Any) -> Any:
    """Turn dicts with integer keys back into lists. DCP saves a real dict's keys as strings."""
    if not isinstance(value, dict):
        return value
    if value and all(type(key) is int for key in value):
        return [_with_lists(value[key]) for key in sorted(value)]
    return {key: _with_lists(each) for key, each in value.items()}


# Writing, as opcodes of pickle protocol 2


def _int(value: int) -> bytes:
    if value < 1 << 31:
        return pickle.BININT + struct.pack("<i", value)
    return pickle.LONG1 + b"\x08" + struct.pack("<q", value)


def text(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return b"".join((pickle.MARK, *items, pickle.TUPLE))


class _Emitter:
    def __init__(self) -> None:
        self._memo: dict[bytes, bytes] = {}

    def once(self, code: bytes) -> bytes:
        """Memoize `code`, or refer to its first use. Calls must come in the order of the output."""
        if code in self._memo:
            return self._memo[code]
        index = len(self._memo)
        short = index < 256
        number = struct.pack("<B" if short else "<I", index)
        self._memo[code] = (pickle.BINGET if short else pickle.LONG_BINGET) + number
        return code + (pickle.BINPUT if short else pickle.LONG_BINPUT) + number

    def size(self, sizes: Sequence[int]) -> bytes:
        kind = self.once(_global("torch", "Size"))
        return kind + _tuple(_tuple(*map(_int, sizes))) + pickle.REDUCE

    def kind(self, name: str) -> bytes:
        return self.once(_global(f"{_PACKAGE}.{_CLASSES[name]}", name))

    def begin(self, name: str) -> bytes:
        return self.kind(name) + _BEGIN

    def key(self, name: str) -> bytes:
        return self.once(text(name))


_BEGIN = pickle.EMPTY_TUPLE + pickle.NEWOBJ + pickle.EMPTY_DICT + pickle.MARK
_END = pickle.SETITEMS + pickle.BUILD


def write(
    entries: Mapping[str, tuple[KeyPath, Chunked | Place]], files: Sequence[str]
) -> Iterator[bytes]:
    """Yield a pickle of DCP's `Metadata`, without the two bytes that name the protocol."""
    emit = _Emitter()
    key = emit.key
    yield emit.begin("Metadata") + key("version") + text("1.0.0")
    yield key("storage_meta") + pickle.NONE + key("planner_data") + pickle.EMPTY_DICT
    for name, (path, _) in entries.items():
        keys = (_int(each) if isinstance(each, int) else text(each) for each in path)
        yield text(name) + _tuple(*keys) + pickle.SETITEM

    yield key("state_dict_metadata") + pickle.EMPTY_DICT
    for name, (_, entry) in entries.items():
        if isinstance(entry, Place):
            yield text(name) + emit.begin("BytesStorageMetadata") + _END + pickle.SETITEM
            continue
        yield (
            text(name) + emit.begin("TensorStorageMetadata") + key("size") + emit.size(entry.shape)
        )
        yield key("properties") + _properties(emit, entry.dtype) + key("chunks") + pickle.EMPTY_LIST
        for _, box in entry.chunks():
            yield (
                emit.begin("ChunkStorageMetadata")
                + (key("offsets") + emit.size([start for start, _ in box]))
                + (key("sizes") + emit.size(boxes.shape_of(box)))
                + (_END + pickle.APPEND)
            )
        yield _END + pickle.SETITEM

    yield key("storage_data") + pickle.EMPTY_DICT
    for name, (_, entry) in entries.items():
        chunks = [(entry, None)] if isinstance(entry, Place) else entry.chunks()
        for place, held in chunks:
            yield (
                (emit.begin("MetadataIndex") + key("fqn") + key(name) + key("offset"))
                + (pickle.NONE if held is None else emit.size([start for start, _ in held]))
                + (key("index") + pickle.NONE + _END + emit.begin("_StorageInfo"))
                + (key("relative_path") + key(files[place.file]))
                + (key("offset") + _int(place.offset) + key("length") + _int(place.length))
                + (_END + pickle.SETITEM)
            )
    yield _END + pickle.STOP


def _properties(emit: _Emitter, dtype: torch.dtype) -> bytes:
    """DCP's `TensorProperties`: strided, no `requires_grad`, contiguous, and not pinned."""
    start = emit.kind("TensorProperties") + pickle.EMPTY_TUPLE + pickle.NEWOBJ
    state = _tuple(
        _global("torch", checks.dtype_name(dtype)),
        _global("torch", "strided"),
        pickle.NEWFALSE,
        emit.kind("_MEM_FORMAT_ENCODING") + _tuple(_int(0)) + pickle.REDUCE,
        pickle.NEWFALSE,
    )
    return start + state + pickle.BUILD
