"""Compiling under context parallelism.

The compiler cannot trace parts. So it gets the largest modules of a block that treat each token
alone, such as its norms and its MLP, and those run on this rank's plain tokens. A trial run finds
them: they take one part and return one, and never read a size or need another token.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwise import _patching
from shardwise._modules import module_state
from shardwise._parallel.context.axis import ContextAxis
from shardwise._parallel.context.part import SequencePart
from shardwise._transforms import compiling


def find(axis: ContextAxis, block: nn.Module, forward: Callable[[], Any]) -> list[str]:
    """The names of those modules."""
    verdicts: dict[str, bool] = {}

    def watched(name: str, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = axis.dependencies, axis.sizes_read
        output = own(*args, **kwargs)
        is_plain = len(args) == 1 and not kwargs and before == (axis.dependencies, axis.sizes_read)
        are_parts = is_plain and all(isinstance(e, SequencePart) for e in (args[0], output))
        verdicts[name] = verdicts.get(name, True) and are_parts and args[0].tokens == output.tokens
        return output

    buffers = [(each, each.clone()) for each in block.buffers()]
    device = axis.comm.device
    with contextlib.ExitStack() as stack:
        for name, module in list(block.named_modules())[1:]:
            watcher = functools.partial(watched, name, module.forward)
            stack.enter_context(_patching.attributes(module, forward=watcher))
        devices = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(devices, device_type=device.type):
            forward()
    with torch.no_grad():
        for buffer, before in buffers:
            buffer.data.copy_(before)
    names = [name for name, is_alone in verdicts.items() if is_alone]
    largest = [name for name in names if not any(name.startswith(f"{e}.") for e in names)]
    return [name for name in largest if not isinstance(block.get_submodule(name), nn.Linear)]


def run(block: nn.Module, names: list[str], forward: Callable[[], Any]) -> Any:
    caller = module_state.of(block).block.compiled
    with contextlib.ExitStack() as stack:
        for module in map(block.get_submodule, names):
            kind: Any = type(module)
            compiled = functools.partial(_on_own_tokens, caller or _default(kind), module)
            stack.enter_context(_patching.attributes(module, forward=compiled))
        return forward()


@functools.cache
def _default(kind: Any) -> Callable[..., Any]:
    return torch.compile(compiling.caller_of(kind))


def _on_own_tokens(caller: Callable[..., Any], module: nn.Module, value: Any) -> Any:
    wrapper = vars(module).pop("forward")
    try:
        if not isinstance(value, SequencePart):
            return caller(module, value)
        return SequencePart.of(caller(module, value.local), value.tokens)
    finally:
        vars(module)["forward"] = wrapper
