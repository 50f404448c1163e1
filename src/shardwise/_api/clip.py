"""`clip_grad_norm_`."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._api.lookup import catch_up, runtimes_of
from shardwise._api.stages import as_module, pipeline_of
from shardwise._comm.communicator import Communicator
from shardwise._comm.mesh import is_copy
from shardwise._comm.votes import Vote
from shardwise._eager.user_holds import GatheredParameter, own_grad
from shardwise._hooks import pipelines
from shardwise._weights.shard_tensor import ShardTensor, describe
from shardwise._weights.unit import units_of, weights_of_all
from shardwise._weights.unsharded import at_rest

_PHASE = "clip_grad_norm_()"


@_private.opaque
def clip_grad_norm_(
    model: nn.Module | Tensor | Iterable[Tensor] | Sequence[nn.Module],
    max_norm: float,
    norm_type: float = 2.0,
) -> Tensor:
    """Scale gradients down to a global norm of at most `max_norm`. Every rank calls this.

        norm = shardwise.clip_grad_norm_(model, 1.0)

    Takes a model or parameters, sharded or not. Returns the norm before clipping as a plain
    tensor, the same on all ranks, and does not wait for the device. In a pipeline it takes this
    rank's stage, or a list of its stages, and the norm is that of all stages.
    """
    order = float(norm_type)
    if not order > 0:
        raise ValueError(f"norm_type={norm_type!r} is not supported. Use a positive number or inf.")
    model = as_module(model)
    if isinstance(model, nn.Module):
        catch_up(model)
    given: Any = (
        model.parameters()
        if isinstance(model, nn.Module)
        else [model]
        if isinstance(model, Tensor)
        else model
    )
    shards = [each if type(each) is ShardTensor else _shard_behind(each) for each in given]
    parameters = list({id(each): each for each in shards}.values())
    weights = weights_of_all(parameters)
    units = units_of(weights)
    runtimes = runtimes_of(units)
    # A frozen stage may pass no parameter at all, and the other stages still wait for its norm.
    pipeline = pipeline_of(units if parameters else pipelines.units_in_stages(), searches=False)
    for runtime in runtimes:
        gradients = runtime.passes.gradients
        waiting = bool(gradients.units_with_unreduced() or gradients.with_replica_gradient())
        ids = tuple([each.id for each in weights if each and each.mesh.comm is runtime.comm])
        asked = hash((describe([max_norm, order]), ids))
        vote = Vote({}, {"waiting": waiting}).compare("clip", asked)
        verdict = runtime.passes.agree_on(_PHASE, vote)
        if verdict.differs("clip"):
            raise RuntimeError(
                f"The ranks called {_PHASE} with different parameters, max_norm or norm_type. "
                "Each scales only its part of a gradient, so pass the same on all."
            )
        if verdict.union["waiting"]:
            runtime.passes.flush(_PHASE)

    with _private.hidden():
        sharded: dict[Communicator, list[Tensor]] = {runtime.comm: [] for runtime in runtimes}
        full, every = [], []
        layouts: dict[tuple[Any, int], tuple[bool, bool]] = {}
        for parameter, weight in zip(parameters, weights, strict=True):
            grad = parameter.grad
            if grad is None:
                continue
            if not isinstance(grad, DTensor):  # The user may have assigned a full gradient.
                every.append(grad)
                full.append(grad)
                continue
            every.append(_private.local(grad))
            if (key := (grad.placements, id(grad.device_mesh))) not in layouts:
                layouts[key] = any(each.is_shard() for each in grad.placements), is_copy(grad)
            is_sharded, is_repeated = layouts[key]
            if weight is None:
                full.append(torch.linalg.vector_norm(grad, order).full_tensor())  # type: ignore[attr-defined]
            elif not is_sharded:
                full.append(every[-1])
            elif not is_repeated:
                sharded[weight.mesh.comm].append(every[-1])
        wide = not {each.dtype for each in parameters}.isdisjoint((torch.float64, torch.complex128))
        device = runtimes[0].comm.device if runtimes else every[0].device if every else "cpu"
        zero = torch.zeros((), dtype=torch.float64 if wide else torch.float32, device=device)
        total = _norm(full, order, zero)
        for comm, grads in sharded.items():
            # Gathered, not reduced: a maximum over ranks may drop a NaN.
            own = torch.stack([total, _norm(grads, order, zero)])
            mesh = next(unit.mesh for unit in units if unit.mesh.comm is comm)
            norms = mesh.stacked(own, "the norm of the gradients")
            # Full tensors count once, as the first rank has them.
            total = torch.linalg.vector_norm(torch.cat([norms[0, :1], norms[:, 1]]), order)
        if pipeline is not None:
            pipeline.runtime.passes.agree_on(_PHASE)
            of_stages = pipeline.axis.stacked(total.double(), "the norms of the other stages")
            total = torch.linalg.vector_norm(of_stages, order).to(total.dtype)
        factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
        for place in {each.device for each in every}:
            _private.scale_all([each for each in every if each.device == place], factor.to(place))
    for runtime in runtimes:
        runtime.lone.holdings.note_write()
    return total


def _shard_behind(parameter: Tensor) -> Tensor:
    if not isinstance(parameter, GatheredParameter):
        return at_rest(parameter)
    if own_grad(parameter) is not None:
        raise RuntimeError(
            f"{parameter.weight.name} has a gradient from inside shardwise.gathered(), which is "
            "averaged over the ranks only on leaving. Clip after that."
        )
    return parameter.weight.shard


def _norm(tensors: Sequence[Tensor], order: float, zero: Tensor) -> Tensor:
    norms = [zero]
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for each in tensors:
        if each.numel():
            groups.setdefault((each.device, each.dtype), []).append(each)
    for (_, dtype), group in groups.items():
        each_norm = _private.norm_all(group, order, dtype=torch.promote_types(dtype, torch.float32))
        norms.append(torch.linalg.vector_norm(torch.stack(each_norm), order).to(zero))
    return torch.linalg.vector_norm(torch.stack(norms), order)
