"""Reading the saved state of an optimizer of bitsandbytes."""

import warnings
from collections.abc import Mapping
from typing import Any

from shardwise._files import boxes
from shardwise._files.stored import Stored
from shardwise._optim.bnb_state import MOMENTS

_NESTED = "__bnb_optimizer_quant_state__"
"""The key under which `state_dict` puts a parameter's tensors."""


def states_of(saved: Mapping[str, dict[str, Any]], label: str) -> dict[str, dict[str, Any]]:
    """By parameter, as the optimizer keeps them. They are empty if the moments were lost."""
    states = {
        name: {key: each for key, each in state.items() if key != _NESTED} | state.get(_NESTED, {})
        for name, state in saved.items()
    }
    if not _are_lost(states):
        return states
    warnings.warn(
        f"{label} has only zeros for the moments of bitsandbytes, which an earlier shardwise did "
        "not update on shards. The moments and their count of steps start afresh.",
        stacklevel=2,
    )
    return {name: {} for name in states}


def _are_lost(states: Mapping[str, dict[str, Any]]) -> bool:
    """Every rank judges by the same values: the first rows of the moments that were sharded."""
    moments = [
        each
        for state in states.values()
        for each in map(state.get, MOMENTS)
        if state.get("step") and isinstance(each, Stored) and each.nbytes
        if any(dim is not None for dim in each.shard_dims or ())
    ]
    firsts = (each.get(next(boxes.pieces(each.box, each.dtype.itemsize))) for each in moments)
    is_ours = any("shard_dims" in state for state in states.values())
    return bool(moments) and not is_ours and not any(each.any() for each in firsts)
