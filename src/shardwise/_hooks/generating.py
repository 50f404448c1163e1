"""Around `generate`: how much memory is spare for unsharded weights, and what to do without."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwise import _generators, _options
from shardwise._comm import free_memory
from shardwise._engine.generation import Generation
from shardwise._hooks import generate_arguments, out_of_memory
from shardwise._hooks.shortcuts import Shortcuts
from shardwise._modules import module_state

_LEFT_FREE = 0.1
"""Of the device's memory. Under half of that, the kept units are given up."""


def run(model: nn.Module, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs inside the engine's call of `model.generate`."""
    state = module_state.of(model)
    runtime, device = state.runtime, state.runtime.comm.device
    if not runtime.computing or runtime.generation is not None or not state.weights:
        return generate(*args, **kwargs)
    limit = _options.generate_memory()
    itemsize = max(2, *(weight.dtype.itemsize for weight in state.weights))
    needed = generate_arguments.bytes_to_generate(model, args, kwargs, itemsize)

    def room() -> int:
        if needed is None or limit == 0:
            return 0
        free, total = free_memory.free_and_total(device)
        spare = max(int(free - _LEFT_FREE * total - needed), 0)
        return spare if limit is None else min(spare, limit)

    def is_short() -> bool:
        free, total = free_memory.free_and_total(device)
        return free < _LEFT_FREE / 2 * total

    generation = Generation(runtime.passes, state.units, room, is_short, Shortcuts(model).on_lap)
    # Transformers makes the ranks of FSDP's models meet for each token, so none can start again.
    may_repeat = not generation.has_axes and not state.units[0].as_fsdp
    may_repeat = may_repeat and generate_arguments.can_generate_again(args, kwargs)
    random_states = [(each, each.get()) for each in _generators.defaults(device)]
    runtime.generation = generation
    try:
        try:
            return generate(*args, **kwargs)
        except RuntimeError as error:
            is_curable = runtime.passes.cache.kept and not runtime.comm.watchdog.broken
            if not (may_repeat and is_curable and out_of_memory.is_own(error)):
                raise
            traceback.clear_frames(error.__traceback__)  # They hold the cache of keys and values.
        generation.give_up()
        for generator, random_state in random_states:
            generator.set(random_state)
        return generate(*args, **kwargs)
    finally:
        runtime.generation = None
        generation.release()
        if generation.has_kept and device.type != "cpu":
            torch.accelerator.empty_cache()  # An inference engine cannot use torch's cache.
