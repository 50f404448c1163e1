"""Optimizer state that is a quantized tensor subclass, as torchao's 8-bit moments are.

Each rank quantizes its own shard in blocks. A checkpoint has the values, which resume on any number
of ranks by being quantized again. That loses precision, so it also has each rank's codes and
scales, which a rank that has the same shard takes as they are.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardwise import _private
from shardwise._checkpoint import optimizer_kinds, parts
from shardwise._weights.origins import leaves

CODES = "shardwise_codes"
"""The key, in a parameter's saved state, of the inner tensors of its quantized moments."""

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def is_quantized(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    local = _private.local_or_self(value)
    if not _private.is_wrapper_subclass(local):
        return False
    return any(each.dtype != local.dtype for each in leaves(local))


def for_saving(optimizer: Optimizer, name: str, state: Any) -> Any:
    """Return one parameter's state with its quantized moments replaced by plain tensors."""
    keys = [k for k, v in state.items() if is_quantized(v)] if isinstance(state, dict) else []
    if not keys:
        return state
    if not _private.is_torchaos(optimizer_kinds.inner(optimizer)):
        raise ValueError(
            f"{optimizer_kinds.class_of(optimizer)} keeps {keys[0]} of {name} in a quantized "
            "tensor subclass, which load() could not rebuild. Save without this optimizer, or use "
            "one from torch, torchao or bitsandbytes."
        )
    state = {**state, CODES: {}}
    for key in keys:
        moment = state[key]
        local, box, _ = parts.part_of(moment)
        values = parts.on_host(local)
        state[key] = _private.like(moment, values) if isinstance(moment, DTensor) else values
        state[CODES][key] = {"box": _listed(box), "tensors": list(leaves(local))}
    return state


def _listed(box: Any) -> list[int]:
    return [int(number) for span in box for number in span]


def restore(optimizer: Optimizer, parameter: Tensor, codes: dict[str, Any]) -> None:
    """Quantize the moments that the optimizer has just loaded as plain values."""
    optimizer = optimizer_kinds.inner(optimizer)
    state = optimizer.state.get(parameter, {}) if _private.is_torchaos(optimizer) else {}
    for key in (each for each in _MOMENTS if each in state):
        with torch.no_grad():
            moment = _private.new_moment(optimizer, parameter, key)
        values, box, _ = parts.part_of(state[key])
        local = _private.local_or_self(moment)
        with _private.hidden():
            targets, saved = list(leaves(local)), codes.get(key, {})
            is_same = saved.get("box") == _listed(box)
            if is_same and _forms(saved["tensors"]) == _forms(targets):
                for target, source in zip(targets, saved["tensors"], strict=True):
                    target.copy_(source)
            else:
                local.copy_(values.to(local.device))
        # On every rank, though only some shards may be large enough to be quantized.
        state[key] = moment


def _forms(tensors: list[Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(each.shape, each.dtype) for each in tensors]
