"""What kind of thing a torch function does to a tensor, by its name."""

import functools

import torch

from shardwise._engine.lazy import DESCRIPTIONS

_KEEP_THE_LAYOUT = {
    *("detach", "detach_", "clone", "contiguous", "requires_grad_", "module_load", "share_memory_"),
    *("to", "type", "type_as", "cpu", "cuda", "xpu", "pin_memory", "record_stream"),
    *("float", "double", "half", "bfloat16", "long", "int", "bool", "byte"),
    *("zeros_like", "ones_like", "empty_like", "full_like", "result_type", "storage"),
}
_ELEMENTWISE = {"copy", "fill", "zero", "constant", "masked_fill", "invert", "truediv", "floordiv"}
_NOT_ALWAYS_ELEMENTWISE = {"max", "min", "where"}

SCALINGS = {"zero_", "mul_", "div_", "__imul__", "__itruediv__"}
SUMS = {"sum", "norm", "linalg_vector_norm", "_foreach_norm"}
RANDOM_FILLS = {
    *("normal_", "uniform_", "kaiming_uniform_", "exponential_", "random_"),
    *("rand_like", "randn_like", "randint_like"),
}


@functools.cache
def is_local(name: str) -> bool:
    """Whether it describes, copies or converts a tensor, which needs no other rank."""
    prefixes = ("is_", "new", "_has_", "_is_view", "_use_count", "_amp_", "_typed_")
    return name in DESCRIPTIONS or name in _KEEP_THE_LAYOUT or name.startswith(prefixes)


@functools.cache
def is_elementwise(name: str) -> bool:
    bare = name.removeprefix("_foreach_").strip("_")
    # Operators have reflected and in-place forms.
    names = {bare, bare[1:]} if name.startswith(("__r", "__i")) else {bare}
    if names & _ELEMENTWISE:
        return True
    for each in names - _NOT_ALWAYS_ELEMENTWISE:
        packet = getattr(torch.ops.aten, each, None) if each else None
        for overload in packet.overloads() if packet is not None else ():
            tags = getattr(packet, overload).tags
            if torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags:
                return True
    return False
