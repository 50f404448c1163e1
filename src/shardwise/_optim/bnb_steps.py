"""Running the optimizers of bitsandbytes on each rank's own shards, without communication.

Their `step` calls three methods for each parameter. We give those a plain tensor in its place.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shardwise import _private
from shardwise._eager import assignment
from shardwise._files.boxes import Box
from shardwise._files.stored import Stored
from shardwise._optim import bnb_state
from shardwise._patching import attributes
from shardwise._weights.unit import ShardedWeight, weight_of

_METHODS = ("step", "init_state", "update_step")


def is_elementwise(optimizer: Optimizer) -> bool:
    """Whether it is one of bitsandbytes', and needs nothing of other shards, as LAMB would."""
    modules = (getattr(getattr(type(optimizer), each, None), "__module__", "") for each in _METHODS)
    is_theirs = all(str(each).startswith("bitsandbytes.") for each in modules)
    return is_theirs and not _needs_whole(vars(getattr(optimizer, "args", object)))


def _needs_whole(config: Any) -> bool:
    """The last two are settings of older releases."""
    takes_norms = config.get("max_unorm", 0) > 0 or config.get("percentile_clipping", 100) < 100
    return takes_norms or not config.get("block_wise", True)


def refuse_projecting(optimizer: Optimizer) -> None:
    """GaLore's 8-bit AdamW gives each weight another shape for a while, which would replace it."""
    if not any(each.__module__.startswith("bitsandbytes.") for each in type(optimizer).__mro__):
        return
    projected = (each for each in optimizer.param_groups if "update_proj_gap" in each)
    if not is_elementwise(optimizer) and any(weight_of(p) for g in projected for p in g["params"]):
        raise ValueError(
            "GaLore in 8 bits reshapes each weight during its step, which a sharded weight does "
            "not allow. Use GaLoreAdamW or GaLoreAdafactor."
        )


def install(optimizer: Optimizer) -> None:
    if "update_step" not in vars(optimizer):
        reference = weakref.ref(optimizer)
        vars(optimizer).update(
            init_state=functools.partial(_init, reference),
            prefetch_state=functools.partial(_prefetch, reference),
            update_step=functools.partial(_update, reference),
        )


def shard_state(state: dict[str, Any], weight: ShardedWeight) -> None:
    """State from before sharding, or from `load_state_dict`."""
    for each in state.values():
        assignment.check_owner(each)
    with _private.hidden():
        if bnb_state.is_at_rest(state, weight.shard):
            return
        saved = bnb_state.as_stored(state, weight.name)
        new = bnb_state.converted(saved, weight.shard, weight.name, _read)()
    state.clear()
    state.update(new)


def _read(stored: Stored, box: Box, out: Tensor) -> None:
    if out.numel():
        stored.read(box, out)


@contextlib.contextmanager
def _own_part(optimizer: Any, weight: ShardedWeight) -> Iterator[Tensor]:
    """This rank's part of a weight, for which the optimizer has its part of the state."""
    with _private.hidden():
        part = weight.local.detach()
        optimizer.state[part] = bnb_state.for_kernels(optimizer.state[weight.shard], weight.shard)
        try:
            yield part
        finally:
            del optimizer.state[part]


def _init(reference: Any, group: Any, parameter: Tensor, *position: int) -> None:
    optimizer, weight = reference(), weight_of(parameter)
    init_state = type(optimizer).init_state
    if weight is None:
        return init_state(optimizer, group, parameter, *position)
    config = optimizer.get_config(*position, group)
    # The whole weight's size decides between 8 and 32 bits, as in one process.
    config["min_8bit_size"] = math.inf if parameter.numel() < config["min_8bit_size"] else 0
    with _own_part(optimizer, weight) as part, attributes(optimizer, get_config=lambda *_: config):
        init_state(optimizer, group, part, *position)
        optimizer.state[parameter].update(bnb_state.at_rest(optimizer.state[part], weight.shard))
    return None


def _prefetch(reference: Any, parameter: Tensor) -> None:
    """`_update` does it for a shard."""
    if weight_of(parameter) is None:
        type(reference()).prefetch_state(reference(), parameter)


def _update(reference: Any, group: Any, parameter: Tensor, *position: int) -> None:
    optimizer, weight = reference(), weight_of(parameter)
    kind, grad = type(optimizer), parameter.grad
    if weight is None:
        return kind.update_step(optimizer, group, parameter, *position)
    if _needs_whole(optimizer.get_config(*position, group)):
        raise ValueError(
            f"The settings of {weight.name} are overridden so that its step needs the whole "
            "weight, as with max_unorm. Give it an optimizer of its own that has those settings."
        )
    if getattr(grad, "placements", None) != weight.shard.placements:
        raise RuntimeError(
            f"The gradient of {weight.name} is not sharded as the weight is. Edit it in place."
        )
    with _own_part(optimizer, weight) as part:
        local = optimizer.state[part]
        if not part.numel():
            local["step"] += 1
        else:
            # The kernels take addresses, so they get contiguous copies of what is not.
            views = {k: v for k, v in local.items() if isinstance(v, Tensor)}
            local.update({key: each.contiguous() for key, each in views.items()})
            part.grad = _private.local(grad).detach()
            kind.prefetch_state(optimizer, part)
            kind.update_step(optimizer, group, part, *position)
            for view, written in [(weight.local, part), *((v, local[k]) for k, v in views.items())]:
                if view.data_ptr() != written.data_ptr():
                    view.copy_(written)
        optimizer.state[parameter]["step"] = local["step"]
    return None
