"""shardwise's own connections among one set of ranks."""

import functools
import hashlib
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import _private
from shardwise._comm import attempts, gloo
from shardwise._comm.control import ControlGroup
from shardwise._comm.pool import Pool
from shardwise._comm.threads import ThreadOwner
from shardwise._comm.timing import RANKS, Timing
from shardwise._comm.votes import Vote
from shardwise._spec import layout


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


class Communicator(ControlGroup):
    """Owns a CPU group for agreements, device groups for weights and gradients, and the buffers.

    None of the groups is the user's. On a shared group, a user's collective on one rank could be
    paired with an all-gather on another, and both would get wrong bytes.
    """

    def __init__(self, members: list[int], backend: str, device: torch.device, timeout: float):
        name = attempts.fresh_name(device.type, _private.default_store(), members, timeout)
        super().__init__(name, members, timeout)
        self.backend = backend
        self.device = device
        self.pool = Pool(device)
        self.thread, self.timing = ThreadOwner(), Timing()
        self._pools: dict[str, Pool] = {}
        self._axes: dict[tuple[int, ...], Axis] = {}

    def axis(self, members: list[int], like: dist.ProcessGroup | None = None) -> "Axis":
        """Its groups get the options of `like`, the user's group for the same ranks."""
        return self._axes.setdefault(tuple(members), Axis(self, members, like))

    @functools.cached_property
    def aside(self) -> ControlGroup:
        """For files. A thread may use it while the model trains."""
        return ControlGroup(f"{self.name}-aside", self.members, self.watchdog.timeout)

    @property
    def group_timeout(self) -> timedelta:
        """NCCL's watchdog ends the process, so ours gets the time to name the ranks first."""
        return (
            self.watchdog.patience
            if self.backend == "gloo"
            else timedelta(seconds=self.watchdog.timeout)
        )

    def named_pool(self, name: str, allocate: Callable[[int], Tensor]) -> Pool:
        """One pool for each special kind of memory."""
        return self._pools.setdefault(name, Pool(self.device, allocate))

    def pools(self) -> list[Pool]:
        return [self.pool, *self._pools.values()]

    def set_timeout(self, seconds: float) -> None:
        self.watchdog.timeout = seconds
        for axis in self._axes.values():
            for group in axis.groups.values():
                _private.set_timeout(group, self.device, self.group_timeout)
            if "host_group" in vars(axis):
                _private.set_timeout(axis.host_group, torch.device("cpu"), self.watchdog.patience)

    def agree(self, vote: Vote, what: str) -> Vote:
        start = time.perf_counter()
        verdict = super().agree(vote, what)
        self.timing.add(RANKS, start)
        return verdict

    def wait(self, works: Sequence[Any], what: str, kind: str = RANKS) -> None:
        """`kind` says what the time counts for."""
        if not works:
            self.watchdog.check()
        elif self.backend == "gloo" or self.device.type == "cpu":
            start = time.perf_counter()
            self.watchdog.wait(works, what, on_host=self.backend == "gloo")
            self.timing.add(kind, start)
        else:
            event = self.timing.event()
            self.watchdog.wait(works, what, on_host=False)
            self.timing.add_on_device(kind, event)


class Axis:
    """This rank and some others of a communicator, such as those along one axis of a mesh."""

    def __init__(
        self, comm: Communicator, members: list[int], like: dist.ProcessGroup | None
    ) -> None:
        self.comm, self.members, self.like = comm, members, like
        self.rank, self.ranks = members.index(dist.get_rank()), len(members)
        self.groups: dict[str, dist.ProcessGroup] = {}
        self._name = f"{comm.name}-{_digest(members)}"

    @property
    def communicates(self) -> bool:
        return layout.has_peers(self.ranks)

    def group(self, purpose: str = "data") -> dist.ProcessGroup:
        """A group for device tensors. All members ask for a new one together."""
        comm = self.comm
        if purpose not in self.groups:
            options = None
            if self.like is not None:
                theirs = getattr(_private.backend_of(self.like, comm.device), "options", None)
                options = _private.options_like(theirs)
            if hasattr(options, "lazy_init"):  # A communicator takes memory even for one rank.
                options.lazy_init = not self.communicates  # type: ignore[union-attr]
            # Since torch 2.15, NCCL takes the device of LOCAL_RANK unless it is given one.
            device = comm.device if options is not None and self.communicates else None
            self.groups[purpose] = self._new_group(
                purpose, comm.backend, comm.group_timeout, options, device
            )
        return self.groups[purpose]

    @functools.cached_property
    def host_group(self) -> dist.ProcessGroup:
        """A group for CPU tensors, where the user's has no backend for them."""
        return self._new_group("host", "gloo", self.comm.watchdog.patience)

    def _new_group(self, purpose: str, backend: str, *settings: Any) -> dist.ProcessGroup:
        with (
            self.comm.watchdog.waiting("the others to connect"),
            gloo.connecting(lazy=purpose == "host"),
        ):
            return _private.new_group(f"{self._name}-{purpose}", self.members, backend, *settings)

    @functools.cached_property
    def control(self) -> ControlGroup:
        return ControlGroup(self._name, self.members, self.comm.watchdog)

    def broadcast(self, tensor: Tensor, what: str) -> None:
        """Overwrite a contiguous tensor with the first rank's."""
        if self.communicates and tensor.numel():
            data, group = tensor.view(-1).view(torch.uint8), self.group()
            self.comm.wait([dist.broadcast(data, group=group, group_src=0, async_op=True)], what)

    def stacked(self, own: Tensor, what: str) -> Tensor:
        """Every member's tensor, along a new first dim."""
        rows = own.to(self.comm.device).expand(self.ranks, *own.shape).clone(memory_format=_ROWS)
        if self.communicates and own.numel():
            data = rows.view(self.ranks, -1).view(torch.uint8)
            work = _private.all_gather(data.view(-1), data[self.rank], self.group())
            self.comm.wait([work], what)
        return rows.to(own.device)


class ModelAxis(Axis):
    """The ranks of a model-parallel axis, on the mesh's own group, which DTensor connects anyway.

    They run the same code, so our collectives fall at the same places among the model's.
    """

    def __init__(self, comm: Communicator, members: list[int], group: dist.ProcessGroup) -> None:
        super().__init__(comm, members, group)
        self.groups["data"] = group
        self._shared = comm.axis(members, group)

    @property
    def host_group(self) -> dist.ProcessGroup:  # type: ignore[override]
        return self._shared.host_group

    @property
    def control(self) -> ControlGroup:  # type: ignore[override]
        return self._shared.control


_ROWS = torch.contiguous_format
