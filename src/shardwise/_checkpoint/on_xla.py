"""Saving and loading tensors on XLA. If there are any, `torch_xla` is already imported."""

import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn

restorers: list[Callable[[Any], None]] = []
"""Called with each optimizer that has been restored, to mark its state."""


def settle(model: nn.Module, phase: str) -> None:
    """Run the pending XLA graph, which each copy to the host would otherwise run again."""
    if any(each.device.type == "xla" for each in model.parameters()):
        if sys.modules["torch_xla.runtime"].process_count() > 1 and not dist.is_initialized():
            raise RuntimeError(
                f"{phase} on several XLA hosts needs a process group for them to agree over. Call "
                'torch.distributed.init_process_group("gloo", init_method="xla://") first.'
            )
        sys.modules["torch_xla"].sync()
