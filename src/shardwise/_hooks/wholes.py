"""Running a function on the full values of DTensors, with the effects that it has in one process.

A result is a replicated DTensor, or a plain tensor if an argument was. Either is this rank's own
value: gradients are averaged where a shard was gathered.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._engine import foreign
from shardwise._files import boxes

_SOURCE = "shardwise_source"
"""On the storage of a gathered tensor: the DTensor that it came from, for the sake of its views."""


def is_whole(tensor: Any) -> bool:
    return all(placement.is_replicate() for placement in tensor.placements)


def is_own(tensor: Any) -> bool:
    """Whether this rank has the whole value, and no gradient of it needs averaging."""
    is_parameter = tensor.is_leaf and tensor.requires_grad and torch.is_grad_enabled()
    return is_whole(tensor) and not is_parameter


def _whole(tensor: DTensor, *, values: bool) -> Tensor:
    if is_own(tensor):
        return tensor.to_local()
    if values:
        full = foreign.gather(tensor)
    else:
        full = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if not _private.is_wrapper_subclass(full):
        setattr(full.untyped_storage(), _SOURCE, tensor.detach())
    return full


def run(
    func: Callable[..., Any],
    given: tuple[Any, Any],
    targets: Sequence[Any],
    *,
    values: bool,
    dtype: torch.dtype | None,
    device: torch.device | None,
    as_plain: bool,
    with_grad: bool,
) -> Any:
    """`targets` are edited in place. Without `values`, the function only writes or draws."""
    targets = [each for each in targets if isinstance(each, DTensor)]
    if with_grad and any(map(is_view, targets)):
        raise RuntimeError(
            "A view of a sharded tensor cannot be edited in place with gradients on. "
            "Use torch.no_grad(), or the out-of-place operation."
        )
    originals: dict[int, Any] = {}
    fulls: dict[int, Tensor] = {}

    def whole(value: Any) -> Any:
        if not isinstance(value, DTensor):
            return value
        if id(value) not in fulls:
            full = _whole(value, values=values)
            full = full.to(dtype) if dtype and full.dim() and full.is_floating_point() else full
            full = full.to(device) if device else full  # Shards may be offloaded.
            full = full.clone() if with_grad and any(value is each for each in targets) else full
            fulls[id(value)], originals[id(full)] = full, value
        return fulls[id(value)]

    args, kwargs = _private.map_leaves(whole, given)
    result = func(*args, **kwargs)
    mesh = next(iter(originals.values())).device_mesh
    for target in targets:
        if with_grad:
            edited = DTensor.from_local(fulls[id(target)], mesh, run_check=False)
            target.copy_(edited.redistribute(placements=target.placements))
        elif fulls[id(target)].shape != target.shape:
            target.data = fulls[id(target)]
        else:
            write_through(fulls[id(target)])
            torch.autograd.graph.increment_version(target)

    def wrapped(value: Any) -> Any:
        if isinstance(value, numpy.ndarray):
            value.flags.writeable = False  # An edit would not reach the shards.
        if not isinstance(value, Tensor):
            return value
        if id(value) in originals and (targets or not as_plain):
            return originals[id(value)]
        if as_plain and _source_of(value) is None:
            return value
        if value.device.type != mesh.device_type or value.layout != torch.strided:
            return value
        return DTensor.from_local(value, mesh, run_check=False)

    return _private.map_leaves(wrapped, result)


def _source_of(tensor: Tensor) -> Any:
    if tensor.layout != torch.strided or _private.is_wrapper_subclass(tensor):
        return None
    return getattr(tensor.untyped_storage(), _SOURCE, None)


def is_view(tensor: DTensor) -> bool:
    return _source_of(_private.local(tensor)) is not None


def write_through(view: Tensor) -> None:
    """After an edit to a view of a gathered tensor, make it in this rank's part of the source."""
    source = _source_of(view)
    if source is None:
        return
    with _private.hidden():
        full = torch.empty(0, dtype=source.dtype, device=view.device)
        full = full.set_(view.untyped_storage())[: source.numel()].view(source.shape)
        # Only the view's own elements: the others may be out of date.
        edited = torch.zeros_like(full, dtype=torch.bool)
        edited.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(True)
        local, own = _private.local(source), _private.box_of(source)
        full, edited = (boxes.view(e, boxes.whole(source.shape), own) for e in (full, edited))
        local.copy_(torch.where(edited, full, local))
        torch.autograd.graph.increment_version(source)
