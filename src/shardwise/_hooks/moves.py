"""Methods of a module that move its weights in memory, and leave their values as they are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._eager import meshes
from shardwise._modules import module_state


def apply(module: nn.Module, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    """Behind `model.to(device)`: offloaded shards stay on the host, and take only a new dtype."""

    def keeping_offloaded(tensor: Tensor) -> Tensor:
        if not meshes.is_offloaded(tensor):
            return convert(tensor)
        probe = convert(torch.empty(0, dtype=tensor.dtype, device="cpu"))
        if probe.is_cpu or probe.is_meta:
            return convert(tensor)
        return torch.empty_like(tensor, device="cpu") if tensor.is_meta else tensor.to(probe.dtype)

    result = module_state.original(module, _private.APPLY)(keeping_offloaded, *args, **kwargs)
    module_state.of(module).runtime.lone.holdings.writes += 1
    return result


@_private.opaque
def flatten_parameters(module: nn.RNNBase) -> None:
    """cuDNN moves an RNN's unsharded weights into one buffer, with `set_`. That is no edit."""
    weights = _private.weights_of_rnn(module)
    if weights is None or any(isinstance(each, DTensor) for each in weights):
        return  # The next forward flattens the weights that it all-gathers.
    with _private.no_torch_function():
        keeping = _private.keeping_versions(weights)
    with keeping:
        module_state.original(module, "flatten_parameters")()
