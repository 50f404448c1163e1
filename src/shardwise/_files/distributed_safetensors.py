"""Safetensors from torch's `HuggingFaceStorageWriter`: a file for each rank, with its shards.

The files say where each shard starts, but neither the full shapes nor how many ranks wrote them.
So if the last rank's file is lost, only a comparison with the model's shapes can show it.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch

from shardwise._files import checks
from shardwise._files.boxes import Box
from shardwise._files.checks import BadFileError
from shardwise._files.chunked import UNCHECKED, Chunked, Files, Place
from shardwise._files.folder import Folder
from shardwise._files.stored import Stored

FORMAT = "distributed safetensors"
FILE = re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors")
CURE = "Each rank wrote a file: copy all the files of one save, and none of another."

_Shard = tuple[tuple[int, ...], Stored]
"""Where it starts in the full tensor, and its values."""


class _Assembled(Chunked):
    def __init__(self, folder: Folder, name: str, shards: list[_Shard]) -> None:
        shards = [each for each in shards if each[1].nbytes] or shards[:1]
        self._shards = [each for _, each in shards]
        (dtype,) = {each.dtype for each in self._shards}
        rows = [[i, 0, 0, UNCHECKED, *at, *each.shape] for i, (at, each) in enumerate(shards)]
        ends = numpy.max([numpy.add(at, each.shape) for at, each in shards], axis=0)
        table = numpy.array(rows, dtype=numpy.int64)
        super().__init__(Files(folder, ()), name, tuple(map(int, ends)), dtype, table)

    def _open(self, place: Place, held: Box) -> Stored:
        return self._shards[place.file]


def shards_in(
    label: str, tensors: Mapping[str, Stored], metadata: Mapping[str, Any]
) -> Iterator[tuple[str, _Shard]]:
    """Yield the shards in one file, which an ordinary safetensors file has none of."""
    with checks.parsing(label):
        if text := metadata.get("DCP_SHARDING_INFO"):
            starts = json.loads(text)
            for name, each in tensors.items():
                yield name, (checks.shape(starts[name]["saved_offsets"], name), each)


def assemble(folder: Folder, name: str, shards: list[_Shard], copies: list[Stored]) -> Stored:
    """Join a tensor's shards. `copies` are from other files, such as the consolidated one."""
    try:
        full = _Assembled(folder, name, shards)
    except ValueError:
        raise BadFileError(
            f"The shards of {name} in {folder.path} do not make up one tensor. {CURE}"
        ) from None
    row = [(size // 2, min(size, 1)) for size in full.shape[:-1]]
    sample = (*row, *((0, min(size, 256)) for size in full.shape[-1:]))
    for copy in copies:
        if copy.shape != full.shape or not torch.equal(copy.get(sample), full.get(sample)):
            raise BadFileError(
                f"{copy.label} and the files shard-*.safetensors beside it differ in {name}. "
                "They are from different saves: give each save a folder of its own."
            )
    return full
