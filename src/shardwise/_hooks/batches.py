"""How many tokens the arguments of a forward hold, for `stats`."""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise._transforms.precision.casts import tensors_in


def tokens_in(args: Any, kwargs: Any) -> tuple[int | None, int]:
    """Their number, if it is known, and the length of a row.

    The batch is the first tensor of ids, or else the first tensor.
    """
    found = tensors_in((args, kwargs), objects=False)
    given = [each for each in found if each.dim() and not each.is_nested][::-1]
    # The shape of an image or a video does not tell how many tokens the model makes of it.
    first = next(iter((*args, *kwargs.values())), None)
    has_images = _is_list_of_images(first) or any(each.dim() > 3 for each in given)
    for each in given:
        is_ids = each.dim() == 2 and not each.is_floating_point() and each.dtype != torch.bool
        if is_ids and not (has_images and each.shape[1] == 1):
            return each.numel(), each.shape[1]
    if has_images or not given or given[0].dim() == 1:
        return None, 1
    shape = given[0].shape[:-1]
    return math.prod(shape), shape[1] if len(shape) > 1 else 1


def _is_list_of_images(value: Any) -> bool:
    """As detection models take them: each as [channels, height, width]."""
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(each, Tensor) and each.dim() == 3 for each in value)
