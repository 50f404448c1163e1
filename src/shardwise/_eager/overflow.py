"""GradScaler's check for overflows, which must come out the same on all ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._eager.meshes import is_offloaded, use_of


def check_and_unscale(
    op: Callable[..., Any], grads: Sequence[Tensor], found: Tensor, scale: Tensor
) -> None:
    """Torch shares an overflow only if the first gradient is sharded, and refuses plain ones."""
    if any(map(is_offloaded, grads)):
        # The scaler has asked for `found` and `scale` on the host, and not waited for them.
        torch.accelerator.current_stream().synchronize()
    op([_private.local_or_self(e) for e in grads], found, scale)
    for mesh in dict.fromkeys(use.mesh for use in map(use_of, grads) if use is not None):
        own = torch.stack([found.view(()), scale.view(())])
        rows = mesh.stacked(own, "the check for overflows")
        if (rows[:, 1] != rows[0, 1]).any():  # This waits for the device, as the scaler soon does.
            raise RuntimeError(
                "The ranks' GradScalers have different scales, so their gradients cannot be "
                "averaged. Give all ranks the same init_scale, and restore the scaler on all."
            )
        found.copy_(rows[:, 0].amax())
    others = (each for each in grads if isinstance(each, DTensor) and use_of(each) is None)
    for device_mesh in dict.fromkeys(each.device_mesh for each in others):
        for group in device_mesh.get_all_groups():
            dist.all_reduce(found, dist.ReduceOp.MAX, group)
