"""What one rank has to save."""

import collections
import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardwise._checkpoint import across_stages, optimizer_lists, optimizers, parts, randomness
from shardwise._checkpoint.group import CheckpointGroup, check_same_weights, unwrapped
from shardwise._checkpoint.parts import Part
from shardwise._files import checks, manifest, trees
from shardwise._files.trees import KeyPath, StateOf
from shardwise._modules import module_state

_MOST_VALUES = 1000
"""A container with more, and no tensor, is one entry for torch's tools."""


@dataclass
class Item:
    state: str
    """The key of the state that has it."""
    shape: tuple[int, ...]
    part: Part
    shard_dims: list[int | None] | None
    """`None` for a plain tensor, which is each rank's own."""
    leader: int = 0
    """The rank whose plain tensor has the name itself. Other ranks write theirs if it differs."""


@dataclass
class Snapshot:
    trees: dict[str, bytes] = field(default_factory=dict)
    tensors: dict[str, Item] = field(default_factory=dict)
    mesh: dict[str, int] = field(default_factory=dict)
    buffers: list[str] = field(default_factory=list)
    """The names in the model's state that are no parameters."""
    entries: dict[str, tuple[KeyPath, str | bytes]] = field(default_factory=dict)
    """On the first rank, for torch's tools: the name of a tensor, or another value, saved."""


def is_stateful(value: Any) -> bool:
    names = ("state_dict", "load_state_dict")
    return not isinstance(value, type) and all(callable(getattr(value, n, None)) for n in names)


def read_extra(extra: Any, optimizer: Any) -> Mapping[str, Any]:
    if optimizer_lists.is_list(optimizer):
        optimizer_lists.check(optimizer)
    elif optimizer is not None and not is_stateful(optimizer):
        raise ValueError(
            f"optimizer is a {type(optimizer).__name__}, which has no state_dict(). "
            "Pass an optimizer or a list of them, and anything else by name in `extra`."
        )
    if extra is None:
        return {}
    if not isinstance(extra, Mapping) or not all(isinstance(key, str) for key in extra):
        raise ValueError(
            'extra must be a dict with names for keys, as in {"scheduler": scheduler}.'
        )
    return extra


def _state_of(value: Any, names: optimizers.Names, depth: int = 0) -> Any:
    if isinstance(value, nn.Module):
        state = parts.state_of(unwrapped(value, "save()"))
        return StateOf({parts.plain_name(name): each for name, each in state.items()})
    if isinstance(value, Optimizer):
        return StateOf(optimizers.state_of(value, names))
    if is_stateful(value):
        return StateOf(value.state_dict())
    if (generator := randomness.adapted(value)) is not None:
        return StateOf(generator.get())
    if depth > checks.MAX_DEPTH:
        raise ValueError(f"extra contains itself, or is nested more than {depth - 1} deep.")
    return trees.mapped(value, lambda _, item: _state_of(item, names, depth + 1))


def devices_of(model: nn.Module) -> set[torch.device]:
    """With the one that it computes on, where its shards are offloaded."""
    computing = {unit.mesh.comm.device for unit in module_state.units_under(model)}
    return computing | {each.device for each in model.parameters()}


def take(group: CheckpointGroup, model: nn.Module, optimizer: Any, extra: Any) -> Snapshot:
    """All ranks call this. The tensors in it are still those of the run."""
    with group.together():
        states, buffers = _states(model, optimizer, extra), parts.buffer_names(model)
    check_same_weights(group, {k: v for k, v in (extra or {}).items() if isinstance(v, nn.Module)})
    across_stages.check_shared_buffers(group, model)
    states["model",], buffers = across_stages.merged_model(group, states["model",], buffers)
    states = _with_merged_optimizers(group, states)
    snapshot = Snapshot(buffers=sorted(buffers))
    with group.together():
        for path, state in states.items():
            _add_state(snapshot, group, path, state)
    return snapshot


def _with_merged_optimizers(
    group: CheckpointGroup, states: dict[KeyPath, Any]
) -> dict[KeyPath, Any]:
    """With one state for each class of optimizer that any stage has."""
    own = {path[1]: each for path, each in states.items() if path[0] == optimizer_lists.SEVERAL}
    every = group.from_leaders(list(own)) if len(group.leaders) > 1 else [list(own)]
    kinds = sorted({kind for of_stage in every for kind in of_stage})
    merged: dict[KeyPath, Any] = {("model",): states["model",]}
    for kind in kinds:
        path = (optimizer_lists.SEVERAL, kind) if len(kinds) > 1 else (optimizer_lists.ONE,)
        state = own.get(kind, {"state": {}, "param_groups": []} if own else None)
        merged[path] = across_stages.merged_optimizer(group, state)
    return merged | {k: v for k, v in states.items() if k[0] != optimizer_lists.SEVERAL}


