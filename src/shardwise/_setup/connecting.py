"""Connecting the process groups that a step will use, and no others.

NCCL connects at a collective's first use, and takes hundreds of megabytes outside torch's allocator
for it. Left to the first backward, that would come at the peak of memory, when torch's cache may
hold all that the device has.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from shardwise import _private
from shardwise._comm.communicator import Axis
from shardwise._comm.mesh import ParallelMesh
from shardwise._comm.transport import CollectiveTransport, Transport
from shardwise._spec.dims import REPLICATE, SHARD
from shardwise._weights.policies import Transports

Operation = Callable[[Transport, torch.Tensor], list[Any]]

_WHAT = "the others to connect"
_warm: "weakref.WeakKeyDictionary[dist.ProcessGroup, set[object]]" = weakref.WeakKeyDictionary()
"""What each group has run so far. All of its members have the same."""


def connect(mesh: ParallelMesh, near: int, kind: type[Transport], pack_below: int) -> Transports:
    """All ranks call this. `near` is how many ranks share a unit after its forward."""
    shard, replicate = mesh.axes[SHARD], mesh.axes[REPLICATE]
    carrier = _connected(shard, kind, (_all_gather, _reduce_scatter))
    transports = Transports(carrier, carrier, pack_below)
    if replicate.ranks > 1:
        transports.all_reduce = _connected(replicate, kind, (_all_gather, _all_reduce))
    if 0 < near < shard.ranks and not shard.ranks % near:
        first = shard.rank // near * near
        neighbours = mesh.comm.axis(shard.members[first : first + near], shard.like)
        transports.reshard = _connected(neighbours, kind, (_all_gather,))
    for axis in mesh.model_axes:
        if axis.ranks > 1:
            _connected(axis, CollectiveTransport, (_all_gather, _all_reduce))
    return transports


def on_own_group(axis: Axis, purpose: str, transport: Transport) -> Transport:
    """The same reduce-scatter over the axis's group for this purpose. All ranks call this."""
    # Not with `transport` itself, which may call a user's collective.
    return transport.on(_connected(axis, CollectiveTransport, (_reduce_scatter,), purpose).group)


def _connected(
    axis: Axis, kind: type[Transport], operations: Sequence[Operation], purpose: str = "data"
) -> Transport:
    comm, transport = axis.comm, kind(axis.group(purpose), axis.comm.pool)
    done = _warm.setdefault(transport.group, set())
    for operation in operations if axis.communicates else ():
        if (kind, operation) not in done:
            done.add((kind, operation))
            with _private.hidden():
                block = torch.zeros(axis.ranks, 4, dtype=torch.float32, device=comm.device)
                with comm.watchdog.waiting(_WHAT):
                    works = operation(transport, block)
                comm.wait(works, _WHAT)
    return transport


def _all_gather(transport: Transport, block: torch.Tensor) -> list[Any]:
    return transport.all_gather([block])


def _reduce_scatter(transport: Transport, block: torch.Tensor) -> list[Any]:
    rows = transport.inbox_rows(transport.ranks, is_narrow=transport.owner_sums(transport.ranks))
    return transport.reduce_scatter(block, torch.empty_like(block[:rows]))[0]


def _all_reduce(transport: Transport, block: torch.Tensor) -> list[Any]:
    return transport.all_reduce(block)
