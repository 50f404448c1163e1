"""Keeping a recomputed block's inputs in host memory between its forward and its backward.

A block's inputs are copied out while it computes, and freed when the next block starts. Backward
copies them in one block ahead. The forward never makes the host wait.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import _private
from shardwise._comm.offload import Offloader
from shardwise._transforms.precision import late_casts


class _HostCopy:
    """One plain tensor. It is on the device too until `release`, and again after `prefetch`."""

    _event: Any = None

    def __init__(self, tensor: Tensor, offloader: Offloader) -> None:
        self._offloader, self._device = offloader, tensor.device
        self._strides = torch.empty_like(tensor, device="meta").stride()
        self._counter, self._version = _private.version_counter(tensor), _private.version(tensor)
        self._on_device: Tensor | None = tensor.detach()
        self._on_host, self._event = offloader.download(tensor)
        self._downloaded = self._event

    def _wait(self) -> None:
        """Before the device's memory is read, or freed for other work to use."""
        if self._event is not None:
            self._offloader.wait_for(self._event)
            self._event = None

    __del__ = _wait

    def release(self) -> None:
        self._wait()
        self._on_device = None

    def prefetch(self) -> None:
        if self._on_device is None:
            # This copy ended a block or more ago, so the device has work while the host checks.
            self._downloaded.synchronize()
            host = self._on_host
            new = torch.empty_strided(
                host.shape, self._strides, dtype=host.dtype, device=self._device
            )
            with self._offloader.uploading() as self._event:
                self._on_device = new.copy_(host, non_blocking=True)

    def take(self) -> Tensor:
        if _private.version(self._counter) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: the input of a block that is recomputed. Edit a clone of it."
            )
        self.prefetch()
        tensor = self._on_device
        assert tensor is not None
        self.release()
        return tensor


class _Device:
    """Owns a device's copy streams, and remembers what was last sent along them."""

    def __init__(self, device: torch.device) -> None:
        self.offloader = Offloader(device, pinned=True)
        self.last: weakref.ref[OffloadedInputs] | None = None
        self.seen: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


_device_of = functools.cache(_Device)


class OffloadedInputs:
    """Those of one call of a block, among its flattened arguments."""

    def __init__(self, leaves: Sequence[Any], device: torch.device) -> None:
        shared = _device_of(device)
        self._copies: list[_HostCopy] = []
        self._restores: dict[int, Any] = {}
        self._previous, shared.last = shared.last, weakref.ref(self)
        with _private.hidden():
            for copy in self._previous_copies():
                copy.release()
        for index, leaf in enumerate(leaves):
            if _is_activation(leaf, device) and id(leaf) not in shared.seen:
                shared.seen[id(leaf)] = leaf
                with _private.hidden():
                    self._restores[index] = _offload(leaf, shared.offloader, self._copies)

    def staying(self, leaves: Sequence[Any]) -> list[Any]:
        return [None if index in self._restores else each for index, each in enumerate(leaves)]

    def restored(self, staying: Sequence[Any]) -> list[Any]:
        leaves = list(staying)
        with _private.hidden():
            for index, restore in self._restores.items():
                leaves[index] = restore()
            for copy in self._previous_copies():
                copy.prefetch()
        for index in self._restores:
            leaves[index] = leaves[index].detach().requires_grad_()
        return leaves

    def _previous_copies(self) -> list[_HostCopy]:
        previous = self._previous and self._previous()
        return previous._copies if previous else []


def _is_activation(value: Any, device: torch.device) -> bool:
    """Masks and positions need no gradient. All blocks share them, so a copy would free nothing."""
    if not isinstance(value, Tensor) or not value.requires_grad or value.grad_fn is None:
        return False
    is_dense = value.layout == torch.strided and not value.is_nested
    is_known = type(value) is Tensor or _private.is_wrapper_subclass(value)
    return is_dense and is_known and value.device == device and not late_casts.is_marked(value)


def _offload(tensor: Any, offloader: Offloader, copies: list[_HostCopy]) -> Any:
    """Start copying one saved input to the host. Returns the function that gives it back."""
    if not _private.is_wrapper_subclass(tensor):
        copies.append(copy := _HostCopy(tensor, offloader))
        return copy.take
    _private.finish_pending(tensor)
    names, context = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    parts = {k: _offload(v, offloader, copies) for k, v in inner.items() if isinstance(v, Tensor)}
    others = {name: each for name, each in inner.items() if name not in parts}
    rebuild, layout = type(tensor).__tensor_unflatten__, (context, tensor.shape, tensor.stride())
    return lambda: rebuild({**others, **{name: take() for name, take in parts.items()}}, *layout)
