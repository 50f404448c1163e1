"""Gathering a tensor subclass that chooses what travels: `fsdp_pre_all_gather` and its twin."""

import inspect
from typing import Any

import torch
from torch import Tensor

from shardwise import _private
from shardwise._comm.pool import Pool
from shardwise._files.stored import row_major
from shardwise._spec import pieces
from shardwise._weights.origins import Origin, leaves, mark
from shardwise._weights.unit import ShardedWeight


class Extended:
    def __init__(self, weight: ShardedWeight, pool: Pool, rank: int) -> None:
        assert weight.extension is not None
        self.weight = weight
        shard, hook = weight.shard, weight.local.fsdp_pre_all_gather  # type: ignore[attr-defined]
        mesh, names = shard.device_mesh, shard.device_mesh.mesh_dim_names
        arguments: tuple[Any, ...] = (mesh[names[-1]] if names and mesh.ndim > 1 else mesh,)
        if len(inspect.signature(hook).parameters) > 1:
            arguments += (shard.size(), shard.stride(), *weight.extension)
        inputs, self.metadata = hook(*arguments)
        ranks, short = weight.split.ranks, weight.local.shape
        self.outputs, self.blocks = [], []
        for piece in inputs:
            shape = weight.split.local_shape(0) if piece.shape == short else piece.shape
            rows = torch.zeros(ranks, *shape, dtype=piece.dtype, device=pool.device)
            rows[rank].view(-1)[: piece.numel()].copy_(piece.reshape(-1))
            self.outputs.append(rows)
            self.blocks.append(rows.view(ranks, -1).view(torch.uint8))

    def _joined(self, rows: Tensor) -> Tensor:
        split = self.weight.split
        if split.dim == 0 or rows.shape[1:] != split.local_shape(0):
            return rows.flatten(0, 1) if rows.dim() > 1 else rows
        full = rows.new_empty(split.shape)
        if split.dim is None:
            return full.copy_(rows[0])
        _private.copy_all(pieces.full_parts(full, split), pieces.row_parts(rows.flatten(1), split))
        return full

    def full(self, version: int) -> Tensor:
        weight = self.weight
        outputs = tuple(map(self._joined, self.outputs))
        full, _ = weight.local.fsdp_post_all_gather(  # type: ignore[attr-defined]
            outputs, self.metadata, weight.dtype
        )
        if full.shape != weight.split.shape:
            if weight.split.dim != 0:
                raise RuntimeError(
                    f"{weight.name}: its gather hooks change the shape that travels, which needs "
                    "a weight that is cut along dim 0. Shard it with Shard(0)."
                )
            full = torch.as_strided(full, weight.split.shape, row_major(weight.split.shape))
        for index, leaf in enumerate(leaves(full)):
            mark(leaf, Origin(weight, index, version, None))
        return full
