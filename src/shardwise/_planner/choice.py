"""The options that a plan is made for, checked once."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.distributed.device_mesh import DeviceMesh

from shardwise import _options

MAX_RANKS = 1 << 20
AXES = ("replicate", "shard", "tensor", "context")
"""In the order of `shardwise.mesh`'s arguments."""


class Computation(NamedTuple):
    """The fields of a `Choice` that change a trace. Choices that agree in these share one."""

    recompute: float
    context: int
    fused_loss: bool
    offloads_inputs: bool
    expert_parallel: int


@dataclass(frozen=True)
class Choice:
    """The options that change memory and time, and not results."""

    replicate: int
    shard: int
    tensor: int
    reshard_after_forward: bool | int
    recompute: float
    offload: bool
    context: int = 1
    fused_loss: bool = False
    offloads_inputs: bool = False
    """With `recompute="offload"`."""
    expert_parallel: int = 1

    @property
    def ranks(self) -> int:
        return self.replicate * self.sharding * self.tensor

    @property
    def sharding(self) -> int:
        """How many ranks shard each weight."""
        return self.shard * self.context

    @property
    def reshard_to(self) -> int:
        return _options.read_reshard(self.reshard_after_forward, self.sharding)

    @property
    def computation(self) -> Computation:
        return Computation(*(getattr(self, name) for name in Computation._fields))

    def as_arguments(self) -> list[str]:
        """For `shard`, without its defaults."""
        sizes = {axis: getattr(self, axis) for axis in AXES}
        axes = ", ".join(f"{k}={v}" for k, v in sizes.items() if v > 1 or k == "shard")
        recompute = '"offload"' if self.offloads_inputs else self.recompute == 1 or self.recompute
        given = {
            f"mesh=shardwise.mesh({axes})": self.shard != self.ranks,
            f"reshard_after_forward={self.reshard_after_forward}": (
                self.reshard_after_forward is not True
            ),
            f"recompute={recompute}": self.recompute,
            "offload=True": self.offload,
            "fused_loss=True": self.fused_loss,
            f"expert_parallel={self.expert_parallel}": self.expert_parallel > 1,
        }
        return [text for text, is_needed in given.items() if is_needed]


def read_count(name: str, value: Any, most: int) -> int:
    if type(value) is not int or not 0 < value <= most:
        raise ValueError(
            f"{name}={value!r:.40} is impossible. Use a whole number from 1 to {most:,}."
        )
    return value


def read_mesh(given: Any, ranks: int) -> dict[str, int]:
    if isinstance(given, DeviceMesh):
        names = given.mesh_dim_names or ()
        given = dict(zip(names, given.shape, strict=False)) if names else tuple(given.shape)
    if isinstance(given, (tuple, list)) and 0 < len(given) <= len(AXES):
        given = dict(zip(AXES[len(given) == 1 :], given, strict=False))
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not set(given) <= set(AXES):
        raise ValueError(
            f"mesh={given!r:.80} is not understood. A plan needs no process group: give the sizes "
            'as in {"replicate": 2, "shard": 8, "tensor": 1, "context": 1}.'
        )
    sizes = {k: read_count(k, v, MAX_RANKS) for k, v in given.items() if v is not None}
    found = {**dict.fromkeys(AXES, 1), "shard": ranks // math.prod(sizes.values()), **sizes}
    if math.prod(found.values()) != ranks:
        asked = ", ".join(f"{axis}={size}" for axis, size in sizes.items())
        raise ValueError(
            f"A mesh with {asked} does not fit {ranks} ranks. The product of the sizes must be "
            f"{ranks}, so each is {_options.divisors(ranks)}."
        )
    return found


def read_size(value: Any) -> int:
    """Bytes. As on a data sheet, 80GB and 80g are 80e9, and 80GiB is 80 * 2**30."""
    pattern = r"(\d+(?:\.\d*)?(?:e\+?\d+)?|\.\d+)\s*(?:([kmgt])(i)?)?(b|bytes?)?"
    found = re.fullmatch(pattern, str(value).strip().lower().replace("_", ""))
    if found is not None:
        number, prefix, is_binary, unit = found.groups()
        size = float(number) * (1024 if is_binary else 1000) ** " kmgt".index(prefix or " ")
        # A bare 80 means gigabytes to one person, and bytes to another.
        if (prefix or unit or size >= 2**20) and 1 <= size < math.inf:
            return int(size)
    raise ValueError(f"{value!r:.40} is not a size. Write it with its unit, as in 80GB or 80 GiB.")
