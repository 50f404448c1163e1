"""Weights in 8 bits: each block of elements has a scale, which makes its largest 127."""

import torch
from torch import Tensor

_LARGEST = 127


def encode(shard: Tensor, codes: Tensor, scales: Tensor) -> None:
    """`codes` is [blocks, block] and `scales` is [blocks, 1]. A short shard leaves the rest."""
    blocks = shard.to(codes.device, torch.float32, non_blocking=True).reshape(-1, codes.shape[1])
    own = blocks.abs().amax(1, keepdim=True).div_(_LARGEST)
    own.clamp_(min=torch.finfo(own.dtype).tiny)
    scales[: len(own)] = own
    codes[: len(own)] = (blocks / own).round_()


def decode(codes: Tensor, scales: Tensor, out: Tensor) -> None:
    torch.mul(codes, scales, out=out)
