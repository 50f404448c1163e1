"""The policy classes. Torch's own objects are accepted wherever these are."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn


@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """The dtypes of one `fully_shard` call. As in FSDP2, shards keep their own dtype.

    fully_shard(block, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    """

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = True
    param_dtype_override_fn: Callable[[nn.Parameter], torch.dtype | None] | None = field(
        default=None, kw_only=True
    )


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
