"""The part of a tensor that this rank holds."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from shardwise import _private
from shardwise._comm.mesh import is_copy, is_partial
from shardwise._files import boxes
from shardwise._files.boxes import Box
from shardwise._weights.unsharded import at_rest


class Part(NamedTuple):
    local: Tensor
    box: Box
    is_copy: bool
    """Whether an earlier rank of the mesh holds the same."""


def part_of(tensor: Tensor) -> Part:
    with _private.hidden():
        if not isinstance(tensor, DTensor):
            return Part(tensor.detach(), boxes.full(tensor.shape), False)
        return Part(_private.local(tensor).detach(), _private.box_of(tensor), is_copy(tensor))


def settled(tensor: Tensor) -> Tensor:
    """Without sums that are still to be made. All ranks of its mesh call this."""
    if not isinstance(tensor, DTensor) or not is_partial(tensor):
        return tensor
    placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
    with _private.hidden():
        return tensor.redistribute(placements=placements)


def off_xla(tensor: Tensor) -> Tensor:
    """In one copy, since each slice there would be compiled. All hosts call this together."""
    return tensor.detach().cpu() if tensor.device.type == "xla" else tensor


def first_rank_of(tensor: DTensor) -> int:
    with _private.hidden():
        return int(tensor.device_mesh.mesh.flatten()[0])


def on_host(local: Tensor) -> Tensor:
    """A plain, contiguous copy.

    It is not pinned: torch rounds pinned memory up to a power of two, and never gives it back.
    """
    with _private.hidden():
        return torch.empty(local.shape, dtype=local.dtype, device="cpu").copy_(off_xla(local))


def check_values(tensor: Tensor, name: str, phase: str) -> None:
    if nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name} is lazy and has no shape yet. Run one forward before {phase}.")
    if tensor.is_meta:
        raise ValueError(
            f"{name} is on the meta device. Call shardwise.shard(model), or "
            f"model.to_empty(device=...), before {phase}."
        )
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise ValueError(f"{name} is sparse, quantized or nested, which {phase} does not support.")


def plain_name(name: str) -> str:
    """As it would be if no module were compiled."""
    return name.replace(f"{_private.COMPILED}.", "")


def buffer_names(module: nn.Module) -> set[str]:
    """Of all in its state dict that is no parameter, which an export's dtype leaves alone."""
    buffers = {id(each) for each in module.buffers()}
    return {
        plain_name(name)
        for name, each in module.state_dict(keep_vars=True).items()
        if id(each) in buffers or name.endswith(_private.EXTRA_STATE)
    }


def state_of(module: nn.Module) -> dict[str, object]:
    """Its state dict, in which tied weights are one object."""
    return {name: at_rest(each) for name, each in module.state_dict(keep_vars=True).items()}
