"""Telling whether saved state is from the same kind of optimizer.

Torch loads any optimizer's state into any other, settings included. Adam's state would switch
off AdamW's weight decay. Our checkpoints name the class. Other files are judged by their settings.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from shardwise._files import checks
from shardwise._optim.muon import Muon

CLASS = "shardwise_class"
"""The key under which a saved state names its optimizer's class."""

_DECOUPLED = "decoupled_weight_decay"
_DISTINCTIVE = {"amsgrad", "momentum_decay", "nesterov", "centered"}
_ONLY_IN_TORCH = {"foreach", "maximize", "differentiable"}
_MOMENTS = {"RAdam": "exp_avg_sq", "Adamax": "exp_inf", "Adagrad": "sum", "Adadelta": "acc_delta"}
"""A state key that identifies each torch optimizer whose settings are not distinctive."""


def inner(optimizer: Optimizer) -> Optimizer:
    """Unwrap wrappers that only forward the optimizer's state, such as Accelerate's."""
    wrapped = getattr(optimizer, "__dict__", {}).get("optimizer")
    return inner(wrapped) if isinstance(wrapped, Optimizer) else optimizer


def class_of(optimizer: Optimizer) -> str:
    """Name the class by package only, as in "torch.AdamW": libraries move classes around."""
    kind = type(inner(optimizer))
    if kind is Muon:
        return "torch.Muon"  # Each takes the other's state.
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def is_torchs(optimizer: Optimizer) -> bool:
    return type(inner(optimizer)).__module__.startswith("torch.optim.")


def difference(
    optimizer: Optimizer, groups: Iterable[Any], states: Iterable[Mapping[str, Any]]
) -> str | None:
    """Describe why the saved state is from another kind of optimizer, or return `None`.

    `groups` has the saved settings, or `None`, for each of the optimizer's parameter groups.
    """
    optimizer = inner(optimizer)
    for own, saved in zip(optimizer.param_groups, groups, strict=True):
        if saved is not None and (found := _in_settings(optimizer, own, saved)) is not None:
            return found
    moment = _MOMENTS.get(type(optimizer).__name__) if is_torchs(optimizer) else None
    if moment is not None and any(state and moment not in state for state in states):
        return f"it has no {moment}"
    return None


def _in_settings(optimizer: Optimizer, own: dict[str, Any], saved: dict[str, Any]) -> str | None:
    lacking = optimizer.defaults.keys() - saved.keys()
    surplus = saved.keys() - own.keys() - {"initial_lr"}
    # A new torch may add settings, but not while it drops others.
    if (
        (len(lacking) > 1 and surplus)
        or (is_torchs(optimizer) and (lacking | surplus) & _DISTINCTIVE)
        or surplus >= _ONLY_IN_TORCH
    ):
        return f"only one of them has the settings {checks.some(sorted(lacking | surplus))}"
    if isinstance(optimizer, torch.optim.Adam) and _DECOUPLED in saved:  # AdamW is an Adam.
        other = "Adam" if own[_DECOUPLED] else "AdamW"
        is_same = saved[_DECOUPLED] == own[_DECOUPLED]
        return None if is_same else f"it has {_DECOUPLED}={saved[_DECOUPLED]}, as {other} has"
    # An older torch, torchao and bitsandbytes save the same settings for both.
    is_adamw = any("AdamW" in each.__name__ for each in type(optimizer).__mro__)
    if is_adamw and own.get("weight_decay") and saved.get("weight_decay") == 0:
        return "it has no weight decay, as Adam has none"
    return None
