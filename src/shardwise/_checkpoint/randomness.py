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
    """Wrap a generator of torch, `random` or NumPy. Return `None` for any other value."""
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
    """Return a DataLoader's shuffling generator, which its `state_dict()` leaves out."""
    return adapted(value.generator) if isinstance(value, DataLoader) else None


def of_process(devices: set[torch.device]) -> dict[str, Generator]:
    """Return the global generators, by their names in a checkpoint."""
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
    """Derive a repeatable, distinct seed for a rank that did not exist at the save."""
    with numpy.printoptions(threshold=2**20):
        return int.from_bytes(hashlib.sha256(repr((rank, state)).encode()).digest()[:4], "big")


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Restore the global CPU generators after the block."""
    states = [(each, each.get()) for each in of_process(set()).values()]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set(state)
