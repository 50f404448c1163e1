"""The ranks that divide a layer's experts, and their collectives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import _private
from shardwise._comm.communicator import Axis
from shardwise._comm.votes import Vote
from shardwise._spec.layout import Split

_WHAT = "the others to exchange tokens with the experts"


class ExpertAxis:
    """Owns the last all-to-all, which is waited for before the next if nobody has needed it."""

    def __init__(self, axis: Axis) -> None:
        self.axis, self.comm, self.rank, self.ranks = axis, axis.comm, axis.rank, axis.ranks
        self._works: list[Any] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> "ExpertAxis":
        return self

    def from_all(self, value: Any) -> list[Any]:
        """Each rank's value, which is of built-in types. This does not wait for the device."""
        self.wait()
        if self.comm.is_fake:
            return [value] * self.ranks
        lowest = self.axis.control.agree(Vote({self.rank: (0, value)}, {}), _WHAT).lowest
        return [lowest[rank][1] for rank in range(self.ranks)]

    def start_all_to_all(
        self, rows: Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> Tensor:
        """The result is valid after `wait`."""
        self.wait()
        output = rows.new_empty(sum(received), *rows.shape[1:])
        collective = functools.partial(
            dist.all_to_all_single, output_split_sizes=list(received), input_split_sizes=list(sent)
        )
        self._start(collective, output, rows.contiguous())
        return output

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        output = self.start_all_to_all(rows, sent, received)
        self.wait()
        return output

    def all_gather(self, own: Tensor, length: int) -> Tensor:
        """The parts of a tensor that is split along dim 0."""
        chunk = Split((length,), self.ranks, 0).chunk
        rows = own.new_empty(self.ranks * chunk, *own.shape[1:])
        self._start(_private.all_gather_single, rows, _padded(own, chunk))
        self.wait()
        return rows[:length]

    def reduce_scatter(self, full: Tensor) -> Tensor:
        split = Split((len(full),), self.ranks, 0)
        rows = _padded(
            full.to(torch.promote_types(full.dtype, torch.float32)), self.ranks * split.chunk
        )
        own = rows.new_empty(split.chunk, *full.shape[1:])
        self._start(_private.reduce_scatter, own, rows)
        self.wait()
        return own[: split.span(self.rank)[1]].to(full.dtype)

    def _start(self, collective: Callable[..., Any], output: Tensor, given: Tensor) -> None:
        with self.comm.watchdog.waiting(_WHAT):
            self._works.append(collective(output, given, group=self.axis.group(), async_op=True))

    def wait(self) -> None:
        works, self._works = self._works, []
        if works:
            self.comm.wait(works, _WHAT)


def _padded(tensor: Tensor, length: int) -> Tensor:
    return torch.cat([tensor, tensor.new_zeros(length - len(tensor), *tensor.shape[1:])])
