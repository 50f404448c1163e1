"""Running a block a second time, in backward, from what it had the first time."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise import _private
from shardwise._modules import module_state
from shardwise._transforms.offloaded_inputs import OffloadedInputs

_SMALL = 1 << 16
"""A buffer of more elements is copied only until a forward has left it as it was."""


class _Snapshot:
    """A block's mode, buffers and parameters, before its forward."""

    def __init__(self, block: nn.Module) -> None:
        self._state = state = module_state.of(block)
        self._entries: list[tuple[dict[str, Any], str, Any]] = []
        self._copies: set[int] = set()
        self._large: list[tuple[Tensor, int]] = []
        self._fixed: list[tuple[str, Tensor]] = [
            (w.name, w.shard) for unit in state.units for w in unit.weights
        ]
        for module in block.modules():
            self._entries.append((vars(module), "training", module.training))
            # They are not the block's own inside `functional_call`.
            parameters = _private.parameters_of(module)
            self._entries += [(parameters, *each) for each in parameters.items()]
            buffers = _private.buffers_of(module)
            self._entries += [(buffers, k, self._kept(k, v)) for k, v in buffers.items()]
        self._versions = [_private.version(each) for _, each in self._fixed]

    def _kept(self, name: str, buffer: Tensor | None) -> Tensor | None:
        if buffer is None:
            return None
        if buffer.numel() > _SMALL:
            self._large.append((buffer, _private.version(buffer)))
            if id(buffer) in self._state.block.still_buffers:
                self._fixed.append((name, buffer))
                return buffer
        self._copies.add(id(copy := buffer.clone()))
        return copy

    def after_forward(self) -> None:
        still = {id(each) for each, version in self._large if _private.version(each) == version}
        self._state.block.still_buffers = frozenset(still)
        edits = self._state.runtime.passes.cache.edits
        for unit in self._state.units:
            edits.collect(unit)
        for weight in (each for each in edits.found if each.unit in self._state.covered):
            raise RuntimeError(
                f"{weight.name} is edited in the forward, and recomputing its block would edit it "
                "again. Edit it between steps, or pass recompute=False."
            )

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """What the second run does to buffers leaves no trace."""
        with _private.hidden():
            for (name, tensor), version in zip(self._fixed, self._versions, strict=True):
                if _private.version(tensor) != version:
                    raise RuntimeError(
                        "one of the variables needed for gradient computation has been modified "
                        f"by an inplace operation: {name} has changed since the forward of a block "
                        "that is recomputed. Step the optimizer, or edit it, after backward."
                    )
            current = [dict.get(table, name) for table, name, _ in self._entries]
            for table, name, value in self._entries:
                dict.__setitem__(table, name, value.clone() if id(value) in self._copies else value)
        try:
            yield
        finally:
            for (table, name, _), value in zip(self._entries, current, strict=True):
                dict.__setitem__(table, name, value)


def run(block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with _private.hidden():
        snapshot = _Snapshot(block)
    # The caller may go on to change its lists and dicts.
    leaves, rebuild = _private.flatten((args, kwargs))
    first, state = [(args, kwargs)], module_state.of(block)
    device = state.runtime.comm.device
    offloaded = OffloadedInputs(leaves, device) if state.block.offloads_inputs else None
    if offloaded is not None:
        leaves = offloaded.staying(leaves)

    @_private.opaque
    def either(_: Tensor, *leaves: Any) -> Any:
        if first:
            args, kwargs = first.pop()
            return forward(*args, **kwargs)
        args, kwargs = rebuild(leaves if offloaded is None else offloaded.restored(leaves))
        module_state.of(block).parallelism.before_recompute(block)
        with snapshot.again():
            return forward(*args, **kwargs)

    # Torch restores the random numbers of the devices that the arguments are on.
    marker = torch.empty(0, device=device)
    output = checkpoint(either, marker, *leaves, use_reentrant=False)
    with _private.hidden():
        snapshot.after_forward()
    return output
