"""Reading this rank's parts of weights that are still in their files."""

import zlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from shardwise import _private
from shardwise._comm.votes import Vote
from shardwise._engine.runtime import Runtime
from shardwise._files import boxes, deferred, stored, unread
from shardwise._files.folder import Folder
from shardwise._files.stored import Read, Stored
from shardwise._setup import same_model
from shardwise._setup.inventory import Entry, Inventory, ShardOptions

_SAMPLED = 16
"""Elements of each tensor."""


def reads_for(origins: Mapping[Entry, Stored], options: ShardOptions) -> dict[Entry, Read]:
    """Each with new memory to read into."""
    mesh, reads = options.mesh, {}
    for entry, origin in origins.items():
        box, device = origin.box, mesh.comm.device
        if entry.split is not None:
            placements = mesh.placements(entry.split, entry.cut)
            box, device = _private.box_in(origin.shape, mesh.device_mesh, placements), options.home
        out = torch.empty(boxes.shape_of(box), dtype=origin.dtype, device=device)
        reads[entry] = Read(origin, box, out)
    return reads


def propose(vote: Vote, found: Inventory) -> None:
    in_memory = (unread.stored_of(entry.tensor) is None for entry in found.entries)
    vote.union["in memory"] = sum(bit << index for index, bit in enumerate(in_memory))


def unread_parts(
    runtime: Runtime, verdict: Vote, found: Inventory, options: ShardOptions
) -> dict[Entry, Tensor]:
    """Of the weights that no rank has touched. If the ranks' files differ, the first one's win."""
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
        vote.lowest.update(least=digest, greatest=-digest)
    if vote.lowest["least"] != -vote.lowest["greatest"]:
        return {}
    with same_model.together(runtime), _private.hidden():
        reads = reads_for(origins, options)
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
