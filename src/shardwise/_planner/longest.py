"""Searching for the longest sequence that fits."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise import _private
from shardwise._planner.choice import Choice
from shardwise._planner.planner import Outcome, Planner
from shardwise._planner.trace import BadInputsError

MOST_TOKENS = 1 << 21
"""In a microbatch. A trace keeps the values of token ids and positions only to about here."""
_CLOSE = 0.02


class Longest(NamedTuple):
    tokens: int
    """In a row. It is 0 if nothing fits."""
    outcome: Outcome | None
    is_most: bool = False
    """Whether the search stopped at `MOST_TOKENS`."""


def tokens_of(inputs: Any) -> Tensor:
    for each in _private.leaves_of(inputs):
        if isinstance(each, Tensor) and each.dim() == 2 and not each.is_floating_point():
            return each
    raise ValueError("The longest sequence needs inputs with token ids, of shape [batch, tokens].")


def _resized(inputs: Any, length: int) -> Any:
    """Each row repeats its last value, unless it counts up as positions do."""
    shape = tokens_of(inputs).shape

    def one(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.dim() < 2 or value.shape[1] != shape[1]:
            return value
        places = torch.arange(length, device=value.device)
        is_known = value.dim() == 2 and not value.is_meta and shape[1] > 1
        if is_known and bool((value.long().diff() == 1).all()):
            return value[:, :1] + places
        return value[:, places.clamp(max=shape[1] - 1)]

    return _private.map_leaves(one, inputs)


def search(planner: Planner, choice: Choice, budget: int) -> Longest:
    """Memory is close to a line in the length, so a few traces find where it meets the budget."""
    rows, length = tokens_of(planner.inputs).shape
    most = max(MOST_TOKENS // rows, length)
    best, high, points = Longest(0, None), most + 1, []
    while True:
        outcome = _outcome(planner, choice, length)
        if outcome is not None and outcome.needed <= budget:
            best = Longest(length, outcome, length == most)
        else:
            high = length
        points += [(length, outcome.needed)] if outcome else []
        low = best.tokens
        if high - low <= max(1, _CLOSE * low):
            return best
        guess = 4.0 * length if high > most else (low + high) / 2
        if outcome and 1 < len(points) < 8 and points[-1][1] != points[-2][1]:
            (x0, y0), (x1, y1) = points[-2:]
            crossing = x1 + (budget - y1) * (x1 - x0) / (y1 - y0)
            if crossing >= low and (crossing < high or high > most):
                # Just past a bound that is close already, so that this trace is the last.
                step = 0.9 * _CLOSE * low
                guess = min(max(min(0.998 * crossing, high - step), low + step), 16 * low or high)
        elif not low:
            guess = high / 8
        grain = 1 << max(int(guess).bit_length() - 10, 0)
        length = min(max(int(guess) // grain * grain, low + 1), high - 1)


def _outcome(planner: Planner, choice: Choice, length: int) -> Outcome | None:
    """`None` if the model refuses that length."""
    if length != tokens_of(planner.inputs).shape[1]:
        planner = dataclasses.replace(planner, inputs=_resized(planner.inputs, length))
    try:
        outcome = planner.outcome(choice)
    except BadInputsError:
        return None
    if outcome.trace.problem:
        raise ValueError(f"The longest sequence cannot be planned. {outcome.trace.problem}.")
    return outcome
