"""The cross-entropy and its gradients, one chunk of tokens at a time.

The gradients are taken in the forward, while a chunk's logits exist, and backward only scales them.
So nothing is computed twice, backward needs no weight, and each weight gets its gradient once,
however many chunks a rank has.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

_FEWEST_TOKENS, _MOST_TOKENS = 256, 2048


@dataclass(frozen=True)
class Criterion:
    """How tokens' hidden states become their loss."""

    logits_of: Callable[[Tensor, Mapping[int, Tensor]], Tensor]
    """From [tokens, hidden] to [tokens, vocabulary]. It also gets what to use for each of
    `weights`, by that weight's id."""
    weights: Sequence[Tensor]
    """All that `logits_of` reads and that needs a gradient."""
    ignore_index: int = -100
    label_smoothing: float = 0.0


def tokens_per_chunk(hidden_size: int) -> int:
    """Logits as large as the weight, since each chunk also makes a gradient of that size."""
    return min(max(hidden_size, _FEWEST_TOKENS), _MOST_TOKENS)


def cross_entropy(hidden: Tensor, labels: Tensor, criterion: Criterion, reduction: str) -> Tensor:
    total = summed_loss(hidden, labels, criterion)
    if reduction == "sum":
        return total
    count = (labels != criterion.ignore_index).sum()
    # Without any label, torch's mean is NaN and its gradients are zero.
    return total / count.clamp(min=1) + torch.where(count == 0, torch.nan, 0.0).to(total.dtype)


def summed_loss(hidden: Tensor, labels: Tensor, criterion: Criterion) -> Tensor:
    """The sum of the tokens' losses, in fp32, for `hidden` [..., H] and `labels` [...]."""
    with_grad = torch.is_grad_enabled()
    weights = list(criterion.weights) if with_grad else []
    leaves = {id(each): each.detach().requires_grad_() for each in weights}
    rows = hidden.detach().reshape(-1, hidden.shape[-1])
    rows_grad = torch.empty_like(rows) if with_grad and hidden.requires_grad else None
    sums: list[Tensor | None] = [None] * len(weights)
    losses, size = [], tokens_per_chunk(rows.shape[1])
    for index, targets in enumerate(labels.reshape(-1).split(size)):
        span = slice(index * size, (index + 1) * size)
        chunk = rows[span].requires_grad_(rows_grad is not None)
        loss = _loss_of(chunk, targets, criterion, leaves)
        losses.append(loss.detach())
        if not loss.requires_grad:
            rows_grad = None
            continue
        inputs = [*leaves.values(), *([] if rows_grad is None else [chunk])]
        if index == 0:
            _refuse_other_leaves(loss, inputs)
        with torch.autocast(rows.device.type, enabled=False):
            grads = list(torch.autograd.grad(loss, inputs, allow_unused=True))
        if rows_grad is not None:
            own = grads.pop()
            rows_grad[span] = 0 if own is None else own
        sums = list(map(_added, sums, grads))
        del grads  # Before the next chunk makes its own.
    total = torch.stack(losses).sum()
    hidden_grad = None if rows_grad is None else rows_grad.view(hidden.shape)
    pairs = zip((hidden, *weights), (hidden_grad, *sums), strict=True)
    used = [(tensor, grad) for tensor, grad in pairs if grad is not None]
    return _KnownGradients.apply([total], [grad for _, grad in used], *(each for each, _ in used))


def _loss_of(
    chunk: Tensor, targets: Tensor, criterion: Criterion, leaves: Mapping[int, Tensor]
) -> Tensor:
    # This graph is gone at once. No outer hook may offload or recompute what it saves.
    with saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        return functional.cross_entropy(
            _widened(criterion.logits_of(chunk, leaves)),
            targets,
            ignore_index=criterion.ignore_index,
            reduction="sum",
            label_smoothing=criterion.label_smoothing,
        )


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _added(total: Tensor | None, grad: Tensor | None) -> Tensor | None:
    if grad is None:
        return total
    if total is not None:
        return total.add_(grad)
    # Autograd may have given the same tensor, or an expanded one, for several inputs.
    dtype = torch.promote_types(grad.dtype, torch.float32)
    return grad.to(dtype, copy=True)


def _refuse_other_leaves(loss: Tensor, inputs: Sequence[Tensor]) -> None:
    """Anything else that trains would silently get no gradient."""
    known, seen = set(map(id, inputs)), set()
    stack: list[Any] = [loss.grad_fn]
    while stack:
        node = stack.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable") and id(node.variable) not in known:
            raise RuntimeError(
                "fused_loss: the model's head computes with a tensor that needs a gradient and is "
                "not one of its parameters. Register it on the head, or pass fused_loss=False."
            )
        stack += [each for each, _ in node.next_functions]


class _KnownGradients(Function):
    """Ties a loss into the graph, given its gradient for each input."""

    @staticmethod
    def forward(ctx: Any, loss: list[Tensor], grads: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        ctx.dtypes = [each.dtype for each in inputs]
        return loss[0]

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if torch.is_grad_enabled():
            raise RuntimeError(
                "The fused loss has no second derivative, which create_graph=True asks for. "
                "Compute the loss from the logits, with fused_loss=False."
            )
        pairs = zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        return None, None, *((_widened(grad) * scale).to(dtype) for grad, dtype in pairs)
