"""shardwise's own connections among one set of ranks."""

import collections
import functools
import hashlib
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardwise import _private
from shardwise._wire import attempts
from shardwise._wire.pool import Pool
from shardwise._wire.rounds import Rounds

_links_made: collections.Counter[str] = collections.Counter()


class Link(Rounds):
    """A CPU group for rounds, and a device group for weights and gradients.

    Neither is the user's group. On a shared group, a user's collective on one rank could be
    paired with a gather on another, and both would get wrong bytes.
    """

    def __init__(self, members: list[int], backend: str, device: torch.device, timeout: float):
        digest = hashlib.sha256(repr((members, device.type)).encode()).hexdigest()[:16]
        _links_made[digest] += 1
        name = f"shardwise-{digest}-{_links_made[digest]}"
        if attempts.may_restart():
            tickets = dist.PrefixStore(name, _private.default_store())
            name += attempts.token(tickets, members.index(dist.get_rank()), len(members), timeout)
        super().__init__(name, members, timeout)
        self.backend = backend
        self.device = device
        self.pool = Pool(device)
        self._pools: dict[str, Pool] = {}
        self._groups: dict[str, dist.ProcessGroup] = {}

    @functools.cached_property
    def aside(self) -> Rounds:
        """For files. A thread may use it while the model trains."""
        return Rounds(f"{self.name}-aside", self.members, self.watch.timeout)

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
                    f"{self.name}-{purpose}", self.members, self.backend, self._timeout
                )
        return self._groups[purpose]

    def named_pool(self, name: str, allocate: Callable[[int], torch.Tensor]) -> Pool:
        """One pool for each special kind of memory."""
        return self._pools.setdefault(name, Pool(self.device, allocate))

    def set_timeout(self, seconds: float) -> None:
        self.watch.timeout = seconds
        for group in self._groups.values():
            _private.set_timeout(group, self.device, self._timeout)

    def wait(self, works: Iterable[Any], what: str) -> None:
        self.watch.wait(works, what, on_host=self.backend == "gloo")

    def broadcast(self, tensor: torch.Tensor, what: str) -> None:
        """Overwrite a contiguous tensor with the first rank's."""
        if self.ranks > 1 and tensor.numel():
            data, group = tensor.view(-1).view(torch.uint8), self.group()
            self.wait([dist.broadcast(data, group=group, group_src=0, async_op=True)], what)
