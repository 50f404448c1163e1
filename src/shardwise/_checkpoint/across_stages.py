"""Making one state of those of a pipeline's stages, and taking one stage's out of it again.

So the files are those of the entire model, and open on any number of stages.
"""

import json
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._api.stages import name_in_two_stages
from shardwise._checkpoint import parts
from shardwise._checkpoint.group import CheckpointGroup
from shardwise._files import checks, trees


class Elsewhere(Tensor):
    """A meta tensor that stands for another stage's."""


def _of_all_parts(group: CheckpointGroup, state: Any) -> list[Any]:
    """Each part's state. Tensors that are one object stay so."""
    described: dict[str, tuple[tuple[int, ...], str]] = {}

    def name_of(tensor: Tensor, _: Any) -> str:
        described[str(id(tensor))] = (tuple(tensor.shape), checks.dtype_name(tensor.dtype))
        return str(id(tensor))

    with group.together():
        tree = json.dumps(trees.encode(state, (), name_of))
    found = []
    for text, tensors in group.from_leaders((tree, described)):
        blank: dict[str, Any] = {
            name: torch.empty(shape, dtype=checks.DTYPES[dtype], device="meta").as_subclass(
                Elsewhere
            )
            for name, (shape, dtype) in tensors.items()
        }
        found.append(trees.decode(json.loads(text), blank.__getitem__))
    found[group.part] = state
    return found


def merged_model(
    group: CheckpointGroup, state: dict[str, Any], buffers: set[str]
) -> tuple[dict[str, Any], set[str]]:
    """All stages' state dict, and its buffers' names. A buffer is that of the first that has it."""
    if len(group.leaders) == 1:
        return state, buffers
    merged: dict[str, Any] = {}
    every: set[str] = set()
    for own, own_buffers in _of_all_parts(group, (state, buffers)):
        for name in (own.keys() & merged.keys()) - own_buffers:
            raise name_in_two_stages(name)
        merged |= {name: each for name, each in own.items() if name not in merged}
        every |= own_buffers
    return merged, every


def merged_optimizer(group: CheckpointGroup, state: Any) -> Any:
    """Groups with the same position and settings become one."""
    if len(group.leaders) == 1:
        return state
    states = _of_all_parts(group, state)
    if not all(isinstance(e, dict) and e.keys() >= {"state", "param_groups"} for e in states):
        raise ValueError("In a pipeline, pass a torch optimizer on every rank, or on none.")
    merged = {**states[0], "state": {}}
    groups: dict[tuple[int, str], dict[str, Any]] = {}
    for own in states:
        for name in own["state"].keys() & merged["state"].keys():
            raise name_in_two_stages(name)
        merged["state"].update(own["state"])
        for index, each in enumerate(own["param_groups"]):
            settings = {k: v for k, v in each.items() if k not in _OF_PARAMETERS}
            plain = {k: v for k, v in settings.items() if not isinstance(v, Tensor)}
            joined = groups.setdefault((index, repr(plain)), settings)
            for key in _OF_PARAMETERS & each.keys():
                joined[key] = [*joined.get(key, ()), *each[key]]
    return merged | {"param_groups": list(groups.values())}


_OF_PARAMETERS = {"params", "param_names"}


def names_elsewhere(group: CheckpointGroup, model: nn.Module) -> set[str]:
    """Those in the entire model's state dict that only other stages have."""
    if len(group.leaders) == 1:
        return set()
    with group.together():
        own = set(map(parts.plain_name, parts.state_of(model)))
    return set().union(*group.from_leaders(own)) - own


def own_optimizer(saved: Any, elsewhere: Collection[str], count: int) -> Any:
    """Without the other stages' parameters. `count` is how many groups this optimizer has."""
    if not elsewhere or not isinstance(saved, dict) or "param_groups" not in saved:
        return saved
    groups = []
    for group in saved["param_groups"]:
        kept = [name not in elsewhere for name in group["params"]]
        own = {
            key: [each for each, keeps in zip(group[key], kept, strict=True) if keeps]
            for key in _OF_PARAMETERS & group.keys()
        }
        groups.append(group | own)
    if len(groups) != count:
        groups = [each for each in groups if each["params"]]
    state = {name: each for name, each in saved.get("state", {}).items() if name not in elsewhere}
    return saved | {"param_groups": groups, "state": state}
