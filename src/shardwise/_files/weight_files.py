"""Writing a folder of safetensors files, replacing any earlier export in it."""

import contextlib
import functools
import json
import os
import re
import shutil
import zlib
from collections.abc import Container, Iterator, Mapping
from pathlib import Path

import torch

from shardwise._files import distributed_safetensors, durable, safetensors, storage, store_exports
from shardwise._files.boxes import Box
from shardwise._files.deferred import Cast
from shardwise._files.sources import INDEX, TRANSFORMERS
from shardwise._files.storage import Location
from shardwise._files.stored import Stored
from shardwise._files.urls import Url

MAX_FILE_BYTES = 50_000_000_000
"""The default `max_shard_size` of transformers' `save_pretrained`."""

_SINGLE = f"{TRANSFORMERS}.safetensors"
_WEIGHTS = r"(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?"
"""What follows the stem in the names of an export's weight files."""
_STAGE = ".shardwise-export"


def is_one_file(path: Location) -> bool:
    return path.suffix.lower() == ".safetensors" and not path.is_dir()


class _CheckedCast(Cast):
    """A cast that raises if a finite value overflows."""

    def __init__(self, name: str, origin: Stored, dtype: torch.dtype) -> None:
        super().__init__(origin, dtype)
        self._name = name

    def _read(self, box: Box, out: torch.Tensor) -> None:
        super()._read(box, out)
        if not (infinite := out.isinf()).any():
            return
        exact = self.origins[0].get(box)[infinite.cpu()]
        if (lost := exact[exact.isfinite()]).numel():
            raise ValueError(
                f"{self._name} has the value {lost[0].item():g}, which would be infinite in "
                f"{self.dtype}. Export in a dtype with a wider range, such as bfloat16, or leave "
                "the dtype out."
            )


def as_dtype(
    tensors: Mapping[str, Stored], dtype: torch.dtype | None, kept: Container[str]
) -> dict[str, Stored]:
    """Cast lazily to `dtype`, except for integers, 8-bit floats and the `kept` names."""

    def cast(name: str, stored: Stored) -> Stored:
        is_float = stored.dtype.is_floating_point and stored.dtype.itemsize > 1
        if dtype is None or dtype == stored.dtype or not is_float or name in kept:
            return stored
        return _CheckedCast(name, stored, dtype)

    return {name: cast(name, each) for name, each in tensors.items()}


@contextlib.contextmanager
def staged(path: Location, stem: str, *, is_adapter: bool = False) -> Iterator[Path]:
    """Yield a staging folder, whose files move to `path` once all of them are on disk."""
    one_file = is_one_file(path)
    folder = path.parent if one_file else path
    others = (_SINGLE, f"{_SINGLE}{INDEX}") if is_adapter else ("adapter_config.json",)
    for name in others:
        if not one_file and (folder / name).exists():
            raise FileExistsError(
                f"{folder} has {name}, and transformers would put the adapter on top of the full "
                "weights beside it. Export to another folder, or remove the earlier export."
            )
    beside = () if one_file or is_adapter else storage.names_in(path)
    if name_of_shard := next(filter(distributed_safetensors.FILE.fullmatch, beside), None):
        raise FileExistsError(
            f"{folder} has {name_of_shard}, and transformers would mix the weights of the two "
            "saves. Export to another folder."
        )
    if isinstance(path, Url):
        weights = re.compile(f"({stem}|adapter_model){_WEIGHTS}")
        with store_exports.staged(path, stem, weights, one_file=one_file) as stage:
            yield stage
        return
    assert isinstance(folder, Path)
    # Jobs that export different files share neither a lock nor a staging folder.
    own = f"-{zlib.crc32(os.fsencode(path.name)):08x}" if one_file else ""
    stage = folder / (_STAGE + own)
    durable.make_folder(folder)
    with durable.locked(folder, durable.LOCK + own):
        shutil.rmtree(stage, ignore_errors=True)
        try:
            durable.make_folder(stage)
            yield stage
            if one_file:
                os.replace(stage / f"{stem}.safetensors", path)
            else:
                _move_in(stage, folder, re.compile(stem + _WEIGHTS))
            durable.flush(folder)
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def _move_in(stage: Path, folder: Path, own: re.Pattern[str]) -> None:
    new = sorted(each.relative_to(stage) for each in stage.rglob("*") if each.is_file())
    for each in new:
        durable.flush(stage / each)
    weights = [str(each) for each in new if own.fullmatch(str(each))]
    old = [name for name in os.listdir(folder) if weights and own.fullmatch(name)]
    if len(weights) > 1:
        # No rename swaps several files. With the old ones gone, a kill cannot leave a mixture.
        for name in sorted(old, reverse=True):
            (folder / name).unlink()
    for each in new:  # The index sorts after its files.
        durable.make_folder((folder / each).parent)
        os.replace(stage / each, folder / each)
    for name in sorted(set(old) - set(weights), reverse=True):
        (folder / name).unlink(missing_ok=True)


def write(
    stage: Path,
    stem: str,
    tensors: Mapping[str, Stored],
    *,
    one_file: bool,
    metadata: Mapping[str, str] | None = None,
    target: Location | None = None,
) -> None:
    """If the `target` of `staged` is in a store, the weights go there, and not into `stage`."""

    def place(name: str) -> Location:
        if isinstance(target, Url):
            return target if one_file else target / name
        return stage / name

    groups: list[dict[str, Stored]] = [{}]
    size = 0
    for name, stored in tensors.items():
        safetensors.code_of(stored, name)
        if groups[-1] and size + stored.nbytes > MAX_FILE_BYTES and not one_file:
            groups.append({})
            size = 0
        groups[-1][name] = stored
        size += stored.nbytes
    weight_map: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        part = f"-{number:05}-of-{len(groups):05}" if len(groups) > 1 else ""
        file = f"{stem}{part}.safetensors"
        produce = functools.partial(safetensors.write, tensors=group, metadata=metadata)
        durable.stream(place(file), produce, size=sum(e.nbytes for e in group.values()), new=True)
        weight_map |= dict.fromkeys(group, file)
    if len(groups) > 1:
        total = sum(each.nbytes for each in tensors.values())
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        durable.write(place(f"{stem}.safetensors{INDEX}"), [json.dumps(index, indent=2).encode()])
