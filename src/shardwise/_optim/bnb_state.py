"""One parameter's state in an optimizer of bitsandbytes, as it rests and as its kernels see it.

At rest the moments are DTensors. A sharded weight's scales have keys of their own, so that
bitsandbytes cannot mistake them for those of a whole weight.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._files import boxes
from shardwise._files.boxes import Box
from shardwise._files.checks import MismatchError
from shardwise._files.stored import InMemoryTensor, Stored
from shardwise._optim import block_scales
from shardwise._optim.block_scales import Cuts
from shardwise._weights.shard_tensor import marked

State = dict[str, Any]

MOMENTS = ("state1", "state2")
_SCALES = {"absmax1": "shard_absmax1", "absmax2": "shard_absmax2"}
_DIMS = "shard_dims"
"""The key of `Cuts.dims`. It also tells `load` that moments of zero are not lost ones."""


def at_rest(local: State, shard: DTensor) -> State:
    state = {key: each for key, each in local.items() if key not in _SCALES}
    for key in MOMENTS:
        if key in local:
            state[key] = marked(_laid_out(local[key], shard))
    for key, own_key in _SCALES.items():
        if key in local:
            state[own_key] = marked(block_scales.sharded(local[key], shard))
    if state.keys() & MOMENTS:
        state[_DIMS] = list(Cuts.of(shard).dims)
    return state


def _laid_out(moment: Tensor, shard: DTensor) -> DTensor:
    if moment.dim() == shard.dim():
        return _private.like(shard, moment)
    placements = _private.one_dim_later(shard.placements)
    return _private.dtensor(moment, shard.device_mesh, placements, (len(moment), *shard.shape))


def for_kernels(state: State, shard: DTensor) -> State:
    """Views of this rank's parts."""
    local = {key: _private.local(each) if key in MOMENTS else each for key, each in state.items()}
    blocks = -(-_private.local(shard).numel() // block_scales.BLOCK)
    for key, own_key in _SCALES.items():
        if own_key in state:
            local[key] = block_scales.own(local.pop(own_key), Cuts.of(shard), blocks)
    return local


def is_at_rest(state: State, shard: DTensor) -> bool:
    """It is not if it is from before sharding, or from `load_state_dict`."""
    if _SCALES.keys() & state.keys():
        return False
    for key in state.keys() & MOMENTS:
        own = getattr(state[key], "placements", None)
        if own not in (shard.placements, _private.one_dim_later(shard.placements)):
            return False
        if state[key].device_mesh != shard.device_mesh:
            return False
    cuts, scales = Cuts.of(shard), [state[key] for key in _SCALES.values() if key in state]
    return all(
        isinstance(each, DTensor)
        and (tuple(state[_DIMS]), each.shape[: len(cuts.dims)]) == (cuts.dims, cuts.counts)
        for each in scales
    )


def as_stored(state: State, name: str) -> State:
    """A state in memory whose tensors are whole, in the form that `converted` takes."""
    found = dict(state)
    for key, each in state.items():
        if isinstance(each, DTensor) and _private.cut_order(each.placements):
            raise RuntimeError(
                f"The optimizer's state of {name} is sharded otherwise than the weight. Save it "
                "with shardwise.save, and restore it with shardwise.load."
            )
        if isinstance(each, Tensor):
            found[key] = InMemoryTensor(_private.local_or_self(each))
    return found


def converted(
    saved: State, parameter: Tensor, name: str, read: Callable[[Stored, Box, Tensor], object]
) -> Callable[[], State]:
    """Lay a state out for `parameter`. Call the result once the reads of moments are done."""
    box, device = boxes.full(parameter.shape), parameter.device
    if isinstance(parameter, DTensor):
        box = _private.box_of(parameter)
    scales = {*_SCALES, *_SCALES.values(), _DIMS}
    local, runs = {}, {}
    for key, each in saved.items():
        if key in MOMENTS:
            stacked = len(each.shape) - parameter.dim()
            if stacked not in (0, 1) or tuple(each.shape[stacked:]) != parameter.shape:
                raise _mismatch(key, each, name, parameter)
            part = (*each.box[:stacked], *box)
            local[key] = torch.empty(boxes.shape_of(part), dtype=each.dtype, device=device)
            read(each, part, local[key])
        elif key not in scales:
            local[key] = each.get().to(device) if isinstance(each, Stored) else each
    for moment, (key, own_key) in zip(MOMENTS, _SCALES.items(), strict=True):
        if (stored := saved.get(own_key, saved.get(key))) is not None:
            dims = tuple(saved.get(_DIMS, ()))
            cuts = Cuts(tuple(parameter.shape), tuple(stored.shape[: len(dims)]), dims)
            if not block_scales.fits(stored, cuts, saved[moment].shape):
                raise _mismatch(key, stored, name, parameter)
            runs[moment, key] = block_scales.read(stored, cuts, box)

    def finish() -> State:
        with _private.hidden():
            for (moment, key), each in runs.items():
                qmap = local[moment.replace("state", "qmap")]
                local[key] = block_scales.reblock(local[moment], box, each, qmap)
            return at_rest(local, parameter) if isinstance(parameter, DTensor) else local

    return finish


def _mismatch(key: str, stored: Stored, name: str, parameter: Tensor) -> MismatchError:
    return MismatchError(
        f"The optimizer's state has {key} of shape {list(stored.shape)} for {name}, whose shape is "
        f"{list(parameter.shape)}. Build both as they were when saved."
    )
