"""Sums and norms, for which the ranks exchange their parts' results and not the parts."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._comm.mesh import is_partial
from shardwise._eager import alone, lineage_checks, views
from shardwise._eager.operators import Operator, operands
from shardwise._weights import dtensors
from shardwise._weights.shard_tensor import marked


def of_parts(
    op: Operator, func: Callable[..., Any], args: Any, kwargs: Any, *, with_grad: bool
) -> Any:
    """`NotImplemented` for a call that DTensor's own rules could get wrong."""
    tensors = operands((*args, *kwargs.values()))
    if not _has_plain_order(op, args, kwargs) or kwargs.get("out") is not None:
        return NotImplemented
    if op.takes_lists and not with_grad:
        return _of_list(op, func, args, kwargs)
    if op.takes_lists or len(tensors) > 1 or not views.is_sharded(tensors[0]):
        return NotImplemented
    if not tensors[0].is_floating_point():
        return NotImplemented
    # On torch 2.14 a norm that records a graph communicates, so the ranks agree before that.
    try:
        with torch.no_grad():
            result = func(*args, **kwargs)
    except NotImplementedError:
        return NotImplemented
    settings = (*args[1:], *kwargs.values())
    if is_partial(result) and lineage_checks.agree_to_read(
        op, tensors, *settings, with_grad=with_grad
    ):
        full = alone.read(tensors[0], with_grad=with_grad)
        given = _private.map_leaves(
            lambda each: full if each is tensors[0] else each, (args, kwargs)
        )
        result = DTensor.from_local(
            func(*given[0], **given[1]), result.device_mesh, run_check=False
        )
        return marked(result, lineage_checks.derived(op, (*args, *kwargs.values())))
    result = func(*args, **kwargs) if with_grad else result
    if is_partial(result):
        marked(result, lineage_checks.derived(op, (*args, *kwargs.values())))
        full = views.gathered_with_grad(result).to(result.dtype)
        result = DTensor.from_local(full, result.device_mesh, run_check=False)
    return marked(result, lineage_checks.derived(op, (*args, *kwargs.values())))


def _has_plain_order(op: Operator, args: Any, kwargs: Any) -> bool:
    """Not a singular value, a count, or a maximum, of which an empty part has none."""
    if op.name == "sum":
        return True
    order = kwargs.get("p", kwargs.get("ord", args[1] if len(args) > 1 else 2))
    return order in ("fro", None) or (isinstance(order, (int, float)) and 1 <= order < torch.inf)


def _of_list(op: Operator, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """One exchange for all the tensors that share a mesh, placements and a dtype."""
    tensors, groups = args[0], dict[Any, list[int]]()
    for index, each in enumerate(tensors):
        is_part = views.is_sharded(each) and each.is_floating_point()
        key = (each.device_mesh, each.placements, each.dtype) if is_part else None
        groups.setdefault(key, []).append(index)
    lone = lineage_checks.agree_to_read(
        op, [each for each in tensors if isinstance(each, DTensor)], *args[1:]
    )
    results: list[Any] = [None] * len(tensors)
    for key, indices in groups.items():
        group = [tensors[index] for index in indices]
        if key is None or alone.is_among(group[0], lone):
            norms = [func([views.gathered(each, lone)], *args[1:], **kwargs)[0] for each in group]
        else:
            parts = func(group, *args[1:], **kwargs)
            norms = dtensors.full_tensor(torch.stack(parts)).to(parts[0].dtype).unbind()  # type: ignore[assignment]
        for index, each, norm in zip(indices, group, norms, strict=True):
            if isinstance(each, DTensor):
                norm = DTensor.from_local(norm, each.device_mesh, run_check=False)
            results[index] = marked(norm, lineage_checks.derived(op, (each, *args[1:])))
    return tuple(results)
