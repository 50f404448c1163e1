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
_AXES = ("replicate", "shard", "tensor", "context", "sequence")
"""The last two, from `cp_size` and `sp_size`, are both the context axis."""


@dataclass(frozen=True)
class Settings:
    sizes: tuple[int, int, int]
    """The sizes of the mesh's replicate, shard and tensor axes."""
    context: int
    is_mesh_chosen: bool
    reshard: bool
    units: str | int | tuple[str, ...] | Callable[..., bool]
    """The `units` argument of `shard`. An empty tuple makes the entire model one unit."""
    offload: bool
    recompute: bool | str
    options: dict[str, Any]
    """The further arguments of `shard` that were given."""
    ignored: re.Pattern[str] | tuple[nn.Module, ...]
    exports: bool
    """Whether Trainer's checkpoints also hold the full model as safetensors."""
    idle: tuple[str, ...]
    """The keys that were given and have no effect here."""

    @property
    def copies(self) -> int:
        """How many neighbouring ranks take the same batch."""
        return self.context * self.sizes[2]


def settle(said: Sequence[ParsedKey], ranks: int) -> Settings:
    found = _keys.agreed(said)
    facts = {fact: each.facts[fact] for fact, each in found.items()}
    replicate, shard, tensor, context = _sizes(found, facts, ranks)
    sizes = replicate, shard, tensor
    if (experts := facts.pop("expert_parallel", 1)) > 1:
        if shard * context % experts:
            raise ValueError(
                f"{found['expert_parallel'].quote} does not divide the {shard * context} ranks "
                f"that shard. Use {divisors(shard * context)}."
            )
        facts["expert_parallel"] = experts
    return Settings(
        sizes=sizes,
        context=context,
        is_mesh_chosen=sizes != (1, ranks, 1),
        reshard=facts.get("reshard", True),
        units=_units(found, facts),
        offload=facts.get("offload", False),
        recompute="offload" if facts.get("offloads_inputs") else facts.get("recompute", False),
        options={name: facts[name] for name in _keys.SHARD_OPTIONS if facts.get(name)},
        ignored=facts.get("ignored", ()),
        exports=facts.get("exports", True),
        idle=tuple(key for key in _keys.TUNING if any(each.key == key for each in said)),
    )


def _sizes(found: dict[str, ParsedKey], facts: dict[str, Any], ranks: int) -> tuple[int, ...]:
    layout = facts.get("layout", "shard")
    replicate, shard, tensor, context, sequence = (facts.get(axis, 1) for axis in _AXES)
    if context > 1 and sequence > 1:
        raise _keys.contradiction(found["context"], found["sequence"])
    context *= sequence
    given = [found[axis] for axis in _AXES if facts.get(axis, 1) > 1]
    if not given:
        local = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        shard = {"shard": ranks, "hybrid": local, "replicate": 1}[layout]
        if ranks % shard:
            raise ValueError(
                f"{found['layout'].quote} needs the same number of ranks on each host, and this "
                f"one has {local} of {ranks}. Set the sizes in parallelism_config."
            )
        return ranks // shard, shard, 1, 1
    if math.prod((replicate, shard, tensor, context)) != ranks:
        raise ValueError(
            f"{' with '.join(each.quote for each in given)} does not fit the {ranks} ranks of this "
            f"job. The product of dp_replicate_size, dp_shard_size, tp_size, cp_size and sp_size "
            f"must be {ranks}, so each is {divisors(ranks)}."
        )
    if layout == "replicate" and shard * context > 1:  # The context ranks shard too.
        axis = next(each for each in ("shard", "context", "sequence") if facts.get(each, 1) > 1)
        raise _keys.contradiction(found["layout"], found[axis])
    return replicate, shard, tensor, context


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
