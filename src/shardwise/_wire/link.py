"""shardwise's own connections among one set of ranks."""

import collections
import contextlib
import functools
import hashlib
import marshal
import os
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import numpy
import torch
import torch.distributed as dist

from shardwise import _private
from shardwise._wire.pool import Pool
from shardwise._wire.votes import Vote, partners
from shardwise._wire.watch import Watch

MAX_VOTE_BYTES = 4 << 20
"""A vote takes about 20 bytes for each unit, whatever the number of ranks."""

_links_made: collections.Counter[str] = collections.Counter()


class Link:
    """A CPU group for rounds, and a device group for weights and gradients.

    Neither is the user's group. On a shared group, a user's collective on one rank could be
    paired with a gather on another, and both would get wrong bytes.
    """

    def __init__(self, members: list[int], backend: str, device: torch.device, timeout: float):
        self.members = members
        self.rank = members.index(dist.get_rank())
        self.ranks = len(members)
        self.backend = backend
        self.device = device
        self.pool = Pool(device)
        digest = hashlib.sha256(repr((members, device.type)).encode()).hexdigest()[:16]
        _links_made[digest] += 1
        self._name = f"shardwise-{digest}-{_links_made[digest]}"
        store = dist.PrefixStore(f"{self._name}/waiting", _private.default_store())
        self.watch = Watch(store, members, timeout)
        self._inbox = numpy.empty(MAX_VOTE_BYTES, dtype=numpy.uint8)
        self._inbox_tensor = torch.from_numpy(self._inbox)
        self._pools: dict[str, Pool] = {}
        self._groups: dict[str, dist.ProcessGroup] = {}

    @functools.cached_property
    def _control(self) -> dist.ProcessGroup:
        with _lazy_connections():
            return _private.new_group(
                f"{self._name}-rounds", self.members, "gloo", self.watch.patience
            )

    @property
    def _timeout(self) -> timedelta:
        """NCCL's watchdog ends the process, so a round gets the time to name the ranks first."""
        return (
            self.watch.patience if self.backend == "gloo" else timedelta(seconds=self.watch.timeout)
        )

    def group(self, purpose: str = "data") -> dist.ProcessGroup:
        """A group for device tensors. All ranks ask for a new one together."""
        if purpose not in self._groups:
            with self.watch.waiting("the others to connect"):
                self._groups[purpose] = _private.new_group(
                    f"{self._name}-{purpose}", self.members, self.backend, self._timeout
                )
        return self._groups[purpose]

    def named_pool(self, name: str, allocate: Callable[[int], torch.Tensor]) -> Pool:
        """One pool for each special kind of memory."""
        return self._pools.setdefault(name, Pool(self.device, allocate))

    def set_timeout(self, seconds: float) -> None:
        self.watch.timeout = seconds
        for group in self._groups.values():
            _private.set_timeout(group, self.device, self._timeout)

    def agree(self, vote: Vote, what: str) -> Vote:
        """One round: every rank gets the merge of all votes. It never waits for the device."""
        with self.watch.waiting(what):
            for source, target in partners(self.rank, self.ranks):
                encoded = bytearray(marshal.dumps(tuple(vote)))
                if len(encoded) > MAX_VOTE_BYTES:
                    raise RuntimeError("The models have too many units. Choose larger ones.")
                # Gloo accepts a message that is shorter than the buffer, and marshal knows
                # where its data ends.
                outbox = torch.frombuffer(encoded, dtype=torch.uint8)
                received = self._control.recv([self._inbox_tensor], source, 0)
                sent = self._control.send([outbox], target, 0)
                received.wait(self.watch.patience)
                sent.wait(self.watch.patience)
                vote = vote.merge(Vote(*marshal.loads(self._inbox.data)))
        return vote

    def wait(self, works: Iterable[Any], what: str) -> None:
        self.watch.wait(works, what, on_host=self.backend == "gloo")

    def broadcast(self, tensor: torch.Tensor, what: str) -> None:
        """Overwrite a contiguous tensor with the first rank's."""
        if self.ranks > 1 and tensor.numel():
            data, group = tensor.view(-1).view(torch.uint8), self.group()
            self.wait([dist.broadcast(data, group=group, group_src=0, async_op=True)], what)


@contextlib.contextmanager
def _lazy_connections() -> Iterator[None]:
    """Gloo connects all pairs unless told otherwise. A round needs 2 log2(ranks) of them."""
    name = "TORCH_GLOO_LAZY_INIT"
    before = os.environ.get(name)
    os.environ[name] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
