"""One interface to the random number generators of torch, NumPy and Python."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import torch


class Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


def of_torch(get: Any, set: Any, seed: Any) -> Generator:
    """Wrap a torch generator, with its state as bytes."""
    return Generator(
        lambda: get().numpy().tobytes(),
        lambda state: set(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        seed,
    )


def torch_defaults(device: torch.device) -> list[torch.Generator]:
    """Return the default CPU generator, followed by the device's if that is an accelerator."""
    found = [torch.default_generator]
    if device.type != "cpu":
        module: Any = torch.get_device_module(device.type)
        found.append(module.default_generators[device.index])
    return found


def defaults(device: torch.device) -> list[Generator]:
    found = torch_defaults(device)
    return [of_torch(each.get_state, each.set_state, each.manual_seed) for each in found]


def _numpys_state() -> tuple[Any, ...]:
    kind, words, *rest = numpy.random.get_state()
    return kind, words.tobytes(), *rest  # type: ignore[attr-defined]


def _set_numpys_state(state: tuple[Any, ...]) -> None:
    kind, words, *rest = state
    numpy.random.set_state((kind, numpy.frombuffer(words, numpy.uint32), *rest))  # type: ignore[arg-type]


OUTSIDE_TORCH = (
    Generator(random.getstate, random.setstate, random.seed),
    Generator(_numpys_state, _set_numpys_state, numpy.random.seed),
)
"""Python's and NumPy's generators. Models use these too, as wav2vec2 does for its masks."""
