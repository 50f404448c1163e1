"""The tensor that has the shape of the entire sequence, and holds this rank's tokens."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from shardwise import _private
from shardwise._parallel.context.axis import ContextAxis
from shardwise._transforms.parts import Part


class Tokens(NamedTuple):
    """Where a tensor has its tokens. That dim has the size `outer * length * inner`.

    `outer` and `inner` are 1 until a reshape joins the sequence with other dims, such as the batch.
    """

    axis: ContextAxis
    dim: int
    length: int
    outer: int = 1
    inner: int = 1

    @property
    def size(self) -> int:
        return self.outer * self.length * self.inner

    @property
    def own_size(self) -> int:
        return self.outer * self.axis.span(self.length)[1] * self.inner

    def at(self, dim: int) -> "Tokens":
        return self._replace(dim=dim)

    def own_shape(self, shape: Any) -> tuple[int, ...]:
        return (*shape[: self.dim], self.own_size, *shape[self.dim + 1 :])

    def _apart(self, tensor: Tensor) -> Tensor:
        count = tensor.shape[self.dim] // (self.outer * self.inner)
        return tensor.unflatten(self.dim, (self.outer, count, self.inner))

    def own(self, entire: Tensor) -> Tensor:
        """This rank's tokens of an ordinary tensor."""
        self.axis.dependencies += 1
        own = self._apart(entire).narrow(self.dim + 1, *self.axis.span(self.length))
        return own.flatten(self.dim, self.dim + 2)

    def gathered(self, own: Tensor) -> Tensor:
        axis, dim = self.axis, self.dim + 1
        rows = axis.all_gather(axis.padded(self._apart(own), dim, self.length))
        return axis.joined(rows, dim, self.length).flatten(self.dim, self.dim + 2)

    def summed(self, entire: Tensor) -> Tensor:
        """This rank's tokens of the sum of the ranks' tensors. It is the adjoint of `gathered`."""
        axis, dim = self.axis, self.dim + 1
        own = axis.reduce_scatter(axis.cut(self._apart(entire), dim))
        return own.narrow(dim, 0, axis.span(self.length)[1]).flatten(self.dim, self.dim + 2)


@dataclass(eq=False)
class Mirror:
    """A gathered copy of a part. The model may have views of it, so the two are kept equal."""

    local: Tensor
    tokens: Tokens
    entire: Tensor
    version: int

    @property
    def is_edited(self) -> bool:
        return _private.version(self.entire) != self.version

    def write_back(self) -> None:
        with torch.set_grad_enabled(self.entire.requires_grad):
            self.local.copy_(self.tokens.own(self.entire))
        self.version = _private.version(self.entire)

    def refresh(self) -> None:
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.local.requires_grad):
            self.entire.copy_(self.tokens.gathered(self.local))
        self.version = _private.version(self.entire)


class SequencePart(Part):
    """It has no memory of its own. `dispatch.py` gives it its `__torch_function__`.

    Operations use `local` directly, which has its own autograd history. The part's `grad_fn` leads
    to that history, for custom Functions, which get the part itself and compute with all tokens.
    """

    tokens: Tokens
    _local: Tensor
    _local_node: Any
    _viewed: Mirror | None = None
    mirrors: list[Mirror]
    """Those of all parts that may share memory with this one. They all have the same list."""
    before_gathering: Callable[[], None] | None = None
    """Set once the part has left the model, as logits do."""

    @staticmethod
    def of(local: Tensor, tokens: Tokens) -> "SequencePart":
        shape = (*local.shape[: tokens.dim], tokens.size, *local.shape[tokens.dim + 1 :])
        with _private.no_subclass_torch_function():
            if local.requires_grad and torch.is_grad_enabled():
                part = _Wrap.apply(local, shape, tokens)
            else:
                part = _private.empty_wrapper(SequencePart, shape, local.dtype, local.device)
        part.tokens, part._local, part._local_node = tokens, local, local.grad_fn
        part.mirrors = []
        return part

    @property
    def local(self) -> Tensor:
        """This rank's tokens, with any edit that was made through a view of the gathered copy."""
        if edited := [each for each in self.mirrors if each.is_edited]:
            if len(self.mirrors) > 1:  # The model may have read the others since the edit.
                raise RuntimeError(
                    "Under context parallelism, a slice of the tokens cannot be edited in place "
                    "once another view of the tensor is sliced too. Use the out-of-place operation."
                )
            edited[0].write_back()
        node = _private.node_of(self)
        if node is not None and not _private.is_node_of(node, _Wrap) and torch.is_grad_enabled():
            return _Unwrap.apply(self)  # A custom Function has returned its input.
        return self._local

    def entire(self, *, keeps: bool = False) -> Tensor:
        """All tokens, as an ordinary tensor. With `keeps`, edits to it reach the part."""
        local = self.local
        if _private.in_custom_function() and local.grad_fn is not self._local_node:
            raise RuntimeError(
                "Under context parallelism, a custom autograd Function cannot take activations "
                "that were edited in place since they were made. Use the out-of-place operation."
            )
        if self._viewed is not None:
            lacks_graph = local.requires_grad and not self._viewed.entire.requires_grad
            if not (lacks_graph and torch.is_grad_enabled()):
                return self._viewed.entire
        axis = self.tokens.axis
        if self.before_gathering is not None:
            self.before_gathering()
            keeps = True
        elif axis.before_late_gather is not None and not axis.comm.thread.is_held:
            axis.before_late_gather()
        entire = self.tokens.gathered(local)
        if keeps:
            entire = counting_copy(entire) if entire.is_inference() else entire
            self._viewed = Mirror(self._local, self.tokens, entire, _private.version(entire))
            self.mirrors.append(self._viewed)
        return entire

    def maker(self) -> Callable[[Tensor], Tensor]:
        return functools.partial(SequencePart.of, tokens=self.tokens)

    def sum_over_tokens(self, total: Callable[[Tensor, Tensor], Tensor], labels: Tensor) -> Tensor:
        tokens, labels = self.tokens, entire_of(labels)
        if tokens.dim >= labels.dim():
            return total(self.entire(), labels)
        return tokens.axis.sum(total(self.local, tokens.own(labels)))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached only where torch functions are off, as for autograd's own aliases."""
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default) or (
            func is torch.ops.aten.view.default and tuple(args[1]) == tuple(args[0].shape)
        ):
            return SequencePart.of(args[0]._local.detach(), args[0].tokens)
        args, kwargs = _private.map_leaves(entire_of, (args, kwargs or {}))
        return func(*args, **kwargs)


def counting_copy(tensor: Tensor) -> Tensor:
    """A copy whose version counts its edits, also under inference mode."""
    with_grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(with_grad):
        return tensor.clone()


def entire_of(value: Any) -> Any:
    return value.entire() if isinstance(value, SequencePart) else value


def local_of(value: Any) -> Any:
    return value.local if isinstance(value, SequencePart) else value


class _Wrap(Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, shape: tuple[int, ...], tokens: Tokens) -> Tensor:
        ctx.tokens = tokens
        return _private.empty_wrapper(SequencePart, shape, local.dtype, local.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return ctx.tokens.summed(entire_of(grad)), None, None


class _Unwrap(Function):
    @staticmethod
    def forward(ctx: Any, part: SequencePart) -> Tensor:
        ctx.tokens = part.tokens
        return part._local.detach().clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return ctx.tokens.gathered(grad) / ctx.tokens.axis.ranks
