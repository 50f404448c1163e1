"""Noticing a plain module that is built around a sharded one: a head, or PEFT's prompt tuning.

Such a *wrapper* gets a forward pre-hook, from which `_setup/outer_modules.py` shards its own
parameters. The hook goes once the wrapper is part of a sharded model, however that came about.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from shardwise import _private
from shardwise._modules import module_state

_HOOK = "_shardwise_wrapper"
"""The attribute with the key of a wrapper's hook. Unlike a handle, it holds in a deep copy."""

wrappers: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
"""Those that have been noticed, and are not sharded yet."""

Hook = Callable[[nn.Module, Any], None]


def on_registration(hook: Hook, module: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None or _HOOK in vars(module) or module_state.find(module) is not None:
        return
    state = module_state.find(child)
    # A forward may slice a list of blocks in each step, and that list needs no hook.
    if _HOOK in vars(child) or (state is not None and state.units and not state.runtime.calls):
        vars(module)[_HOOK] = module.register_forward_pre_hook(hook, prepend=True).id
        wrappers.add(module)


def forget(root: nn.Module) -> None:
    """Remove the hooks from a model that has been sharded."""
    for module in root.modules():
        if _HOOK in vars(module):
            _private.pre_hooks_of(module).pop(vars(module).pop(_HOOK), None)
            wrappers.discard(module)
