"""Random numbers under tensor parallelism.

The ranks of the tensor axis share a stream, since what they all compute must come out the same.
Between a module's last colwise layer and its rowwise one, each has other heads or features. There
it draws from a stream of its own, which is seeded from the shared one, so recomputation repeats it.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._engine.grid import Grid
from shardwise._hooks import generators
from shardwise._layout import Split


class _Region:
    def __init__(self, columns: Sequence[nn.Linear], grid: Grid) -> None:
        self._grid, self._columns, self._passed = grid, len(columns), 0
        ranks = grid.tensor.ranks
        # A rank without features draws nothing, so it cannot tell whether the others did.
        self._is_blind = any(
            not Split((each.out_features,), ranks, 0).span(ranks - 1)[1] for each in columns
        )
        self._states: tuple[bytes, bytes] | None = None

    def after_column(self, module: Any, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or not module.training or isinstance(output, DTensor):
            return
        self._passed += output.size(-1) != module.out_features
        if self._passed == self._columns and self._states is None:
            with _private.hidden():
                generator = generators.defaults(self._grid.link.device)[-1]
                shared = generator.get()
                generator.seed(zlib.crc32(shared, 1 + self._grid.tensor.rank))
                self._states = shared, generator.get()

    def leave(self, *_: Any) -> None:
        if torch.compiler.is_compiling() or self._states is None:
            return
        (shared, own), self._states = self._states, None
        with _private.hidden():
            device = self._grid.link.device
            generator = generators.defaults(device)[-1]
            has_drawn = self._is_blind or generator.get() != own
            generator.set(shared)
            if has_drawn:
                torch.rand(1, device=device)  # So that the next region gets another seed.

    def begin(self, *_: Any) -> None:
        """The last call may have raised, as a recomputation does once it has what it needs."""
        if not torch.compiler.is_compiling():
            self._passed, self._states = 0, None


def attach(parent: nn.Module, columns: Sequence[nn.Linear], row: nn.Module, grid: Grid) -> None:
    region = _Region(columns, grid)
    for column in columns:
        column.register_forward_hook(region.after_column)
    row.register_forward_pre_hook(region.leave)
    parent.register_forward_pre_hook(region.begin)
    parent.register_forward_hook(region.leave)


def restart(block: nn.Module) -> None:
    """Before a recomputation, which calls the block's forward without its hooks."""
    for hook in _private.pre_hooks_of(block).values():
        if getattr(hook, "__func__", None) is _Region.begin:
            hook()
