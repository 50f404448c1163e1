"""Checking that a weight which the tensor axis copies gets the same gradient on all its ranks.

It does not if it is applied to split activations, and the copies would drift apart in silence.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from shardwise._weights.unit import ShardedWeight

_SAMPLES = 251
_TOLERANCE = 0.05
_NOISE = 1e-3
"""Of the unit's largest gradient. One that should be zero is rounding, which may differ."""


def sample(tensor: Tensor, count: int) -> Tensor:
    """Elements from all over a tensor, at a stride that no usual shape lines up with."""
    places = torch.arange(count, device=tensor.device) * 1_000_003 % max(tensor.numel(), 1)
    return tensor.reshape(-1)[places] if tensor.numel() else tensor.new_zeros(count)


def check(grads: Mapping[ShardedWeight, Tensor]) -> None:
    """Only a weight's first gradients are compared, since that waits for the device."""
    weights = [weight for weight in grads if weight.checks_left and weight.cut is None]
    if not weights or weights[0].mesh.tensor.ranks == 1:
        return
    axis = weights[0].mesh.tensor
    own = torch.stack([sample(grads[weight], _SAMPLES).real.float() for weight in weights])
    rows = axis.stacked(own, f"the gradients of {weights[0].name}").cpu()
    sizes, gaps = rows.norm(dim=2).amax(0), (rows - rows[0]).norm(dim=2).amax(0)
    for weight, size, gap in zip(weights, sizes, gaps, strict=True):
        if gap > _TOLERANCE * size and gap > _NOISE * sizes.max():
            raise RuntimeError(
                f"{weight.name} has different gradients on the ranks {axis.members} of the tensor "
                "axis. If it is applied to split activations, add its module to tensor_plan as "
                '"replicated_with_grad_allreduce", or SequenceParallel(). Otherwise those ranks '
                "have different batches or random numbers."
            )
        weight.checks_left = 0 if size > 0 else weight.checks_left - 1
