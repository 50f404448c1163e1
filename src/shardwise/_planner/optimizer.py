"""What an optimizer keeps and needs for one rank's shards, from two steps on fake tensors."""

import collections
import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._planner.ledger import Block, Freed, Ledger, Work
from shardwise._planner.outline import Outline


class Stepping(NamedTuple):
    state: int
    temporary: int
    work: Work


def fused_adamw(parameters: list[Tensor]) -> Optimizer:
    return torch.optim.AdamW(parameters, fused=True)


def stepping(outline: Outline, given: Any, ranks: int, *, on_gpu: bool) -> Stepping:
    ledger = Ledger(1)
    wanted: dict[int, tuple[Any, torch.dtype, bool]] = {
        id(p): (p.shape, p.dtype, p.requires_grad) for p in outline.model.parameters()
    }
    for weight in (each for unit in outline.units_on(ranks) for each in unit.weights):
        shape, trains = weight.split.local_shape(0), weight.parameter.requires_grad
        wanted[id(weight.parameter)] = (shape, weight.shard_dtype, trains)
    if given is fused_adamw:  # It treats all elements alike, and one tensor traces faster.
        totals = collections.Counter[tuple[torch.dtype, bool]]()
        for shape, dtype, trains in wanted.values():
            totals[dtype, trains] += math.prod(shape)
        wanted = {key: ((totals[kind],), *kind) for key, kind in enumerate(totals)}
    memo: dict[int, Any] = {}
    for key, (shape, dtype, trains) in wanted.items():
        shard = memo[key] = nn.Parameter(ledger.fake(shape, dtype), trains)
        shard.grad = ledger.fake(shape, dtype) if trains else None
    trainable = [each for each in memo.values() if each.requires_grad]
    if not trainable:
        raise ValueError("No parameter of the model requires a gradient, so there is no step.")
    try:
        with ledger.recording():
            optimizer = _built(given, trainable, memo)
            for group in optimizer.param_groups if on_gpu else ():
                if group.get("foreach", False) is None and not group.get("fused"):
                    group["foreach"] = True  # Torch's default there.
            optimizer.step()
            first = len(ledger.log)
            optimizer.step()
    except Exception as error:
        raise ValueError(
            f"The optimizer cannot be traced ({type(error).__name__}: {error!s:.200}). Pass a "
            "function from parameters to an optimizer, or an optimizer of this model, whose step "
            "needs no closure and no values. One with as much state can stand in for it."
        ) from error
    level, highest, work = 0, 0, Work()
    for index, entry in enumerate(ledger.log):
        if isinstance(entry, Block):
            level += entry.nbytes
        elif isinstance(entry, Freed):
            level -= entry.block.nbytes
        elif isinstance(entry, Work) and index >= first:
            work.add(entry)
        highest = max(highest, level if index >= first else 0)
    return Stepping(level, max(highest - level, 0), work)


def _built(given: Any, trainable: list[Tensor], memo: dict[int, Any]) -> Optimizer:
    if isinstance(given, Optimizer):
        built = copy.deepcopy(given, {**memo, id(given.state): collections.defaultdict(dict)})
    else:
        built = given(trainable)
    shards = set(memo.values())
    if any(each not in shards for group in built.param_groups for each in group["params"]):
        raise ValueError("it has other parameters than those that it should step")
    return built
