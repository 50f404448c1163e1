"""`ckpt_path="last"` in an object store, where Lightning would look for local paths."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn

from shardwise._files import dcp, storage
from shardwise._files.storage import Location
from shardwise._files.urls import Url

_CALLER = 'ckpt_path="last"'


def install(strategy: type) -> None:
    """Lightning chooses the path before it calls the strategy, so there is no hook for this."""
    stock = _CheckpointConnector._parse_ckpt_path

    @functools.wraps(stock)
    def parse(self: Any, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self.trainer
        if isinstance(trainer.strategy, strategy) and _wants_last(trainer, state_fn, ckpt_path):
            places = list(_places(trainer))
            if any(isinstance(folder, Url) for folder, _ in places):
                return _newest(places)
        return stock(self, state_fn, ckpt_path, *args, **kwargs)

    _CheckpointConnector._parse_ckpt_path = parse  # type: ignore[method-assign]


def _wants_last(trainer: Any, state_fn: Any, given: Any) -> bool:
    if given is None and state_fn == TrainerFn.FITTING:
        return any(isinstance(each, OnExceptionCheckpoint) for each in trainer.callbacks)
    return bool(given == "last")


def _places(trainer: Any) -> Iterator[tuple[Location, str]]:
    """Each folder that the callbacks save to, with a pattern for the names of last checkpoints."""
    for each in trainer.callbacks:
        if isinstance(each, OnExceptionCheckpoint):
            path = storage.read_path(each.ckpt_path, _CALLER)
            yield path.parent, re.escape(path.name)
        elif isinstance(each, ModelCheckpoint):
            saver: Any = each
            folder = saver.dirpath or saver._ModelCheckpoint__resolve_ckpt_dir(trainer)
            pattern = f"{re.escape(each.CHECKPOINT_NAME_LAST)}.*{re.escape(each.FILE_EXTENSION)}"
            yield storage.read_path(folder, _CALLER), pattern


def _written(path: Location) -> float | None:
    """`None` if its save did not finish. Other strategies write one file."""
    file = path if path.is_file() else path / dcp.METADATA
    if not file.is_file():
        return None
    return (file.modified() or 0.0) if isinstance(file, Url) else file.stat().st_mtime


def _newest(places: list[tuple[Location, str]]) -> str | None:
    paths = [
        folder / name
        for folder, pattern in places
        for name in storage.names_in(folder)
        if re.fullmatch(pattern, name)
    ]
    # A store's clock counts whole seconds. In a tie, `last-v1.ckpt` is later than `last.ckpt`.
    found = [
        (time, len(each.name), storage.address(each))
        for each in paths
        if (time := _written(each)) is not None
    ]
    if not found:
        rank_zero_warn(
            f"{_CALLER} found no last checkpoint in {', '.join(str(e) for e, _ in places)}, so "
            "none is loaded. ModelCheckpoint(save_last=True) writes one."
        )
        return None
    return max(found)[2]
