"""Copies between the host and the device, on streams of their own so that they overlap compute.

On a CPU, torch's streams and events do nothing, and the same code runs.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise import _private


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, where a batch from the host does not wait for the device's queue."""
    if tensor.device == device:
        return tensor
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if not (is_plain and tensor.is_cpu) or tensor.requires_grad or _private.is_transformed(tensor):
        return tensor.to(device)
    # Even a pinned batch is copied, since the caller may refill it before the device has read it.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)


class Offloader:
    """Owns the upload and download streams for shards that are kept in host memory."""

    def __init__(self, device: torch.device, *, pinned: bool) -> None:
        self._module: Any = torch.get_device_module(device.type)
        self._is_accelerator = device.type != "cpu"
        self._pinned = pinned and self._is_accelerator
        self.upload_stream, self._download_stream = self._module.Stream(), self._module.Stream()
        self._has_uploads = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Offloader":
        return self

    def holding(self, tensor: Tensor) -> Tensor:
        """Move a tensor to host memory, pinned if the shards are."""
        if tensor.is_meta:
            return tensor
        tensor = tensor.cpu()
        return tensor.pin_memory() if self._pinned else tensor

    def pin(self, shards: list[Tensor]) -> None:
        """Pin shards again after `to_empty` or `to`: a copy from unpinned memory would block."""
        for shard in shards:
            if self._pinned and shard.numel() and not shard.is_pinned():
                shard.data = shard.pin_memory()

    @contextlib.contextmanager
    def _on_stream(self, stream: Any) -> Iterator[Any]:
        event = self._module.Event()
        stream.wait_stream(self._module.current_stream())
        with self._module.stream(stream):
            yield event
            event.record(stream)

    def uploading(self) -> contextlib.AbstractContextManager[Any]:
        """Run a block on the upload stream, after the work so far. Yields its end event."""
        self._has_uploads = self._is_accelerator
        return self._on_stream(self.upload_stream)

    def finish_uploads(self) -> None:
        """Wait for all uploads, after which the host may edit the shards."""
        if self._has_uploads:  # Else a step of another model, without offload, would wait too.
            self.upload_stream.synchronize()
            self._has_uploads = False

    def wait_for(self, event: Any) -> None:
        """Order the current stream after a copy. The host does not wait."""
        if self._is_accelerator:
            self._module.current_stream().wait_event(event)

    def download(self, tensor: Tensor) -> tuple[Tensor, Any]:
        """Start a copy to the host. Keep `tensor` alive until the returned event completes."""
        out = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=self._pinned)
        with self._on_stream(self._download_stream) as event:
            out.copy_(tensor, non_blocking=True)
        return out, event
