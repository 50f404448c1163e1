"""Making one state of those of a pipeline's stages, and taking one stage's out of it again.

So the files are those of the entire model, and open on any number of stages.
"""

import collections
import hashlib
import json
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._api.stages import LocalStages, name_in_two_stages
from shardwise._checkpoint import parts
from shardwise._checkpoint.group import CheckpointGroup
from shardwise._files import checks, trees
from shardwise._files.stored import bytes_of

_OF_PARAMETERS = {"params", "param_names"}
"""The keys of an optimizer's group that have an entry for each parameter."""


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


def _fingerprint(value: Any, name: str, phase: str) -> str:
    def digest(tensor: Tensor, _: Any) -> str:
        parts.check_values(tensor, name, phase)
        local = parts.on_host(parts.part_of(tensor).local)
        return f"{local.shape} {local.dtype} {hashlib.sha256(bytes_of(local)).hexdigest()}"

    return json.dumps(trees.encode(value, (name,), digest))


def check_shared_buffers(group: CheckpointGroup, model: nn.Module) -> None:
    """The files have one value for each name, so the stages that have a buffer must agree on it."""
    stages = list(model.stages) if isinstance(model, LocalStages) else [model]
    if len(group.leaders) == len(stages) == 1:
        return
    with group.together():
        own = [(name, stage) for stage in stages for name in parts.buffer_names(stage)]
    every = group.from_leaders([name for name, _ in own])
    counts = collections.Counter(name for names in every for name in names)
    with group.together():
        states = {
            stage: {parts.plain_name(k): v for k, v in parts.state_of(stage).items()}
            for stage in stages
        }
        values = [(k, _fingerprint(states[e][k], k, group.phase)) for k, e in own if counts[k] > 1]
    first: dict[str, str] = {}
    for name, value in sorted(pair for pairs in group.from_leaders(values) for pair in pairs):
        if first.setdefault(name, value) != value:
            raise ValueError(
                f"Two stages have different values in a buffer named {name}, and {group.phase} "
                "can keep only one. Set it to None in the stages that do not use it, or give each "
                "stage's a name of its own."
            )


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
    with group.together():
        own_settings = _fingerprints(state, group.phase)
    return _merged(states, group.from_leaders(own_settings))


def merged_list(states: Sequence[Any], phase: str) -> Any:
    """As `merged_optimizer`, for this rank's optimizers of one class."""
    if len(states) == 1:
        return states[0]
    shared = [{k: v for k, v in e.items() if k not in ("state", "param_groups")} for e in states]
    keys = [key for each in states for key in each["state"]]
    if len({_fingerprint(e, "optimizer", phase) for e in shared}) > 1 or len(set(keys)) < len(keys):
        raise ValueError(
            "Two optimizers of one class have state that belongs to no parameter. Pass one of "
            "them in the list, and the others by name in `extra`."
        )
    return _merged(states, [_fingerprints(each, phase) for each in states])


def _fingerprints(state: Any, phase: str) -> list[str]:
    """Of each group's settings."""
    settings = (dict(sorted(_settings(each).items())) for each in state["param_groups"])
    return [_fingerprint(each, "optimizer", phase) for each in settings]


def _merged(states: Sequence[Any], fingerprints: Sequence[list[str]]) -> Any:
    merged = {**next((each for each in states if each["param_groups"]), states[0]), "state": {}}
    groups: dict[tuple[int, str], dict[str, Any]] = {}
    for own, settings in zip(states, fingerprints, strict=True):
        for name in own["state"].keys() & merged["state"].keys():
            raise name_in_two_stages(name)
        merged["state"].update(own["state"])
        for index, each in enumerate(own["param_groups"]):
            joined = groups.setdefault((index, settings[index]), _settings(each))
            for key in _OF_PARAMETERS & each.keys():
                joined[key] = [*joined.get(key, ()), *each[key]]
    in_order = sorted(groups, key=lambda key: key[0])  # So each stage finds its own in its order.
    return merged | {"param_groups": [groups[key] for key in in_order]}


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in group.items() if key not in _OF_PARAMETERS}


def names_elsewhere(group: CheckpointGroup, model: nn.Module) -> set[str]:
    """Those in the entire model's state dict that only other stages have."""
    if len(group.leaders) == 1:
        return set()
    with group.together():
        own = set(map(parts.plain_name, parts.state_of(model)))
    return set().union(*group.from_leaders(own)) - own


def own_optimizer(saved: Any, elsewhere: Collection[str], sizes: Sequence[int]) -> Any:
    """Without the other stages' parameters. `sizes` are those of this optimizer's groups."""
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
    if [bool(each["params"]) for each in groups] != list(map(bool, sizes)):
        empty = [each for each in groups if not each["params"]]
        groups = [each for each in groups if each["params"]]
        for index, size in enumerate(sizes):
            if not size and empty:
                groups.insert(index, empty[-1])
    state = {name: each for name, each in saved.get("state", {}).items() if name not in elsewhere}
    return saved | {"param_groups": groups, "state": state}
