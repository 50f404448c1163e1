"""The ranks that share a sequence, and their collectives, which autograd can differentiate."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function

from shardwise import _generators, _private
from shardwise._comm.communicator import Axis

CONTEXT = "context"
_WHAT = "the others along the context axis"


class ContextAxis:
    """Owns a process group for activations. Its ranks run the same code, in the same order."""

    def __init__(self, axis: Axis) -> None:
        self.axis, self.comm, self.rank, self.ranks = axis, axis.comm, axis.rank, axis.ranks
        self.dependencies = 0
        """Counts the operations that depend on more than each token's own values."""
        self.sizes_read = 0
        """Counts how often the model has asked for the size of a part."""
        self.before_late_gather: Callable[[], None] | None = None
        """Checks that all ranks are about to gather a part, while the model is at rest."""
        self.losses = 0
        """Counts the losses that have been computed from parts."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "ContextAxis":
        return self

    def span(self, length: int, rank: int | None = None) -> tuple[int, int]:
        """The start and length of a rank's tokens. Lengths differ by at most one."""
        rank, (least, longer) = self.rank if rank is None else rank, divmod(length, self.ranks)
        return rank * least + min(rank, longer), least + (rank < longer)

    def padded(self, own: Tensor, dim: int, length: int) -> Tensor:
        """To the length of the longest part of a sequence of `length`."""
        missing = self.span(length, 0)[1] - own.shape[dim]
        if not missing:
            return own
        return torch.cat([own, torch.zeros_like(own.narrow(dim, 0, missing))], dim)

    def joined(self, rows: Tensor, dim: int, length: int) -> Tensor:
        """The sequence, from each rank's padded part. `dim` is that of a part."""
        sizes = (self.span(length, rank)[1] for rank in range(self.ranks))
        return torch.cat(
            [e.narrow(dim, 0, n) for e, n in zip(rows.unbind(), sizes, strict=True)], dim
        )

    def cut(self, entire: Tensor, dim: int) -> Tensor:
        """The inverse of `joined`."""
        length = entire.shape[dim]
        parts = entire.split([self.span(length, rank)[1] for rank in range(self.ranks)], dim)
        return torch.stack([self.padded(each, dim, length) for each in parts])

    def all_gather(self, own: Tensor) -> Tensor:
        """Along a new first dim."""
        return _AllGather.apply(own, self)

    def reduce_scatter(self, rows: Tensor) -> Tensor:
        return _ReduceScatter.apply(rows, self)

    def all_to_all(self, rows: Tensor) -> Tensor:
        return _AllToAll.apply(rows, self)

    def sum(self, own: Tensor) -> Tensor:
        return self.all_gather(own).sum(0)

    def with_mean_gradient(self, tensor: Tensor) -> Tensor:
        """For an input of the model, whose gradient the engine does not average."""
        return _MeanGradient.apply(tensor, self)

    @contextlib.contextmanager
    def own_random_numbers(self) -> Iterator[None]:
        """The ranks' generators must stay equal, but their dropout masks must differ."""
        seed = int(torch.randint(2**62, (), device="cpu")) + self.rank
        generators = _generators.defaults(self.comm.device)
        states = [each.get() for each in generators]
        try:
            for each in generators:
                each.seed(seed)
            yield
        finally:
            for each, state in zip(generators, states, strict=True):
                each.set(state)

    def run(self, collective: Any, output: Tensor, given: Tensor) -> Tensor:
        self.dependencies += 1
        if given.numel():
            with _private.hidden():
                with self.comm.watchdog.waiting(_WHAT):
                    work = collective(output, given, group=self.axis.group(CONTEXT), async_op=True)
                self.comm.wait([work], _WHAT)
        return output


def _bytes(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return tensor.detach().resolve_conj().contiguous().view(-1).view(torch.uint8)


def _output(like: Tensor, *shape: int) -> Tensor:
    """Gloo writes it on another thread, which is not in inference mode."""
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=like.dtype, device=like.device)


class _AllGather(Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, axis: ContextAxis) -> Tensor:
        ctx.axis, rows = axis, _output(own, axis.ranks, *own.shape)
        axis.run(_private.all_gather_single, _bytes(rows), _bytes(own))
        return rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.axis.reduce_scatter(grad), None


class _ReduceScatter(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, axis: ContextAxis) -> Tensor:
        ctx.axis = axis
        wide = rows.to(torch.promote_types(rows.dtype, torch.float32)).contiguous()
        total = _output(wide, *wide.shape[1:])
        flat = (torch.view_as_real(e) if e.is_complex() else e for e in (total, wide))
        axis.run(_private.reduce_scatter, *(each.view(-1) for each in flat))
        return total.to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.axis.all_gather(grad), None


class _AllToAll(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, axis: ContextAxis) -> Tensor:
        ctx.axis, received = axis, _output(rows, *rows.shape)
        axis.run(dist.all_to_all_single, _bytes(received), _bytes(rows))
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.axis.all_to_all(grad), None


class _MeanGradient(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: ContextAxis) -> Tensor:
        ctx.axis = axis
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.axis.sum(grad) / ctx.axis.ranks, None
