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
from shardwise._comm.transport import Collective, Transport
from shardwise._setup.inventory import ShardOptions
from shardwise._weights.unit import Settings

Operation = Callable[[Transport, torch.Tensor], list[Any]]

_WHAT = "the others to connect"
_warm: "weakref.WeakKeyDictionary[dist.ProcessGroup, set[object]]" = weakref.WeakKeyDictionary()
"""What each group has run so far. All of its members have the same."""


def connect(options: ShardOptions, wire: type[Transport], pack_below: int) -> Settings:
    """The settings of the recipe's units, with their transports. All ranks call this."""
    mesh, comm, near = options.mesh, options.mesh.comm, options.reshard_to
    carrier = _connected(mesh.shard, wire, (_gather, _reduce))
    settings = Settings(
        options.precision, near > 0, carrier, carrier, pack_below, host=options.host
    )
    if mesh.replicate.ranks > 1:
        settings.replicas = _connected(mesh.replicate, wire, (_gather, _sum))
    if 0 < near < mesh.shard.ranks:
        first = mesh.shard.rank // near * near
        neighbours = comm.axis(mesh.shard.members[first : first + near], mesh.shard.like)
        settings.neighbours = _connected(neighbours, wire, (_gather,))
    if mesh.tensor.ranks > 1:
        _connected(mesh.tensor, Collective, (_gather, _sum))
    return settings


def reducer_on(axis: Axis, purpose: str, reducer: Transport) -> Transport:
    """The same transport over the axis's group for this purpose. All ranks call this."""
    # Not with `reducer` itself, which may call a user's collective.
    return reducer.on(_connected(axis, Collective, (_reduce,), purpose).group)


def _connected(
    axis: Axis, wire: type[Transport], operations: Sequence[Operation], purpose: str = "data"
) -> Transport:
    comm, transport = axis.comm, wire(axis.group(purpose), axis.comm.pool)
    done = _warm.setdefault(transport.group, set())
    for operation in operations if axis.communicates else ():
        if (wire, operation) not in done:
            done.add((wire, operation))
            with _private.hidden():
                block = torch.zeros(axis.ranks, 4, dtype=torch.float32, device=comm.device)
                with comm.watchdog.waiting(_WHAT):
                    works = operation(transport, block)
                comm.wait(works, _WHAT)
    return transport


def _gather(transport: Transport, block: torch.Tensor) -> list[Any]:
    return transport.gather([block])


def _reduce(transport: Transport, block: torch.Tensor) -> list[Any]:
    rows = transport.inbox_rows(narrow=transport.owner_sums)
    return transport.reduce(block, torch.empty_like(block[:rows]))[0]


def _sum(transport: Transport, block: torch.Tensor) -> list[Any]:
    return transport.sum(block)
