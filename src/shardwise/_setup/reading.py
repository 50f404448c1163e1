"""Reading this rank's parts of weights that are still in their files."""

import zlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from shardwise import _private
from shardwise._comm.mesh import ParallelMesh
from shardwise._comm.votes import Vote
from shardwise._engine.runtime import Runtime
from shardwise._files import boxes, deferred, stored, unread
from shardwise._files.folder import Folder
from shardwise._files.stored import Read, Stored
from shardwise._setup import same_model
from shardwise._spec.inventory import Entry, Inventory
from shardwise._spec.plan import ShardingPlan

_SAMPLED = 16
"""Elements of each tensor."""


def reads_for(
    origins: Mapping[Entry, Stored], plan: ShardingPlan, mesh: ParallelMesh
) -> dict[Entry, Read]:
    """Each with new memory to read into."""
    reads = {}
    for entry, origin in origins.items():
        box, device = origin.box, mesh.comm.device
        if entry.is_parameter:
            box, device = plan.params[entry].box(), mesh.shard_device
        out = torch.empty(boxes.shape_of(box), dtype=origin.dtype, device=device)
        reads[entry] = Read(origin, box, out)
    return reads


def propose(vote: Vote, found: Inventory) -> None:
    in_memory = (unread.stored_of(entry.tensor) is None for entry in found.entries)
    vote.union["in memory"] = sum(bit << index for index, bit in enumerate(in_memory))


def unread_parts(
    runtime: Runtime, verdict: Vote, found: Inventory, plan: ShardingPlan, mesh: ParallelMesh
) -> dict[Entry, Tensor]:
    """Of the weights that no rank has touched. If the ranks' files differ, nothing is read."""
    origins = {
        entry: origin
        for index, entry in enumerate(found.entries)
        if not verdict.union["in memory"] >> index & 1
        if (origin := unread.stored_of(entry.tensor)) is not None
    }
    if not origins:
        return {}
    with same_model.together(runtime) as vote, _private.hidden():
        digest = _digest(origins.values())
        vote.compare("digest", digest)
    if vote.differs("digest"):
        return {}
    with same_model.together(runtime), _private.hidden():
        reads = reads_for(origins, plan, mesh)
        stored.run(list(reads.values()), Folder.threads)
        deferred.forget()
    return {entry: read.out for entry, read in reads.items() if read.out is not None}


def _digest(tensors: Iterable[Stored]) -> int:
    digest = 0
    for origin in (leaf for each in tensors for leaf in deferred.origins_of(each)):
        middle = [(size // 2, min(size, 1)) for size in origin.shape[:-1]]
        row = [(0, min(size, _SAMPLED)) for size in origin.shape[-1:]]
        digest = zlib.crc32(stored.bytes_of(origin.get((*middle, *row))), digest)
    return digest
