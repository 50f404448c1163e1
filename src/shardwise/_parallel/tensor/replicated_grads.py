"""Checking that a weight which the tensor axis copies gets the same gradient on all its ranks.

It does not if it is applied to split activations, and the copies would drift apart in silence.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from shardwise._comm.communicator import Axis
from shardwise._spec.param_spec import ParamSpec
from shardwise._weights.aliases import sample

_TRIES = 3
_SAMPLES = 251
_TOLERANCE = 0.05
_NOISE = 1e-3
"""Of the unit's largest gradient. One that should be zero is rounding, which may differ."""


def check(given: Iterable[tuple[ParamSpec, Tensor]], axis: Axis, tries: dict[str, int]) -> None:
    """`tries` counts, by name, a weight's comparisons. One nonzero gradient is enough."""
    grads = {s.name: g for s, g in given if not s.model_splits and tries.get(s.name, 0) < _TRIES}
    if not grads:
        return
    own = torch.stack([sample(grad, _SAMPLES).real.float() for grad in grads.values()])
    rows = axis.stacked(own, f"the gradients of {next(iter(grads))}").cpu()
    sizes, gaps = rows.norm(dim=2).amax(0), (rows - rows[0]).norm(dim=2).amax(0)
    for name, size, gap in zip(grads, sizes, gaps, strict=True):
        if gap > _TOLERANCE * size and gap > _NOISE * sizes.max():
            raise RuntimeError(
                f"{name} has different gradients on the ranks {axis.members} of the tensor "
                "axis. If it is applied to split activations, add its module to tensor_plan as "
                '"replicated_with_grad_allreduce", or SequenceParallel(). Otherwise those ranks '
                "have different batches or random numbers."
            )
        tries[name] = _TRIES if size > 0 else tries.get(name, 0) + 1
