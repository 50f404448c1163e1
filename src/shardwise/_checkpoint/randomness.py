"""The state of random number generators: the process's own, and those that users hold."""

import contextlib
import hashlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader

from shardwise._generators import Generator, of_torch


def adapted(value: Any) -> Generator | None:
    if isinstance(value, torch.Generator):
        return of_torch(value.get_state, value.set_state, value.manual_seed)
    if value is random or isinstance(value, random.Random):
        return Generator(value.getstate, value.setstate, value.seed)
    if value is numpy.random or isinstance(value, numpy.random.RandomState):
        return Generator(lambda: value.get_state(legacy=False), value.set_state, value.seed)
    if isinstance(value, numpy.random.Generator):
        bits = value.bit_generator
        return Generator(
            lambda: bits.state,
            lambda state: setattr(bits, "state", state),
            lambda seed: setattr(bits, "state", type(bits)(seed).state),
        )
    return None


def of_loader(value: Any) -> Generator | None:
    """The one that it was given to shuffle with, which its own state leaves out."""
    return adapted(value.generator) if isinstance(value, DataLoader) else None


def of_process(devices: set[torch.device]) -> dict[str, Generator]:
    found = {"python": random, "numpy": numpy.random, "cpu": torch.default_generator}
    generators = {name: each for name, value in found.items() if (each := adapted(value))}
    if any(device.type == "xla" for device in devices):
        xla = sys.modules["torch_xla.core.xla_model"]  # Its state is its seed.
        generators["xla"] = Generator(xla.get_rng_state, xla.set_rng_state, xla.set_rng_state)
        return generators
    for device in devices:
        module: Any = torch.get_device_module(device.type)
        if device.type != "cpu" and hasattr(module, "get_rng_state"):
            generators[device.type] = of_torch(
                lambda module=module, device=device: module.get_rng_state(device),
                lambda state, module=module, device=device: module.set_rng_state(state, device),
                module.manual_seed,
            )
    return generators


def seed_for(rank: int, state: Any) -> int:
    """For a rank that the checkpoint does not know: repeatable, and unlike any other rank's."""
    with numpy.printoptions(threshold=2**20):
        return int.from_bytes(hashlib.sha256(repr((rank, state)).encode()).digest()[:4], "big")


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    states = [(each, each.get()) for each in of_process(set()).values()]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set(state)
