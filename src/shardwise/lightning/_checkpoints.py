"""Lightning's checkpoints as shardwise's: a folder that resumes on any number of ranks."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from lightning.fabric.utilities import move_data_to_device
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardwise._checkpoint import randomness
from shardwise._checkpoint.load import load
from shardwise._checkpoint.save import save
from shardwise._checkpoint.snapshot import devices_of
from shardwise._files import storage, trees
from shardwise._modules import module_state

_TRAINER = "lightning"
"""The entry of `extra` with all of the Trainer's checkpoint but weights and optimizers."""


def is_lightnings_own(path: Any) -> bool:
    """Other strategies write one file."""
    return storage.read_path(path, "load_checkpoint()").is_file()


def check_hyperparameters(hparams: Mapping[str, Any]) -> None:
    """Raise now what the first checkpoint would raise an epoch later."""
    try:
        trees.encode(dict(hparams), ("hparams",), lambda *_: "")
    except ValueError as error:
        raise ValueError(
            f"{str(error).partition('. Pass')[0]}, so no checkpoint could be saved. Use plain "
            "values, or leave it out with save_hyperparameters(ignore=[...])."
        ) from None


@contextlib.contextmanager
def _with_state(model: nn.Module, state: Mapping[str, Any]) -> Iterator[None]:
    """Have `save` write `state`, which a hook or a filter may have changed."""
    vars(model)["state_dict"] = lambda *_, **__: state
    try:
        yield
    finally:
        del vars(model)["state_dict"]


@contextlib.contextmanager
def _same_generators(model: nn.Module) -> Iterator[None]:
    """As under DDP, loading leaves the random number generators alone."""
    states = [(each, each.get()) for each in randomness.of_process(devices_of(model)).values()]
    yield
    for generator, state in states:
        generator.set(state)


def _has_shards(value: Any) -> bool:
    if isinstance(value, (dict, list, tuple)):
        return any(map(_has_shards, value.values() if isinstance(value, dict) else value))
    return isinstance(value, DTensor)


def _further(optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    return {f"optimizer_{index}": each for index, each in enumerate(optimizers) if index}


def save_trainer(
    path: Any,
    checkpoint: Mapping[str, Any],
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    broadcast: Callable[[Any], Any],
) -> None:
    rest = dict(checkpoint)
    weights = rest.pop("state_dict")
    if "optimizer_states" in rest:
        rest["optimizer_states"] = [None] * len(optimizers)
    else:
        optimizers = []
    sharded = {key: rest.pop(key) for key in list(rest) if _has_shards(rest[key])}
    # As under DDP, the loops and callbacks are rank 0's, and so fit any number of ranks.
    rest = broadcast(move_data_to_device(rest, "cpu")) | sharded
    extra = {_TRAINER: rest, **_further(optimizers)}
    with _with_state(model, weights):
        save(path, model, next(iter(optimizers), None), extra=extra)


def load_trainer(
    path: Any, model: nn.Module, optimizers: Sequence[Optimizer], *, strict: bool
) -> dict[str, Any]:
    """Restore the model and the optimizers in place, and return what Lightning restores itself."""
    path = storage.read_path(path, "load_checkpoint()")
    extra = {_TRAINER: None, **_further(optimizers)}
    with _same_generators(model):
        load(path, model, next(iter(optimizers), None), extra=extra, strict=strict)
    if (checkpoint := extra[_TRAINER]) is None:
        raise ValueError(f"No Trainer saved {path}. Read it with shardwise.load(path, model).")
    saved = len(checkpoint.get("optimizer_states", ()))
    if optimizers and saved != len(optimizers):
        raise ValueError(
            f"{path} has {saved} optimizers, and this run has {len(optimizers)}. To take only the "
            "weights, use shardwise.load(path, model)."
        )
    return {**checkpoint, "state_dict": model.state_dict(), "optimizer_states": []}


def _model_key(state: Mapping[str, Any]) -> str:
    """The entry that is the checkpoint's model, whatever the order of the dict."""
    modules = {key: each for key, each in state.items() if isinstance(each, nn.Module)}
    keys = [key for key, each in modules.items() if module_state.units_under(each)]
    if not keys:
        raise ValueError(
            "With ShardwiseStrategy, the state of fabric.save() and fabric.load() must have a "
            "model that fabric.setup() returned, as in {'model': model, 'optimizer': optimizer}."
        )
    return "model" if "model" in keys else min(keys)


def _marker(key: str) -> str:
    """An entry that keeps one model from being loaded into another of the same shape."""
    return f"main model {key!r}"


def save_fabric(path: Any, state: Mapping[str, Any], filters: Mapping[str, Any]) -> None:
    key = _model_key(state)
    if set(filters) - {key}:
        raise ValueError(f"With ShardwiseStrategy, filter= can be given only for {key!r}.")
    extra = {**state, _marker(key): True}
    model, keep = extra.pop(key), filters.get(key, lambda *_: True)
    weights = {name: each for name, each in model.state_dict().items() if keep(name, each)}
    with _with_state(model, weights):
        save(path, model, extra=extra)


def load_fabric(path: Any, state: dict[str, Any], *, strict: bool) -> dict[str, Any]:
    """Restore `state` in place, and return the plain values that it did not ask for."""
    key, path = _model_key(state), storage.read_path(path, "fabric.load()")
    extra = {**state, _marker(key): False}
    model = extra.pop(key)
    with _same_generators(model):
        found = load(path, model, extra=extra, strict=strict)
    if not found.pop(_marker(key)):
        raise ValueError(f"{key!r} is not the main model of {path}. Pass all that were saved.")
    state.update({name: found.pop(name) for name in state if name != key})
    return found
