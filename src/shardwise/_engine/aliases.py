"""Noticing edits to gathered weights that their version counters do not show."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from shardwise import _private
from shardwise._engine.origins import origin_of

_PROBES = "shardwise_probes"
"""On a gathered weight's storage: functions that say whether it has been edited."""

watchers: set[object] = set()
"""Whatever has gathered weights out at the moment. While it is empty, no alias needs a look."""


def _probes_of(tensor: Tensor) -> list[Callable[[Tensor], bool]] | None:
    origin = origin_of(tensor) if not _private.has_torch_function((tensor,)) else None
    if origin is None:
        return None
    origin.weight.has_aliases = True
    return vars(tensor.untyped_storage()).setdefault(_PROBES, [])


def note_data(alias: Tensor) -> None:
    """Each `.data` has a version counter of its own."""
    if (probes := _probes_of(alias)) is not None and not alias.is_inference():
        counter = _private.version_counter(alias)
        probes.append(lambda _: _private.version(counter) > 0)


def note_numpy(tensor: Tensor) -> None:
    if tensor.is_cpu and (probes := _probes_of(tensor)) is not None:
        before = _checksum(tensor)
        probes.append(lambda full: _checksum(full) != before)


def _checksum(tensor: Tensor) -> int:
    with _private.hidden():
        data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
        return zlib.crc32(Tensor.numpy(data).data)


def is_edited(full: Tensor) -> bool:
    """Through an alias that was noted."""
    return any(probe(full) for probe in vars(full.untyped_storage()).get(_PROBES, ()))
