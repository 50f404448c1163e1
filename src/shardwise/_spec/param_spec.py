"""How one weight lies on the mesh.

A weight has three sizes, which the whole package calls by these names:

- *full*: all of it, as in one process.
- *unsharded*: what a rank computes with after the all-gather. That is the full weight, unless
  model parallelism gives the rank only a part.
- *shard*: what a rank stores, which is its share of the unsharded weight.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from shardwise._options import HALF_DTYPES
from shardwise._spec import pieces
from shardwise._spec.codecs import Codec
from shardwise._spec.dims import SHARD, ParallelDims
from shardwise._spec.layout import Split


def _placement(dim: int | None) -> Placement:
    return Replicate() if dim is None else Shard(dim)


class ModelSplit(NamedTuple):
    """How a model-parallel axis divides a weight, before it is sharded."""

    axis: str
    dim: int | None
    """`None` if every rank along the axis has all of it."""
    sums_gradient: bool = False
    """Whether the ranks apply their copies to different activations, so gradients must be added.

    `Parallelism.to_module` has to arrange that sum. The engine does not.
    """

    @classmethod
    def of(cls, axis: str, placement: Placement, ndim: int) -> "ModelSplit":
        return cls(axis, placement.dim % ndim if isinstance(placement, Shard) else None)

    @property
    def placement(self) -> Placement:
        return _placement(self.dim)


@dataclass(frozen=True)
class ParamSpec:
    """All that is decided about one weight when it is sharded.

    The shard's own dtype is not here, since `model.to(dtype)` and master weights change it later.
    """

    name: str
    shape: torch.Size
    """The full shape."""
    dims: ParallelDims
    model_splits: tuple[ModelSplit, ...]
    split: Split
    """How the unsharded weight is divided along the shard axis."""
    codec: Codec
    grad_divisor: int
    """The sum of the ranks' gradients is divided by this."""
    reduce_dtype: torch.dtype | None = None
    has_master: bool = False
    """Whether a 16-bit shard becomes fp32 when it first trains."""

    # Placements

    def placements(self, *averaged: str) -> tuple[Placement, ...]:
        """The shard's. With `averaged`, those of a gradient not yet reduced along these axes."""
        known = {each.axis: each.placement for each in self.model_splits}
        known[SHARD] = _placement(self.split.dim)
        known.update(dict.fromkeys(averaged, Partial("avg")))
        return tuple(known.get(axis.name, Replicate()) for axis in self.dims.axes)

    def unsharded_part(self, full: Tensor) -> Tensor:
        """This rank's model-parallel part of a tensor that has the full shape, as a view."""
        for name, dim, _ in self.model_splits:
            axis = self.dims[name]
            full = pieces.own_part(full, Split(tuple(full.shape), axis.size, dim), axis.rank)
        return full

    def shard_part(self, unsharded: Tensor) -> Tensor:
        """This rank's shard of a tensor that has the unsharded shape, as a view."""
        return pieces.own_part(unsharded, self.split, self.dims[SHARD].rank)

    def copy_shard(self, full: Tensor, device: torch.device) -> Tensor:
        """This rank's shard of a full tensor, in memory of its own. A meta tensor stays one."""
        part = self.shard_part(self.unsharded_part(full.detach()))
        device = part.device if part.is_meta else device
        return part.to(device, memory_format=torch.contiguous_format, copy=True)

    def box(self) -> tuple[tuple[int, int], ...]:
        """The start and length of this rank's shard along each dim of the full weight."""
        box = [(0, size) for size in self.shape]
        for name, dim, _ in (*self.model_splits, ModelSplit(SHARD, self.split.dim)):
            if dim is not None:
                axis, (outer, length) = self.dims[name], box[dim]
                start, length = Split((length,), axis.size, 0).span(axis.rank)
                box[dim] = (outer + start, length)
        return tuple(box)

    # Dtypes, given the one that the shard is stored in

    def trained_dtype(self, stored: torch.dtype) -> torch.dtype:
        """The shard's dtype once it trains."""
        return torch.float32 if self.has_master and stored in HALF_DTYPES else stored

    def summed_dtype(self, stored: torch.dtype, grad: torch.dtype) -> torch.dtype:
        """The dtype that gradients are summed in, where `grad` is that of the shard's `.grad`."""
        dtype = self.codec.compute_dtype(stored)
        if dtype.is_complex:
            return dtype
        if grad != stored:
            dtype = torch.promote_types(dtype, grad)
        # A sum over many ranks would overflow fp16.
        return self.reduce_dtype or (torch.float32 if dtype == torch.float16 else dtype)
