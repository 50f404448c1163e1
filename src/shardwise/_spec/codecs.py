"""Codecs: how a stored shard becomes the tensor that the model computes with.

An all-gather calls a weight's codec four times. Between the calls, every codec's tensors share the
same buckets and pooled buffers.

    describe -> encode -> (the collective) -> expand -> decode
"""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._files.stored import row_major
from shardwise._options import FLOAT_DTYPES, computed_in
from shardwise._spec import pieces
from shardwise._spec.bucket_layouts import Region
from shardwise._spec.layout import Split


class Encoding(NamedTuple):
    """One weight's part in one all-gather."""

    regions: tuple[Region, ...]
    context: Any = None
    """What the codec wants to get back in `decode`."""


@dataclass(frozen=True)
class Codec:
    """Sends the shard itself. With a `param_dtype`, the copy into the bucket also casts it."""

    param_dtype: torch.dtype | None = None
    is_transparent: ClassVar[bool] = True
    """Whether this rank's rows of the result are its shard's values, apart from the cast."""

    def compute_dtype(self, stored: torch.dtype) -> torch.dtype:
        return computed_in(stored, self.param_dtype)

    def regions(self, split: Split, stored: torch.dtype) -> tuple[Region, ...]:
        """The tensors that it needs in a bucket, as far as shapes and dtypes tell."""
        return (Region(split, self.compute_dtype(stored)),)

    def describe(self, shard: DTensor, split: Split) -> tuple[Encoding, Sequence[Tensor]]:
        """Before there are buffers. Also returns the tensors that `encode` will get."""
        local = _private.local(shard)
        return Encoding(self.regions(split, local.dtype)), (local,)

    def encode(
        self, tensors: Sequence[Tensor], encoding: Encoding, device: torch.device
    ) -> Sequence[Tensor]:
        """This rank's shard of each region that is sent. Under offload, on the upload stream."""
        return tensors

    def expand(self, rows: Sequence[Tensor]) -> None:
        """Compute the regions that were not sent. `rows` has a [ranks, n] view of each region."""

    def decode(self, kept: Sequence[Tensor], encoding: Encoding) -> Tensor:
        """The unsharded weight, from the regions that are kept."""
        return kept[0]


@dataclass(frozen=True)
class Int8Codec(Codec):
    """Sends a matrix as int8. Each block of a row has a scale, which makes its largest value 127.

    Blocks never span rows, so the quantized values do not depend on the number of ranks.
    """

    block: int = 0
    is_transparent: ClassVar[bool] = False

    @staticmethod
    def block_for(split: Split, dtype: torch.dtype) -> int:
        """How many elements share a scale, or 0 if the tensor is not worth quantizing."""
        row = math.prod(split.shape[1:])
        if split.dim != 0 or row < 32 or dtype not in FLOAT_DTYPES:
            return 0
        return next((each for each in (128, 64, 32) if row % each == 0), row)

    def regions(self, split: Split, stored: torch.dtype) -> tuple[Region, ...]:
        blocks = (split.shape[0], math.prod(split.shape[1:]) // self.block)
        return (
            Region(split, self.compute_dtype(stored), is_sent=False),
            Region(split, torch.int8, is_kept=False),
            Region(split._replace(shape=blocks), torch.float32, is_kept=False),
        )

    def encode(
        self, tensors: Sequence[Tensor], encoding: Encoding, device: torch.device
    ) -> Sequence[Tensor]:
        (shard,), (_, per_row) = tensors, encoding.regions[2].split.shape
        values = shard.to(device, torch.float32, non_blocking=True)
        blocks = values.reshape(len(shard), per_row, self.block)
        scales = blocks.abs().amax(2, keepdim=True).div_(127)
        scales.clamp_(min=torch.finfo(scales.dtype).tiny)
        return (blocks / scales).round_().to(torch.int8).view(shard.shape), scales.squeeze(2)

    def expand(self, rows: Sequence[Tensor]) -> None:
        output, codes, scales = rows
        shape = (len(output), -1, self.block)
        torch.mul(codes.view(shape), scales.unsqueeze(2), out=output.view(shape))


class _HookContext(NamedTuple):
    local: Any
    split: Split
    shapes: list[torch.Size]
    """The padded shape of each tensor that `fsdp_pre_all_gather` returned."""
    metadata: Any


@dataclass(frozen=True, kw_only=True)
class SubclassCodec(Codec):
    """Lets a tensor subclass choose what is sent, through FSDP2's all-gather extension hooks."""

    name: str
    module: nn.Module
    policy: object
    """`fsdp_pre_all_gather` is given the module and its mixed precision policy."""
    is_transparent: ClassVar[bool] = False

    def describe(self, shard: DTensor, split: Split) -> tuple[Encoding, Sequence[Tensor]]:
        local: Any = _private.local(shard)
        mesh, names = shard.device_mesh, shard.device_mesh.mesh_dim_names
        arguments: tuple[Any, ...] = (mesh[names[-1]] if names and mesh.ndim > 1 else mesh,)
        if len(inspect.signature(local.fsdp_pre_all_gather).parameters) > 1:
            arguments += (shard.size(), shard.stride(), self.module, self.policy)
        inputs, metadata = local.fsdp_pre_all_gather(*arguments)
        largest = torch.Size(split.local_shape(0))
        shapes = [largest if each.shape == local.shape else each.shape for each in inputs]
        regions, flat = [], []
        for tensor, shape in zip(inputs, shapes, strict=True):
            padding, tensor = shape.numel() - tensor.numel(), tensor.reshape(-1)
            flat.append(torch.cat([tensor, tensor.new_zeros(padding)]) if padding else tensor)
            rows = Split((split.ranks * shape.numel(),), split.ranks, 0)
            regions.append(Region(rows, tensor.dtype))
        return Encoding(tuple(regions), _HookContext(local, split, shapes, metadata)), flat

    def decode(self, kept: Sequence[Tensor], encoding: Encoding) -> Tensor:
        local, split, shapes, metadata = encoding.context
        outputs = tuple(
            _concatenated(flat.view(split.ranks, *shape), split)
            for flat, shape in zip(kept, shapes, strict=True)
        )
        weight, _ = local.fsdp_post_all_gather(outputs, metadata, self.compute_dtype(local.dtype))
        if weight.shape == split.shape:
            return weight
        if split.dim != 0:
            raise RuntimeError(
                f"The all-gather hooks of {self.name} change the shape that is sent, which works "
                "only for a weight that is sharded along dim 0. Shard it with Shard(0)."
            )
        return torch.as_strided(weight, split.shape, row_major(split.shape))


def _concatenated(rows: Tensor, split: Split) -> Tensor:
    """All ranks' tensors as one, along the weight's sharded dim if they have its shards' shape."""
    if split.dim == 0 or rows.shape[1:] != split.local_shape(0):
        return rows.flatten(0, 1) if rows.dim() > 1 else rows
    if split.dim is None:
        return rows[0].clone()
    joined = rows.new_empty(split.shape)
    _private.copy_all(pieces.tensor_parts(joined, split), pieces.row_parts(rows.flatten(1), split))
    return joined
