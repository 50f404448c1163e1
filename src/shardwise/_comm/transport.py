"""The ways to move a bucket's bytes. Each call starts work and returns what to wait for.

A *block* is a [ranks, n] tensor. In an all-gather its row r comes from rank r, and in a
reduce-scatter it goes to rank r.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import _private
from shardwise._comm.pool import Pool

_OWNER_SUMS_UP_TO = 8
"""Ranks. Beyond one host's worth, an all-to-all crosses the network more often than a ring does."""


class Transport:
    """Owns a process group, and knows the pool that its buffers come from."""

    def __init__(self, group: dist.ProcessGroup, pool: Pool) -> None:
        self.group = group
        self.pool = pool
        self.rank = group.rank()
        self.ranks = group.size()

    @functools.cached_property
    def route(self) -> tuple[Any, ...]:
        """Equal for transports that do the same."""
        return type(self), id(self.group), id(self.pool)

    def all_gather(self, blocks: Sequence[Tensor]) -> list[Any]:
        """Fill the other ranks' rows of each block, in place."""
        raise NotImplementedError

    @classmethod
    def owner_sums(cls, ranks: int) -> bool:
        """Whether gradients can reach the rank that owns their shard as they are, unsummed."""
        return True

    @classmethod
    def inbox_rows(cls, ranks: int, *, is_narrow: bool) -> int:
        """How many rows a reduce-scatter receives. `is_narrow` is that of its layout."""
        raise NotImplementedError

    def reduce_scatter(self, block: Tensor, inbox: Tensor) -> tuple[list[Any], list[Tensor]]:
        """Also returns the rows that, after the wait, add up to this rank's sum."""
        raise NotImplementedError

    def all_reduce(self, tensor: Tensor) -> list[Any]:
        """Give all ranks the same sum, in place."""
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return [dist.all_reduce(tensor, group=self.group, async_op=True)]

    def on(self, group: dist.ProcessGroup) -> "Transport":
        """The same transport over another group of the same ranks."""
        new = copy.copy(self)
        new.group = group
        vars(new).pop("route", None)
        return new

    def __deepcopy__(self, memo: dict[int, Any]) -> "Transport":
        return self


class CollectiveTransport(Transport):
    """All-gather and reduce-scatter, as in FSDP2. This is what GPUs get by default."""

    def all_gather(self, blocks: Sequence[Tensor]) -> list[Any]:
        pairs = list(map(self._in_place, blocks))
        if self._coalesces():
            return _private.all_gather_together(pairs, self.group)
        return [_private.all_gather(*pair, self.group) for pair in pairs]

    def _in_place(self, block: Tensor) -> tuple[Tensor, Tensor]:
        """An all-gather's output and input. A block lasts from step to step, and keeps them."""
        if "in_place" not in vars(block):
            rows = block.data  # A view of the block itself could keep it alive, in a cycle.
            vars(block)["in_place"] = (rows.view(-1), rows[self.rank])
        return vars(block)["in_place"]

    def _coalesces(self) -> bool:
        # Gloo's threads store the name of a finished operation without a lock, and only a
        # coalesced one has a name long enough to be on the heap, which the race can corrupt.
        return dist.get_backend(self.group) != "gloo"

    @classmethod
    def owner_sums(cls, ranks: int) -> bool:
        return False

    @classmethod
    def inbox_rows(cls, ranks: int, *, is_narrow: bool) -> int:
        return 1

    def reduce_scatter(self, block: Tensor, inbox: Tensor) -> tuple[list[Any], list[Tensor]]:
        total, parts = inbox[0], block.view(-1)
        if block.is_complex():
            total, parts = torch.view_as_real(total), torch.view_as_real(parts)
        return [self._reduce_scatter(total, parts)], [inbox[0]]

    def _reduce_scatter(self, total: Tensor, parts: Tensor) -> Any:
        return _private.reduce_scatter(total, parts, group=self.group, async_op=True)


class AllToAll(CollectiveTransport):
    """Sends bf16 or fp16 gradients to their owner with an all-to-all, and sums them there in fp32.

    That halves the bytes of an fp32 reduce-scatter. It is not the default, because NCCL connects
    every pair of ranks for an all-to-all, which is reported to take about 3 GB on each of eight
    H100s, outside torch's allocator. Where it would save no bytes, this reduce-scatters too.
    """

    @classmethod
    def owner_sums(cls, ranks: int) -> bool:
        return ranks <= _OWNER_SUMS_UP_TO

    @classmethod
    def inbox_rows(cls, ranks: int, *, is_narrow: bool) -> int:
        return ranks if is_narrow else 1

    def reduce_scatter(self, block: Tensor, inbox: Tensor) -> tuple[list[Any], list[Tensor]]:
        if len(inbox) == 1:
            return super().reduce_scatter(block, inbox)
        received, sent = inbox.view(torch.uint8), block.view(torch.uint8)
        work = dist.all_to_all_single(received, sent, group=self.group, async_op=True)
        return [work], list(inbox)


class PointToPoint(Transport):
    """Sends and receives in place, which avoids the copies inside gloo's collectives."""

    def _exchange(self, messages: list[tuple[Tensor, int, Tensor, int]]) -> list[Any]:
        """Start (incoming, source, outgoing, target) messages."""
        group = self.group
        # Receives go first: gloo sends nothing until the receiver has asked for it.
        ops = [dist.P2POp(dist.irecv, m[0], group=group, group_peer=m[1]) for m in messages]
        ops += [dist.P2POp(dist.isend, m[2], group=group, group_peer=m[3]) for m in messages]
        return dist.batch_isend_irecv(ops) if ops else []

    def _partners(self) -> list[tuple[int, int]]:
        """(source, target) pairs, staggered so that no rank is everybody's first target."""
        rank, ranks = self.rank, self.ranks
        return [((rank - step) % ranks, (rank + step) % ranks) for step in range(1, ranks)]

    def all_gather(self, blocks: Sequence[Tensor]) -> list[Any]:
        return self._exchange(
            [
                (block[source], source, block[self.rank], target)
                for block in blocks
                for source, target in self._partners()
            ]
        )

    @classmethod
    def inbox_rows(cls, ranks: int, *, is_narrow: bool) -> int:
        return ranks - 1

    def reduce_scatter(self, block: Tensor, inbox: Tensor) -> tuple[list[Any], list[Tensor]]:
        # In rank order, so that every copy of a replicated weight gets the same bits.
        rows = list(inbox.unbind())
        rows.insert(self.rank, block[self.rank])
        works = self._exchange(
            [
                (rows[source].view(torch.uint8), source, block[target].view(torch.uint8), target)
                for source, target in self._partners()
            ]
        )
        return works, rows


TRANSPORTS: dict[str, type[Transport]] = {
    "collective": CollectiveTransport,
    "all-to-all": AllToAll,
    "p2p": PointToPoint,
}


def choose(name: str | None, backend: str, device: torch.device) -> type[Transport]:
    is_gloo = backend == "gloo"
    if name is None:
        return PointToPoint if is_gloo and device.type == "cpu" else CollectiveTransport
    if name not in TRANSPORTS:
        raise ValueError(
            f"SHARDWISE_TRANSPORT={name!r} is unknown. Set it to 'collective', 'all-to-all' "
            "or 'p2p', or unset it."
        )
    if name == "p2p" and is_gloo and device.type != "cpu":
        raise ValueError(
            f"SHARDWISE_TRANSPORT=p2p cannot work here: gloo does not send {device.type} tensors "
            "point to point. Set it to 'collective', or use the device's own backend."
        )
    return TRANSPORTS[name]
