"""shardwise's own connections among one set of ranks."""

import collections
import functools
import hashlib
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import _private
from shardwise._wire import attempts
from shardwise._wire.pool import Pool
from shardwise._wire.rounds import Rounds

_links_made: collections.Counter[str] = collections.Counter()


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


class Link(Rounds):
    """A CPU group for rounds, and device groups for weights and gradients.

    None is the user's group. On a shared group, a user's collective on one rank could be
    paired with a gather on another, and both would get wrong bytes.
    """

    def __init__(self, members: list[int], backend: str, device: torch.device, timeout: float):
        digest = _digest((members, device.type))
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
        self._axes: dict[tuple[int, ...], Axis] = {}
        self.all = self.axis(members)

    def axis(self, members: list[int]) -> "Axis":
        return self._axes.setdefault(tuple(members), Axis(self, members))

    @functools.cached_property
    def aside(self) -> Rounds:
        """For files. A thread may use it while the model trains."""
        return Rounds(f"{self.name}-aside", self.members, self.watch.timeout)

    @property
    def group_timeout(self) -> timedelta:
        """NCCL's watchdog ends the process, so a round gets the time to name the ranks first."""
        return (
            self.watch.patience if self.backend == "gloo" else timedelta(seconds=self.watch.timeout)
        )

    def named_pool(self, name: str, allocate: Callable[[int], Tensor]) -> Pool:
        """One pool for each special kind of memory."""
        return self._pools.setdefault(name, Pool(self.device, allocate))

    def pools(self) -> list[Pool]:
        return [self.pool, *self._pools.values()]

    def set_timeout(self, seconds: float) -> None:
        self.watch.timeout = seconds
        for axis in self._axes.values():
            for group in axis.groups.values():
                _private.set_timeout(group, self.device, self.group_timeout)

    def wait(self, works: Iterable[Any], what: str) -> None:
        self.watch.wait(works, what, on_host=self.backend == "gloo")


class Axis:
    """Some of a link's ranks, such as those along one axis of a mesh. This rank is among them."""

    def __init__(self, link: Link, members: list[int]) -> None:
        self.link, self.members = link, members
        self.rank, self.ranks = members.index(dist.get_rank()), len(members)
        self.groups: dict[str, dist.ProcessGroup] = {}
        self._name = f"{link.name}-{_digest(members)}"

    def group(self, purpose: str = "data") -> dist.ProcessGroup:
        """A group for device tensors. All members ask for a new one together."""
        link = self.link
        if purpose not in self.groups:
            with link.watch.waiting("the others to connect"):
                self.groups[purpose] = _private.new_group(
                    f"{self._name}-{purpose}", self.members, link.backend, link.group_timeout
                )
        return self.groups[purpose]

    @functools.cached_property
    def rounds(self) -> Rounds:
        return Rounds(self._name, self.members, self.link.watch)

    def broadcast(self, tensor: Tensor, what: str) -> None:
        """Overwrite a contiguous tensor with the first rank's."""
        if self.ranks > 1 and tensor.numel():
            data, group = tensor.view(-1).view(torch.uint8), self.group()
            self.link.wait([dist.broadcast(data, group=group, group_src=0, async_op=True)], what)

    def stacked(self, own: Tensor, what: str) -> Tensor:
        """Every member's tensor, along a new first dim."""
        rows = own.to(self.link.device).expand(self.ranks, *own.shape).clone(memory_format=_ROWS)
        if self.ranks > 1 and own.numel():
            data = rows.view(self.ranks, -1).view(torch.uint8)
            work = _private.all_gather(data.view(-1), data[self.rank], self.group())
            self.link.wait([work], what)
        return rows.to(own.device)


_ROWS = torch.contiguous_format
