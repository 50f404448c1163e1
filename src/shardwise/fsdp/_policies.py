"""The policy classes. Torch's own objects are accepted wherever these are."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """The dtypes of one `fully_shard` call. The fields mean what `shardwise.Precision`'s do.

    fully_shard(block, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    """

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = True


@dataclass
class OffloadPolicy:
    """No offloading."""


@dataclass
class CPUOffloadPolicy(OffloadPolicy):
    """Shards, gradients and optimizer state stay in host memory."""

    pin_memory: bool = True


@dataclass
class DataParallelMeshDims:
    """Names the data axes of a larger mesh. Several names make one axis."""

    shard: str | tuple[str, ...] | None = None
    replicate: str | tuple[str, ...] | None = None
