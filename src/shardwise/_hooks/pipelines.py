"""Noticing that a sharded module is a stage of one of torch's pipelines.

Clipping and checkpoints then cover the other stages too. A weight that is tied across stages would
train as two, so it is refused.
"""

import gc
import weakref
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn

from shardwise import _hf_conventions, _private
from shardwise._modules import module_state, parameter_table
from shardwise._weights import aliases
from shardwise._weights.unit import ShardedWeight, Unit

_SAMPLES = 256
_TIE_CURE = (
    "A pipeline would train its two uses apart. Untie it and give each a value of its own, or "
    "keep both uses in one stage."
)

_groups: "weakref.WeakKeyDictionary[Unit, dist.ProcessGroup]" = weakref.WeakKeyDictionary()
_checked: "weakref.WeakKeyDictionary[Unit, int]" = weakref.WeakKeyDictionary()
"""The index of the stage that has run the unit."""
_seen: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _note(stage: Any) -> list[Unit]:
    units = module_state.units_under(stage.submod) if isinstance(stage.submod, nn.Module) else []
    if stage.group_size > 1:
        group: Any = stage.group or dist.group.WORLD
        _groups.update(dict.fromkeys(units, group))
    return units


def note_forward() -> None:
    """Before a forward of a sharded module."""
    stage = _private.running_stage()
    if stage is None or stage in _seen:
        return
    units = _note(stage)
    for unit in units:
        if _checked.setdefault(unit, stage.stage_index) != stage.stage_index:
            raise ValueError(f"{unit.weights[0].name} is tied across stages. {_TIE_CURE}")
    for module in stage.submod.modules():
        if (name := _hf_conventions.half_of_a_tie(module)) is not None:
            raise ValueError(
                f"{name} is tied across stages by config.tie_word_embeddings. {_TIE_CURE}"
            )
    if units and stage.group_size > 1:
        _compare_with_embeddings(stage)
    _seen.add(stage)


def _compare_with_embeddings(stage: Any) -> None:
    """After a model is cut into stages, only equal values show that its head was its embedding.

    Stages run their first forwards in order, so a later one finds an earlier one's note.
    """
    ranks = dist.get_process_group_ranks(stage.group or dist.group.WORLD)
    store = dist.PrefixStore(f"shardwise-embeddings-{hash(tuple(ranks))}", _private.default_store())
    own: dict[str, str] = {}
    others: list[tuple[str, ShardedWeight]] = []
    for module in stage.submod.modules():
        weight = parameter_table.weights_of(module).get("weight")
        if (
            weight
            and len(weight.shape) == 2
            and weight.shard.requires_grad
            and weight.local.numel()
        ):
            with _private.hidden():
                values = aliases.sample(weight.local, _SAMPLES)
                if values.min() == values.max():
                    continue
                key = f"{tuple(weight.shape)} {aliases.checksum(values)}"
            if isinstance(module, nn.Embedding):
                own[key] = weight.name
            else:
                others.append((key, weight))
    for key, weight in others:
        if key not in own and store.check([key]):
            raise ValueError(
                f"{weight.name} is tied across stages: it equals the embedding "
                f"{store.get(key).decode()} of an earlier one. {_TIE_CURE}"
            )
    for key, name in own.items():
        store.set(key, name)


def units_in_stages() -> list[Unit]:
    return list(_groups)


def group_of(units: Iterable[Unit], *, searches: bool) -> dist.ProcessGroup | None:
    """The pipeline's group, if these units are in a stage. A stage that has run needs no search."""
    if (kind := _private.stage_class()) is None:
        return None
    units = list(units)
    if searches and not any(unit in _groups for unit in units):
        for each in gc.get_objects():
            if issubclass(type(each), kind) and hasattr(each, "group_size"):
                _note(each)
    return next((_groups[unit] for unit in units if unit in _groups), None)
