"""`full_state_dict`."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise._api.lookup import runtimes_of, weights_under
from shardwise._eager import user_holds
from shardwise._engine.runtime import runtime_of
from shardwise._setup.same_model import same_weights
from shardwise._weights.unit import WeightState, weight_of


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The state dict as plain CPU tensors on rank 0, and `{}` on the others.

        state = shardwise.full_state_dict(model)    # on every rank
        if state:
            torch.save(state, "model.pt")

    A device holds one full weight at a time. Tied weights stay one tensor.
    """
    weights = weights_under(model, "full_state_dict")
    for weight in weights:
        if weight.state is WeightState.UNSHARDED and weight.is_edited():
            user_holds.reshard(weight.unit)
    runtimes = runtimes_of(weight.unit for weight in weights)
    for runtime in runtimes:
        same_weights(runtime, "full_state_dict()", (w for w in weights if runtime_of(w) is runtime))
    widest = max((runtime.comm for runtime in runtimes), key=lambda comm: comm.ranks, default=None)
    is_first = widest is None or widest.rank == 0
    state = model.state_dict(keep_vars=True)
    unsharded = {id(w.unsharded_param): w for w in weights if w.state is WeightState.UNSHARDED}
    done: dict[int, Tensor | None] = {}
    result = type(state)()
    vars(result).update(vars(state))
    for key, value in state.items():
        if isinstance(value, Tensor) and id(value) not in done:
            if (own := weight_of(value) or unsharded.get(id(value))) is not None:
                full = user_holds.full_weight(own)
            else:
                full = value.detach()
                full = full.full_tensor() if isinstance(full, DTensor) else full
            done[id(value)] = full.to("cpu", copy=True) if is_first else None
        result[key] = done.get(id(value), value)
    return result if is_first else {}
