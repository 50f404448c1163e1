"""The private torch APIs behind `deferred_init`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_C: Any = torch._C

negated_view: Callable[[Tensor], Tensor] = torch._neg_view


def posing_as_real(kind: Any, meta: Tensor) -> Any:
    """A meta tensor as a subclass, whose `__torch_dispatch__` is asked for its device.

    It keeps the meta device's dispatch keys, so torch refuses `real.data = tensor`, which would
    leave `real` without memory.
    """
    return Tensor._make_subclass(kind, meta, False, dispatch_device=True)


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """`torch.utils.swap_tensors`, also for a tensor that has views. Attributes stay in place."""
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    _C._swap_tensor_impl(tensor, other)


def argument_names(overload: Any) -> list[str]:
    return [each.name for each in overload._schema.arguments]


def wrap_trunc_normal(wrap: Callable[[Any], Any]) -> None:
    """`nn.init.trunc_normal_`, however it was imported."""
    nn.init._no_grad_trunc_normal_ = wrap(nn.init._no_grad_trunc_normal_)


def cpu_generator_state(key: bytes, initial_seed_of: Tensor) -> Tensor:
    """A state that depends on 8 bytes of `key`, and keeps another state's `initial_seed()`.

    A state starts with the seed, and has the Mersenne Twister's words from byte 24. Seeding uses
    only 32 bits, so the rest of the key goes into the second word.
    """
    state = torch.Generator().manual_seed(int.from_bytes(key[:4], "little")).get_state()
    state[:8] = initial_seed_of[:8]
    state[32:36] = torch.tensor(list(key[4:8]), dtype=torch.uint8, device="cpu")
    return state
