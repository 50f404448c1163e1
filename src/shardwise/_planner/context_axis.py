"""Context parallelism in one process: the real parts compute, and collectives are only counted."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardwise import _private
from shardwise._parallel.context.axis import ContextAxis
from shardwise._parallel.context.part import SequencePart, Tokens, entire_of


class PlannedAxis(ContextAxis):
    """As rank 0 sees it, which has the most tokens. `sent` takes the bytes of each collective."""

    def __init__(self, ranks: int, sent: Callable[[float], None]) -> None:
        self.rank, self.ranks, self._sent = 0, ranks, sent
        self.dependencies = self.sizes_read = self.losses = self._sequences = 0
        self.before_late_gather = None

    def own_random_numbers(self) -> Any:
        return contextlib.nullcontext()

    def run(self, collective: Any, output: Tensor, given: Tensor) -> Tensor:
        self._sent(max(output.nbytes, given.nbytes) * (1 - 1 / self.ranks))
        return output

    def run_block(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        hidden: Any = kwargs.get("hidden_states", next(filter(_is_sequence, given), None))
        self._sequences += _is_sequence(hidden)
        if _is_sequence(hidden) and _private.is_plain(hidden) and hidden.shape[1] >= self.ranks:
            tokens = Tokens(self, 1, hidden.shape[1])
            part = SequencePart.of(tokens.own(hidden).clone(), tokens)
            args = tuple(part if each is hidden else each for each in args)
            kwargs = {key: part if each is hidden else each for key, each in kwargs.items()}
        return forward(*args, **kwargs)

    def run_model(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if not self._sequences:
            raise ValueError(
                "no block is given a tensor of the shape [batch, tokens, width] for the context "
                "axis to split. Name its blocks with units=, or use context=1"
            )
        return output if self.losses else _private.map_leaves(entire_of, output)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 3 and value.is_floating_point()