def _states(model: nn.Module, optimizer: Any, extra: Any) -> dict[KeyPath, Any]:
    extra = read_extra(extra, optimizer)
    names = optimizer_lists.with_outsiders(optimizers.parameter_names(model, extra), optimizer)
    states: dict[KeyPath, Any] = {("model",): _state_of(model, names).state}
    for kind, alike in optimizer_lists.by_class(optimizer).items():
        own = [_state_of(each, names).state for each in alike]
        states[optimizer_lists.SEVERAL, kind] = across_stages.merged_list(own, "save()")
    states |= {("extra", key): _state_of(value, names) for key, value in extra.items()}
    # Last: asking a loader for its state can draw a number.
    for key, generator in randomness.of_process(devices_of(model)).items():
        states["rng", key] = generator.get()
    for key, value in extra.items():
        if (shuffler := randomness.of_loader(value)) is not None:
            states["rng", "extra", key] = shuffler.get()
    return states


def _add_state(snapshot: Snapshot, group: CheckpointGroup, start: KeyPath, state: Any) -> None:
    key, names = trees.dotted(start), dict[int, str]()

    def name_of(tensor: Tensor, path: KeyPath) -> str:
        if id(tensor) not in names:
            names[id(tensor)] = _add_tensor(snapshot, group, key, trees.dotted(path), tensor)
        return names[id(tensor)]

    snapshot.trees[key] = json.dumps(trees.encode(state, start, name_of)).encode()
    if group.is_first and start[0] != "rng":
        for path, leaf in _flattened(state, start):
            entry = name_of(leaf, path) if isinstance(leaf, Tensor) else serialized(leaf)
            snapshot.entries[_unused(trees.dotted(path), snapshot.entries)] = (path, entry)


def _add_tensor(
    snapshot: Snapshot, group: CheckpointGroup, key: str, name: str, tensor: Tensor
) -> str:
    if isinstance(tensor, across_stages.Elsewhere):
        return name
    leader = group.leader if key == "model" or optimizer_lists.is_key(key) else 0
    parts.check_values(tensor, name, group.phase)
    shard_dims, tensor = None, parts.settled(tensor)
    if isinstance(tensor, DTensor):
        shard_dims = [getattr(each, "dim", None) for each in tensor.placements]
        mesh = tensor.device_mesh
        if mesh.size() > math.prod(snapshot.mesh.values()) or not snapshot.mesh:
            axes = mesh.mesh_dim_names or [f"axis {index}" for index in range(mesh.ndim)]
            snapshot.mesh = dict(zip(axes, mesh.shape, strict=True))
        if mesh.size() != group.ranks:
            # Other groups of ranks may have other values under this name.
            first = parts.first_rank_of(tensor)
            if first not in group.members:
                raise ValueError(f"{name} is on ranks that the model is not on. Save it apart.")
            name = (
                manifest.of_rank(group.members.index(first), name)
                if first != group.members[leader]
                else name
            )
    name = _unused(name, snapshot.tensors)
    snapshot.tensors[name] = Item(
        key, tuple(tensor.shape), parts.part_of(tensor), shard_dims, leader
    )
    return name


def _unused(name: str, taken: Mapping[str, Any]) -> str:
    """Different paths can have one name: {"a.b": ...} and {"a": {"b": ...}}."""
    return _unused(f"{name}~", taken) if name in taken else name


def _items(value: Any) -> Iterable[tuple[str | int, Any]]:
    if isinstance(value, dict):
        return [(str(key), each) for key, each in value.items()]
    return enumerate(value) if isinstance(value, (list, tuple, collections.deque)) else ()


def _contains(value: Any, kinds: Any) -> bool:
    return any(isinstance(each, kinds) or _contains(each, kinds) for _, each in _items(value))


def _flattened(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """As torch's checkpoints cut up a state dict: at dicts, and at lists of dicts or tensors."""
    if isinstance(value, StateOf):
        yield from _flattened(value.state, path)
    elif _contains(value, (Tensor, StateOf)) or (
        (isinstance(value, dict) or (isinstance(value, list) and _contains(value, dict)))
        and len(value) <= _MOST_VALUES
    ):
        for key, each in _items(value):
            yield from _flattened(each, (*path, key))
    else:
        yield path, value


def serialized(value: Any) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def copy_to_host(snapshot: Snapshot) -> None:
    """After this, the run may go on."""
    for item in snapshot.tensors.values():
        if not item.part.is_copy:
            item.part = item.part._replace(local=parts.on_host(item.part.local))
