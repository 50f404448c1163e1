"""The two streams of random numbers under tensor parallelism.

The ranks of the tensor axis draw from a *shared* stream while activations are replicated, since
what they all compute must come out the same. While activations are split, each draws from its
*own*, which is seeded from the shared one.

The generator's seed says which of them is in use, and an own seed leads back to a shared one. So
whatever restores the generator for a recomputation, which may begin in either, restores all of it.
"""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import torch

from shardwise import _generators, _private
from shardwise._comm.mesh import ParallelMesh
from shardwise._parallel.tensor.state import TENSOR

SHARED, OWN = 1, 2
"""As bits, for a set of streams."""

_BITS = 48
_LOW = (1 << _BITS) - 1
_SEQUENCE, _FEATURES = 0x5A3D, 0x5A3E
"""The high bits of an own stream's seed, by what is split."""
_STRIDE = 0x9E3779B97F4B


class Streams:
    def __init__(self, device: torch.device, rank: int) -> None:
        self._device, self._offset = device, (rank + 1) * _STRIDE
        self._generators = _generators.defaults(device)
        self._generator = self._generators[-1]
        self._seed = _generators.torch_defaults(device)[-1].initial_seed
        self._users: bytes | None = None
        """The generator as it was before this forward first split a sequence."""
        self._last: bytes | None = None
        """During a trial: the state after the last switch."""
        self._drawn = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "Streams":
        return self

    @property
    def current(self) -> int:
        return OWN if self._seed() >> _BITS in (_SEQUENCE, _FEATURES) else SHARED

    def state(self) -> bytes:
        with _private.hidden():
            return self._generator.get()

    def use(self, stream: int) -> None:
        """From here on. Between `enter_features` and `leave_features` it has no effect."""
        seed = self._seed()
        if stream == self.current or seed >> _BITS == _FEATURES:
            return
        with self._switching():
            if stream == SHARED:
                self._generator.seed((seed - self._offset) & _LOW)
                return
            shared = self._seed_own(_SEQUENCE)
            if self._users is None and _private.current_task() == _private.NO_TASK:
                self._users = shared

    def enter_features(self) -> tuple[bytes, bytes]:
        """Returns the states before and after."""
        with self._switching():
            return self._seed_own(_FEATURES), self._generator.get()

    def leave_features(self, before: bytes, own: bytes, *, is_blind: bool) -> None:
        """If nothing was drawn, the earlier stream goes on as it would in one process."""
        with self._switching():
            has_drawn = is_blind or self._generator.get() != own
            self._generator.set(before)
            if has_drawn:
                self._advance()

    def finish(self) -> None:
        """After a forward, also one that raised: the user's generator has its own seed again."""
        users, self._users = self._users, None
        if users is not None:
            with _private.hidden():
                self._generator.set(users)
                self._advance()
        elif self.current == OWN:
            self._generator.seed((self._seed() - self._offset) & _LOW)

    @contextlib.contextmanager
    def trial(self) -> Iterator[list[int]]:
        """Undoes what is drawn inside. The list gets the streams drawn from, and the last one."""
        with _private.hidden():
            states, users = [each.get() for each in self._generators], self._users
        self._last, self._drawn, result = states[-1], 0, list[int]()
        try:
            yield result
            with self._switching():
                result += [self._drawn, self.current]
        finally:
            self._last, self._users = None, users
            with _private.hidden():
                for generator, state in zip(self._generators, states, strict=True):
                    generator.set(state)

    @contextlib.contextmanager
    def _switching(self) -> Iterator[None]:
        with _private.hidden():
            if self._last is not None and self._generator.get() != self._last:
                self._drawn |= self.current
            yield
            if self._last is not None:
                self._last = self._generator.get()

    def _seed_own(self, mark: int) -> bytes:
        before = self._generator.get()
        common = int.from_bytes(hashlib.sha256(before).digest()[: _BITS // 8], "little")
        self._generator.seed(mark << _BITS | (common + self._offset) & _LOW)
        return before

    def _advance(self) -> None:
        """So that the next own stream gets another seed."""
        torch.rand(1, device=self._device)


_streams = functools.cache(Streams)


def streams_of(mesh: ParallelMesh) -> Streams:
    """One for all parts of a model, as the generator is."""
    return _streams(mesh.comm.device, mesh.dims[TENSOR].rank)
