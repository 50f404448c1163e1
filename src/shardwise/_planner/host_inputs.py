"""`recompute="offload"` on fake tensors: when a block's inputs take memory on the device."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shardwise import _private
from shardwise._parallel.context.part import SequencePart, local_of


class _Copy:
    """One input. It is on the device until the next block starts, and from one block ahead."""

    def __init__(self, tensor: Tensor, moved: Callable[[int], None], *, is_apart: bool) -> None:
        self._tokens = tensor.tokens if isinstance(tensor, SequencePart) else None
        own = local_of(tensor).detach()
        self.on_device: Tensor | None = own
        self._on_host = own.new_empty(() if is_apart else own.shape)
        self._shape, self._moved = own.shape, moved
        moved(own.nbytes)

    def prefetch(self) -> Tensor:
        if self.on_device is None:
            self.on_device = self._on_host.new_empty(self._shape)
            self._moved(-self.on_device.nbytes)
        return self.on_device

    def take(self) -> Tensor:
        own, self.on_device = self.prefetch().detach().requires_grad_(), None
        return own if self._tokens is None else SequencePart.of(own, self._tokens)


class HostInputs:
    """`moved` takes the bytes that go to the host, which are negative on the way back."""

    def __init__(self, moved: Callable[[int], None], *, is_apart: bool) -> None:
        self._moved, self._is_apart = moved, is_apart
        self._last: list[weakref.ref[_Copy]] = []
        self._seen: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def recomputed(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        leaves, rebuild = _private.flatten((args, kwargs))
        first, previous, copies = [(args, kwargs)], self._last, {}
        for copy in filter(None, (each() for each in previous)):
            copy.on_device = None
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and leaf.grad_fn and id(leaf) not in self._seen:
                self._seen[id(leaf)] = leaf
                copies[index] = _Copy(leaf, self._moved, is_apart=self._is_apart)
        self._last = [weakref.ref(each) for each in copies.values()]

        def either(_: Tensor, *staying: Any) -> Any:
            if first:
                args, kwargs = first.pop()
                return forward(*args, **kwargs)
            args, kwargs = rebuild(
                copies[i].take() if i in copies else e for i, e in enumerate(staying)
            )
            for copy in filter(None, (each() for each in previous)):
                copy.prefetch()
            return forward(*args, **kwargs)

        staying = (None if index in copies else each for index, each in enumerate(leaves))
        return checkpoint(either, torch.empty(0), *staying, use_reentrant=False)
