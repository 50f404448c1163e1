"""`shardwise.save`: take a snapshot, and commit it now or in the background."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, overload

from torch import nn

from shardwise._checkpoint import background, hf_saving, snapshot
from shardwise._checkpoint.group import group_of, unwrapped
from shardwise._checkpoint.store_commit import commit_to
from shardwise._files.storage import read_path
from shardwise._files.urls import Url

_PHASE = "save()"


@overload
def save(
    path: str | os.PathLike[str] | Url,
    model: nn.Module | Sequence[nn.Module],
    optimizer: Any = None,
    *,
    extra: Mapping[str, Any] | None = None,
    wait: Literal[True] = True,
) -> None: ...


@overload
def save(
    path: str | os.PathLike[str] | Url,
    model: nn.Module | Sequence[nn.Module],
    optimizer: Any = None,
    *,
    extra: Mapping[str, Any] | None = None,
    wait: Literal[False],
) -> Future[None]: ...


def save(
    path: str | os.PathLike[str] | Url,
    model: nn.Module | Sequence[nn.Module],
    optimizer: Any = None,
    *,
    extra: Mapping[str, Any] | None = None,
    wait: bool = True,
) -> Future[None] | None:
    """Write a checkpoint that resumes on any number of ranks. Every rank calls this.

        shardwise.save("runs/last", model, optimizer, extra={"scheduler": scheduler, "step": step})

    Whatever happens meanwhile, the folder holds the old checkpoint or the new one, complete.
    Its other files are left alone. Each rank's random number generators are saved too.

    Args:
        path: A folder that all ranks share, or a URL such as `s3://bucket/run`.
        model: In a pipeline, this rank's stage or a list of its stages. All stages are saved.
        optimizer: One optimizer, or a list of them.
        extra: Other state by name: objects with `state_dict()`, tensors and plain values.
        wait: `False` returns a future as soon as the state is copied to host memory. A failure
            that nobody takes from the future is raised by the next `save`, `load` or `export`,
            or when the program ends.
    """
    model = unwrapped(model, _PHASE)
    group = group_of(model, _PHASE, writes=True)
    with group.together():
        commit = commit_to(group, read_path(path, _PHASE))
    state = snapshot.take(group, model, optimizer, extra)
    with group.together():
        is_entire = len(group.leaders) == 1
        described = hf_saving.describe(model) if group.is_first and is_entire else None
        if not wait:
            snapshot.copy_to_host(state)
    commit.begin()
    if wait:
        commit.finish(state, described)
        return None
    return background.start(lambda: commit.finish(state, described), reports=group.is_first)
