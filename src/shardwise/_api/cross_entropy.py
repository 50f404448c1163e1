"""`linear_cross_entropy`: the fused loss, for a model of the user's own."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import functional

from shardwise._engine.runtime import runtime_of, weight_in_use
from shardwise._transforms.fused_loss import chunks


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of `F.linear(hidden, weight, bias)`, without all logits in memory.

        def forward(self, tokens, labels):
            return shardwise.linear_cross_entropy(self.body(tokens), self.head.weight, labels)

    The loss is summed and returned in fp32. With a sharded weight, call this in a forward.

    Args:
        hidden: Of shape [..., hidden size]. It is cast to the weight's dtype.
        weight: Of shape [vocabulary, hidden size].
        labels: Integers of shape [...]. They are not shifted.
        scale: The logits are multiplied by this.
        softcap: They then become `softcap * tanh(logits / softcap)`.
        reduction: "mean" over the labels that are not `ignore_index`, or "sum".
    """
    weight, bias = _unsharded(weight), None if bias is None else _unsharded(bias)
    _check(hidden, weight, labels, softcap, reduction)

    def logits_of(rows: Tensor, leaves: Mapping[int, Tensor]) -> Tensor:
        own, own_bias = leaves.get(id(weight), weight), leaves.get(id(bias), bias)
        logits = functional.linear(rows.to(own.dtype), own, own_bias)
        logits = logits if scale == 1 else logits * scale
        return logits if softcap is None else torch.tanh(logits / softcap) * softcap

    trained = [each for each in (weight, bias) if each is not None and each.requires_grad]
    criterion = chunks.Criterion(logits_of, trained, ignore_index, label_smoothing)
    return chunks.cross_entropy(hidden, labels.long(), criterion, reduction)


def _unsharded(tensor: Tensor) -> Tensor:
    if (weight := weight_in_use(tensor)) is not None:
        tensor = runtime_of(weight).read(weight)
    if isinstance(tensor, DTensor):
        raise ValueError(
            "linear_cross_entropy got a weight that is only a part of the head. Call it inside the "
            "sharded model's forward, and leave the head out of any tensor plan."
        )
    return tensor


def _check(
    hidden: Tensor, weight: Tensor, labels: Tensor, softcap: float | None, reduction: str
) -> None:
    fits = weight.dim() == 2 and hidden.shape == (*labels.shape, weight.shape[1])
    if not fits or labels.is_floating_point():
        raise ValueError(
            "linear_cross_entropy takes hidden [..., H], weight [vocabulary, H] and integer labels "
            f"[...], and got {list(hidden.shape)}, {list(weight.shape)} and {labels.dtype} "
            f"{list(labels.shape)}."
        )
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction={reduction!r:.80} is not supported. Use 'mean' or 'sum'.")
    if softcap is not None and not softcap > 0:
        raise ValueError(f"softcap={softcap!r} is not valid. Use a positive number, or None.")
