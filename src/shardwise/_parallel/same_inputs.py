"""The ranks along a tensor or context axis compute one batch together, so they must start alike."""

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

from shardwise import _generators, _private
from shardwise._comm.communicator import Axis
from shardwise._comm.mesh import ParallelMesh
from shardwise._comm.votes import Vote
from shardwise._weights.aliases import sample

_SAMPLES = 64


def align(
    mesh: ParallelMesh,
    axis: Axis,
    name: str,
    batch: Iterable[Tensor] | None,
    *,
    by_values: bool = True,
) -> None:
    """Give all ranks the first one's random generators, and compare their `batch`es.

    Comparing `by_values` waits for the device. Comparing only shapes does not.
    """
    with _private.hidden():
        own = [*_generators.defaults(mesh.comm.device), *_generators.OUTSIDE_TORCH]
        vote = Vote({"state": (axis.rank, [each.get() for each in own])}, {})
        for index, value in enumerate(() if batch is None else _fingerprint(batch, by_values)):
            vote.lowest.update({(index, 1): value, (index, -1): -value})
        verdict = axis.control.agree(vote, f"the others along the {name} axis").lowest
        for generator, first in zip(own, verdict.pop("state")[1], strict=True):
            generator.set(first)
    spans = [(low, -verdict[key[0], -1]) for key, low in verdict.items() if key[1] == 1]
    if any(
        high - low > (0.01 * max(abs(low), 1) if type(low) is float else 0) for low, high in spans
    ):
        raise ValueError(
            f"The ranks {axis.members} compute one batch together along the {name} axis, and "
            "were given different ones. With shardwise.mesh, give each rank the data of the index "
            "dist.get_rank() // (context * tensor)."
        )


def _fingerprint(tensors: Iterable[Tensor], by_values: bool) -> list[float]:
    """Floating-point values may differ in their last bits, if another model has made them."""
    exact, samples = 0, list[float]()
    for each in tensors:
        if type(each) is not Tensor or each.is_meta or each.layout != torch.strided:
            continue
        exact = zlib.crc32(repr(each.shape).encode(), exact)
        if not by_values:
            continue
        flat = each.reshape(-1)
        if each.is_floating_point():
            samples += sample(flat, _SAMPLES).float().nan_to_num().tolist()
        elif not each.is_complex():
            exact = zlib.crc32(flat.cpu().numpy().tobytes(), exact)
    return [exact, *samples]
