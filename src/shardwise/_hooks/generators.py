"""Generators of random numbers in one form, in which the state of torch's is bytes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


def of_torch(get: Any, set: Any, seed: Any) -> Generator:
    return Generator(
        lambda: get().numpy().tobytes(),
        lambda state: set(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        seed,
    )


def torch_defaults(device: torch.device) -> list[torch.Generator]:
    """The host's, and last the one that the device draws from."""
    found = [torch.default_generator]
    if device.type != "cpu":
        module: Any = torch.get_device_module(device.type)
        found.append(module.default_generators[device.index])
    return found


def defaults(device: torch.device) -> list[Generator]:
    found = torch_defaults(device)
    return [of_torch(each.get_state, each.set_state, each.manual_seed) for each in found]
