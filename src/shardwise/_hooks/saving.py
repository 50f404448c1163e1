"""Libraries' ways of saving, which read a tensor's memory directly, and so need full tensors."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from shardwise import _hf_conventions
from shardwise._eager import saving
from shardwise._quantized import has_quantized
from shardwise._quantized.saving import state_as_saved, without_quantizer
from shardwise._weights.shard_tensor import ShardTensor, lineage_of


def given_full_tensors(
    function: Callable[..., Any], *, in_place: bool = False
) -> Callable[..., Any]:
    """For a function whose first argument is a state dict."""

    @functools.wraps(function)
    def run(state: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(state, dict) and any(
            isinstance(each, ShardTensor) for each in state.values()
        ):
            full = saving.with_full_tensors(state)
            state = state if in_place else state.copy()
            state.update(full)
        return function(state, *args, **kwargs)

    return run


def reading_ahead(save: Callable[..., None]) -> Callable[..., None]:
    """`torch.save` empties its file before it pickles, so a refused read would lose an old save."""

    @functools.wraps(save)
    def run(obj: Any, *args: Any, **kwargs: Any) -> None:
        copies = saving.read_ahead(obj)
        save(obj, *args, **kwargs)
        del copies

    return run


def transformers_save(model: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Its `save_pretrained` converts the weights before it writes them. Only rank 0 writes."""
    given = inspect.signature(stock).bind(*args, **kwargs)
    state = given.arguments.get("state_dict")
    state = model.state_dict() if state is None else state
    if any(isinstance(each, ShardTensor) for each in state.values()):
        if dist.is_initialized() and (
            dist.get_rank() or not given.arguments.get("is_main_process", True)
        ):
            return os.makedirs(given.arguments["save_directory"], exist_ok=True)
        wanted = state
        if _hf_conventions.has_own_adapters(model):  # The base may be far larger.
            adapter = model.get_adapter_state_dict(state_dict=dict(state)).values()
            own = {id(lineage_of(each)) for each in adapter if isinstance(each, ShardTensor)}
            wanted = {
                k: v
                for k, v in state.items()
                if isinstance(v, ShardTensor) and id(lineage_of(v)) in own
            }
        given.arguments["state_dict"] = {**state, **saving.with_full_tensors(wanted)}
    state = given.arguments.get("state_dict")
    if state and has_quantized(model) and not _hf_conventions.has_own_adapters(model):
        given.arguments["state_dict"] = state_as_saved(model, state)
    with without_quantizer(model):
        return stock(*given.args, **given.kwargs)
