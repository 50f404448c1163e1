"""Noticing parameters that are added after sharding: a new head, adapters, a resized table.

Left alone they would train on each rank's own gradients, and drift apart in silence.
"""

import functools

from torch import nn
from torch.nn.modules import module as torch_modules

from shardwise import _private
from shardwise._hooks import sites

_registrations = 0


def _on_registration(module: nn.Module, name: str, value: object) -> None:
    global _registrations
    site = sites.site_of(module)
    if site is not None:
        _registrations += 1
        if not isinstance(value, nn.Module):
            site.fresh.add(name)


@functools.cache
def watch() -> None:
    torch_modules.register_module_parameter_registration_hook(_on_registration)
    torch_modules.register_module_module_registration_hook(_on_registration)


def _has_grown(root: nn.Module) -> bool:
    stack, seen = [root], {root}
    while stack:
        module = stack.pop()
        site = sites.site_of(module)
        if site is None or site.fresh:
            return True
        for child in _private.children_of(module).values():
            if child is not None and child not in seen:
                seen.add(child)
                stack.append(child)
    return False


def adopt_new_parameters(module: nn.Module) -> None:
    root = sites.root_of(module)
    site = sites.site(root)
    # The root always looks, since `ModuleList.insert` and its like call no hook.
    if root is module or site.registrations != _registrations:
        if _has_grown(root):
            site.adopt(root)
        site.registrations = _registrations
