"""Noticing edits to unsharded weights that their version counters do not show."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from shardwise import _private
from shardwise._weights.origins import leaves, origin_of

_PROBES = "shardwise_probes"
"""On an unsharded weight's storage: functions that say whether it has been edited."""

watchers: set[object] = set()
"""Whatever has unsharded weights out at the moment. While it is empty, no alias needs a look."""


def _probes_of(tensor: Tensor) -> list[Callable[[Tensor], bool]] | None:
    with _private.no_torch_function():
        origin = None if _private.is_wrapper_subclass(tensor) else origin_of(tensor)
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
        before = checksum(_storage_of(tensor))
        probes.append(lambda tensor: checksum(_storage_of(tensor)) != before)


def _storage_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def checksum(tensor: Tensor) -> int:
    """Of its bytes, as a square of integers: the sums of the rows and columns.

    These also show an edit that only reorders values. On a device, this waits for the result.
    """
    found = list(tensor.shape)
    with _private.hidden():
        for leaf in leaves(tensor):
            data = leaf.detach().contiguous().view(-1).view(torch.uint8)
            data = data.clone() if data.storage_offset() % 4 else data
            side = math.isqrt(len(data) // 4)
            square = data[: 4 * side * side].view(torch.int32).view(side, side)
            sums = [square.sum(dim, dtype=torch.int32) for dim in (0, 1)]
            found += torch.cat([*sums, data[4 * side * side :].int()]).tolist()
    return hash(tuple(found))


def sample(tensor: Tensor, count: int) -> Tensor:
    """Elements from all over a tensor, at a stride that no usual shape lines up with."""
    places = torch.arange(count, device=tensor.device) * 1_000_003 % max(tensor.numel(), 1)
    return tensor.reshape(-1)[places] if tensor.numel() else tensor.new_zeros(count)


def is_edited(tensor: Tensor) -> bool:
    """Through an alias that was noted."""
    return any(probe(tensor) for probe in vars(tensor.untyped_storage()).get(_PROBES, ()))
