"""`torch.sim`: what `torch.cuda` has that libraries use, and the simulator's own instruments."""

import contextlib
import types
import uuid

import torch
from torch import accelerator

from torch_sim.build import native

# Instruments

races = native.races
"""The races since the last call, as texts."""
host_waits = native.host_waits
"""How often the host has waited for the device."""
pinned_bytes = native.pinned_bytes
"""The pinned memory that CUDA's host allocator would hold by now."""
communicators = native.communicators
"""Each that has been connected, with its `group`'s name and its `options`."""
Options = native.Options
"""For the `pg_options` of a process group."""

# Devices

current_device = accelerator.current_device_index
set_device = accelerator.set_device_index
synchronize = accelerator.synchronize


def is_available():
    return device_count() > 0


_initialized = True
"""Torch's checkpointing restores the device's random numbers only if this is set."""


def is_initialized():
    return _initialized


def _is_in_bad_fork():
    return False


def device_count():
    return len(native.visible_cards())


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def device(which):
    return accelerator.device_index(_index(which))


def get_device_properties(device=None):
    card = native.visible_cards()[_index(device)]
    return types.SimpleNamespace(name="Simulated device", uuid=uuid.UUID(int=card + 1))


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def is_bf16_supported():
    return True


# Memory

empty_cache = accelerator.empty_cache
memory_allocated = accelerator.memory_allocated
max_memory_allocated = accelerator.max_memory_allocated

# Streams

Stream, Event = torch.Stream, torch.Event
current_stream = accelerator.current_stream
_captures = []


def stream(which):
    return contextlib.nullcontext() if which is None else which


@contextlib.contextmanager
def graph():
    """Code inside is told that a graph is being captured. Nothing is recorded or replayed."""
    _captures.append(None)
    try:
        yield
    finally:
        _captures.pop()


def is_current_stream_capturing():
    return bool(_captures)


# Random numbers

default_generators = tuple(map(native.default_generator, range(16)))


def manual_seed(seed):
    default_generators[current_device()].manual_seed(seed)


def manual_seed_all(seed):
    for generator in default_generators:
        generator.manual_seed(seed)


def get_rng_state(device=None):
    return default_generators[_index(device)].get_state()


def set_rng_state(state, device=None):
    default_generators[_index(device)].set_state(state)


def get_rng_state_all():
    return list(map(get_rng_state, range(device_count())))


def set_rng_state_all(states):
    for index, state in enumerate(states):
        set_rng_state(state, index)


def mem_get_info(device=None):
    """The free and the total bytes of a card of 16 GiB. Allocations are not limited to that."""
    total = 16 << 30
    return total - torch.accelerator.memory_reserved(device), total
