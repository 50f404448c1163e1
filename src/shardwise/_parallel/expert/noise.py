"""Refusing experts that draw random numbers.

A backward may run the experts again. They would then draw other numbers, and get wrong gradients.
Torch's default generators show a draw at once. Any other shows only in the experts' results.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise import _generators, _private

_REPEATS_CHECKED = 8
"""How many of a layer's recomputations run twice. Each comparison waits for the device."""
_ROUNDING = 1e-3
"""By what share two runs may differ."""


def without_draws(forward: Callable[[], Tensor], device: torch.device, name: str) -> Tensor:
    """Run the experts that have the weight `name`, and raise if they use a default generator."""

    def refuse_random(func: Any, args: Any, kwargs: Any) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise RuntimeError(
                f"The experts of {name} draw random numbers ({func}), which "
                "expert_parallel does not support. Move their dropout after them, or set it to 0."
            )
        return func(*args, **kwargs)

    generators = _generators.defaults(device)
    before = [each.get() for each in generators]
    output = forward()
    if before != [each.get() for each in generators]:
        with torch.no_grad(), _private.dispatching(refuse_random):
            forward()  # It may have been another thread that drew.
    return output


class RepeatCheck:
    """Compares a layer's first recomputations with a second run."""

    def __init__(self) -> None:
        self._passed = 0

    def check(self, output: Tensor, run_again: Callable[[], Tensor], name: str) -> None:
        if self._passed >= _REPEATS_CHECKED:
            return
        first, second = output.float(), run_again().float()
        if (first - second).norm() > _ROUNDING * first.norm():
            raise RuntimeError(
                f"The experts of {name} draw random numbers, or change between "
                "calls, so backward cannot run them again. Move that part after them."
            )
        self._passed += 1
