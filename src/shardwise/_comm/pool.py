"""Reused communication buffers."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from shardwise import _private

T = TypeVar("T")

_MAX_IDLE_PASSES = 64
_MAX_VIEWS = 256


class _Buffer:
    def __init__(self, data: Tensor) -> None:
        self.data = data
        self.nbytes = data.numel()
        self.views: dict[Hashable, Any] = {}
        self.last_used = 0
        self.weights = self.padding = 0
        """Bytes of unsharded weights that it holds now, and of the padding between them."""
        self.stream: torch.Stream | None = None


class Lease:
    """Exclusive use of one buffer, which returns to the pool when the lease is garbage."""

    __slots__ = ("_buffer", "_free", "data")

    def __init__(self, buffer: _Buffer, free: list[_Buffer]) -> None:
        self._buffer = buffer
        self._free = free
        self.data = buffer.data

    def views(self, key: Hashable, make: Callable[[Tensor], T]) -> T:
        """Return `make(data)`, cached with the buffer: slicing costs more than small copies do."""
        known = self._buffer.views
        if key not in known:
            if len(known) >= _MAX_VIEWS:
                known.clear()
            known[key] = make(self.data)
        return known[key]

    def follow(self) -> None:
        """Order the current stream after the last one that used the buffer, if that is another."""
        buffer = self._buffer
        if not buffer.data.is_cpu:
            stream = torch.accelerator.current_stream(buffer.data.device)
            if buffer.stream is not None and buffer.stream != stream:
                stream.wait_stream(buffer.stream)
                buffer.data.record_stream(stream)
            buffer.stream = stream

    @_private.opaque
    def __del__(self) -> None:
        self._buffer.weights = self._buffer.padding = 0
        self._free.append(self._buffer)


class Pool:
    """Owns the communication buffers of one device, which units lease in turn within a step."""

    def __init__(self, device: torch.device, allocate: Callable[[int], Tensor] | None = None):
        self.device = device
        self.allocations = 0
        self._allocate = allocate
        self._all: list[_Buffer] = []
        self._free: list[_Buffer] = []
        self._released: list[_Buffer] = []
        """Buffers whose memory was freed. They keep their cached views for when they are reused."""
        self._passes = 0

    def _new(self, nbytes: int) -> _Buffer:
        if self._allocate is not None:
            return _Buffer(self._allocate(nbytes))
        buffer = next((each for each in self._released[::-1] if each.nbytes == nbytes), None)
        if buffer is None:
            return _Buffer(torch.empty(nbytes, dtype=torch.uint8, device=self.device))
        buffer.data.untyped_storage().resize_(nbytes)
        self._released.remove(buffer)
        return buffer

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._all)

    def weights(self) -> tuple[int, int]:
        """Return the bytes of unsharded weights in the buffers, and of the padding between them."""
        return sum(each.weights for each in self._all), sum(each.padding for each in self._all)

    def take(self, nbytes: int, weights: int = 0) -> Lease:
        """Lease a buffer of at least `nbytes`, of which `weights` will be unsharded weights."""
        # A small request must not tie up a large buffer. Among equals the latest one wins,
        # so that buffers left over from a burst grow old.
        fitting = [each for each in self._free[::-1] if nbytes <= each.nbytes <= 2 * nbytes]
        if fitting:
            buffer = min(fitting, key=lambda each: each.nbytes)
            self._free.remove(buffer)
        else:
            buffer = self._new(nbytes)
            self._all.append(buffer)
            self.allocations += 1
        buffer.weights, buffer.padding = weights, nbytes - weights if weights else 0
        buffer.last_used = self._passes
        lease = Lease(buffer, self._free)
        lease.follow()
        return lease

    def release(self) -> None:
        """Free the unleased buffers, so that gradients and activations can have their memory."""
        while self._free:
            self._all.remove(buffer := self._free.pop())
            if self._allocate is None and buffer.data.untyped_storage().resizable():
                buffer.data.untyped_storage().resize_(0)
                buffer.stream = None
                self._released.append(buffer)

    def age(self) -> None:
        """Count a pass, and drop the buffers that have been idle for too many."""
        self._passes += 1
        oldest = self._passes - _MAX_IDLE_PASSES
        self._released = [each for each in self._released if each.last_used >= oldest]
        for buffer in list(self._free):
            if buffer.last_used < oldest:
                self._free.remove(buffer)
                self._all.remove(buffer)
