"""Merging the parsed FSDP keys from all sources into one `Settings`."""

import math
import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from shardwise._options import divisors
from shardwise.hf import _keys
from shardwise.hf._keys import ParsedKey

_MIN_PARAMS = 100_000_000
"""The default number of parameters in a unit, as in torch's size-based policy."""
_AXES = ("replicate", "shard", "tensor")


@dataclass(frozen=True)
class Settings:
    sizes: tuple[int, int, int]
    """The sizes of the mesh's replicate, shard and tensor axes."""
    is_mesh_chosen: bool
    reshard: bool
    units: str | int | tuple[str, ...] | Callable[..., bool]
    """The `units` argument of `shard`. An empty tuple makes the entire model one unit."""
    offload: bool
    recompute: bool
    ignored: re.Pattern[str] | tuple[nn.Module, ...]
    exports: bool
    """Whether Trainer's checkpoints also hold the full model as safetensors."""
    idle: tuple[str, ...]
    """The keys that were given and have no effect here."""


def settle(said: Sequence[ParsedKey], ranks: int) -> Settings:
    found = _keys.agreed(said)
    facts = {fact: each.facts[fact] for fact, each in found.items()}
    sizes = _sizes(found, facts, ranks)
    return Settings(
        sizes=sizes,
        is_mesh_chosen=sizes != (1, ranks, 1),
        reshard=facts.get("reshard", True),
        units=_units(found, facts),
        offload=facts.get("offload", False),
        recompute=facts.get("recompute", False),
        ignored=facts.get("ignored", ()),
        exports=facts.get("exports", True),
        idle=tuple(key for key in _keys.TUNING if any(each.key == key for each in said)),
    )


def _sizes(found: dict[str, ParsedKey], facts: dict[str, Any], ranks: int) -> tuple[int, int, int]:
    layout = facts.get("layout", "shard")
    replicate, shard, tensor = (facts.get(axis, 1) for axis in _AXES)
    given = [found[axis] for axis in _AXES if facts.get(axis, 1) > 1]
    if not given:
        local = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        shard = {"shard": ranks, "hybrid": local, "replicate": 1}[layout]
        if ranks % shard:
            raise ValueError(
                f"{found['layout'].quote} needs the same number of ranks on each host, and this "
                f"one has {local} of {ranks}. Set the sizes in parallelism_config."
            )
        return ranks // shard, shard, 1
    if math.prod((replicate, shard, tensor)) != ranks:
        raise ValueError(
            f"{' with '.join(each.quote for each in given)} does not fit the {ranks} ranks of this "
            f"job. The product of dp_replicate_size, dp_shard_size and tp_size must be {ranks}, so "
            f"each is {divisors(ranks)}."
        )
    if layout == "replicate" and shard > 1:
        raise _keys.contradiction(found["layout"], found["shard"])
    return replicate, shard, tensor


def _units(found: dict[str, ParsedKey], facts: dict[str, Any]) -> Any:
    policy = facts.get("wrap")
    given = [found[fact] for fact in ("classes", "min_params") if fact in found]
    if policy == "NO_WRAP" and "classes" in found:
        raise _keys.contradiction(found["wrap"], found["classes"])
    if policy is None and len(given) > 1:
        raise _keys.contradiction(*given)
    if policy is None:
        return facts.get("classes") or facts.get("min_params", "auto")
    fact, default = {
        "TRANSFORMER_BASED_WRAP": ("classes", "auto"),
        "SIZE_BASED_WRAP": ("min_params", _MIN_PARAMS),
        "NO_WRAP": ("", ()),
    }.get(policy if isinstance(policy, str) else "", ("", policy))
    for each in given:
        if fact not in each.facts:
            warnings.warn(f"{each.quote} has no effect beside {found['wrap'].quote}.", stacklevel=2)
    return facts.get(fact, default)
