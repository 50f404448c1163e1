"""Agreements and small messages among one set of ranks, on the CPU."""

import functools
import marshal
import zlib
from typing import Any

import numpy
import torch
import torch.distributed as dist

from shardwise import _private
from shardwise._comm import gloo
from shardwise._comm.votes import Vote, partners
from shardwise._comm.watchdog import Watchdog

MAX_VOTE_BYTES = 4 << 20
"""A vote takes about 20 bytes for each unit, whatever the number of ranks."""

_AGREEMENT_TAG, _MESSAGE_TAG = 0, 1


class ControlGroup:
    """Owns a CPU gloo group for agreements and small messages, and the watchdog for its waits.

    The group is not registered with torch, so that it outlives `destroy_process_group`.
    """

    def __init__(self, name: str, members: list[int], watchdog: Watchdog | float) -> None:
        """`watchdog` is that of a larger set of ranks, or the timeout for a new one."""
        self.name = name
        self.members = members
        self.rank = members.index(dist.get_rank())
        self.ranks = len(members)
        self.store = dist.PrefixStore(name, _private.default_store())
        if not isinstance(watchdog, Watchdog):
            watchdog = Watchdog(
                dist.PrefixStore("waiting", self.store), members, dist.get_rank(), watchdog
            )
        self.watchdog = watchdog
        self.is_fake = dist.get_backend() == "fake"
        self._inbox = numpy.empty(MAX_VOTE_BYTES, dtype=numpy.uint8)
        self._inbox_tensor = torch.from_numpy(self._inbox)

    @functools.cached_property
    def _control(self) -> Any:
        """The gloo group. It connects lazily, since an agreement needs only 2 log2(ranks) peers."""
        store = dist.PrefixStore("agreements", self.store)
        gloo.rendezvous(store, self.ranks, self.watchdog.patience.total_seconds())
        with gloo.connecting(lazy=True):
            return dist.ProcessGroupGloo(store, self.rank, self.ranks, self.watchdog.patience)

    def agree(self, vote: Vote, what: str) -> Vote:
        """Return the merge of all ranks' votes. This never waits for the device."""
        if self.is_fake:  # Torch's fake process group has no other processes.
            return vote
        with self.watchdog.waiting(what):
            for source, target in partners(self.rank, self.ranks):
                encoded = bytearray(marshal.dumps(tuple(vote)))
                if len(encoded) > MAX_VOTE_BYTES:
                    raise RuntimeError("The models have too many units. Choose larger ones.")
                # Gloo accepts a message that is shorter than the buffer, and marshal knows
                # where its data ends.
                outbox = torch.frombuffer(encoded, dtype=torch.uint8)
                received = self._control.recv([self._inbox_tensor], source, _AGREEMENT_TAG)
                sent = self._control.send([outbox], target, _AGREEMENT_TAG)
                received.wait(self.watchdog.patience)
                sent.wait(self.watchdog.patience)
                vote = vote.merge(Vote(*marshal.loads(self._inbox.data)))
        return vote

    def share(self, value: Any, what: str, source: int = 0) -> Any:
        """Broadcast one rank's value, which is made of built-in types and may be of any size."""
        data = zlib.compress(marshal.dumps(value), 1) if self.rank == source else b""
        step, parts = MAX_VOTE_BYTES // 2, list[bytes]()
        while not parts or len(parts[-1]) == step:
            own = {"part": data[len(parts) * step :][:step]} if self.rank == source else {}
            parts.append(self.agree(Vote(own, {}), what).lowest["part"])
        return marshal.loads(zlib.decompress(b"".join(parts)))

    def send(self, data: memoryview | bytearray, target: int, what: str) -> None:
        with self.watchdog.waiting(what):
            outbox = torch.frombuffer(data, dtype=torch.uint8)
            self._control.send([outbox], target, _MESSAGE_TAG).wait(self.watchdog.patience)

    def receive(self, out: memoryview | bytearray, source: int, what: str) -> None:
        """Receive a message, which may be shorter than `out`."""
        with self.watchdog.waiting(what):
            inbox = torch.frombuffer(out, dtype=torch.uint8)
            self._control.recv([inbox], source, _MESSAGE_TAG).wait(self.watchdog.patience)
