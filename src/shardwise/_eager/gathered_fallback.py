"""Running a function on the gathered values of DTensors, with the effects of one process.

A result is a replicated DTensor, or a plain tensor if an argument was. Either is this rank's own
value: gradients are averaged where a shard was gathered.
"""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._comm.mesh import is_replicated
from shardwise._eager import alone, inner_gradients, lineage_checks, views
from shardwise._eager.meshes import use_of
from shardwise._eager.operators import Kind, Operator
from shardwise._engine.runtime import Runtime
from shardwise._weights.shard_tensor import ShardTensor, marked


def refusal(op: Operator, tensors: Sequence[Tensor]) -> RuntimeError:
    return RuntimeError(
        f"{op.name} is not supported on {lineage_checks.name_of(tensors)}: each rank has only a "
        "part, so it would act on a temporary copy. Run it inside "
        "`with shardwise.gathered(module, writeback=True):`, or on `.full_tensor()`."
    )


def is_own(tensor: Any, *, with_grad: bool) -> bool:
    """Whether this rank has the full value, and no gradient of it needs averaging."""
    return is_replicated(tensor) and not (with_grad and tensor.is_leaf and tensor.requires_grad)


def _is_shared(tensor: DTensor) -> bool:
    """Whether an edit of it concerns the other ranks."""
    is_weight = lineage_checks.weight_behind(tensor) is not None
    return is_weight or views.is_view(tensor) or not is_replicated(tensor)


@dataclass
class _Operand:
    """A DTensor argument, and the plain tensor that stands in for it."""

    tensor: DTensor
    plain: Tensor
    version: int
    node: Any
    """Its `grad_fn`, which an edit replaces if autograd records it."""
    is_copy: bool
    """Whether `plain` has the tensor's exact values, in memory of its own."""


def run(op: Operator, func: Callable[..., Any], args: Any, kwargs: Any, *, with_grad: bool) -> Any:
    arguments = (*args, *kwargs.values())
    leaves, rebuild = _private.flatten((args, kwargs))
    targets = {id(each) for each in op.targets(args, kwargs)}
    plain = [each for each in leaves if isinstance(each, Tensor) and not isinstance(each, DTensor)]
    sharded = {id(each): each for each in leaves if isinstance(each, DTensor)}
    given = _gather(op, sharded, plain, targets, with_grad=with_grad)

    args, kwargs = rebuild(given[id(each)].plain if id(each) in given else each for each in leaves)
    result = func(*args, **kwargs)
    if isinstance(result, dist.Work):  # It writes the copy later.
        result.wait()
    for key, each in given.items():
        if key in targets or _private.version(each.plain) != each.version:
            _write_back(op, each, arguments, with_grad=with_grad)
        elif each.is_copy:
            # Some kernels write without saying so, as batch norm does to its statistics.
            with _private.keeping_versions([_private.local(each.tensor)]):
                views.copy_own_part(each.tensor, each.plain)
    return _wrapped(op, result, list(given.values()), plain, arguments, with_grad=with_grad)


def _gather(
    op: Operator,
    sharded: Mapping[int, DTensor],
    plain: Sequence[Tensor],
    targets: Collection[int],
    *,
    with_grad: bool,
) -> dict[int, _Operand]:
    """Each DTensor's plain values. `sharded`, `targets` and the result go by the DTensors' ids."""
    if not sharded:
        raise refusal(op, [])  # It is inside an object that we cannot search.
    for key, each in sharded.items():
        if with_grad and key in targets:
            _check_edit_with_grad(each)
    needs_values = op.kind is not Kind.RANDOM_FILL or len(sharded) > 1
    shared = [each for each in sharded.values() if not is_own(each, with_grad=with_grad)]
    lone: Collection[Runtime] = ()
    if (
        shared
        and needs_values
        and any(key in targets and _is_shared(sharded[key]) for key in sharded)
    ):
        lineage_checks.agree(op, shared)
    elif shared and needs_values:
        lone = lineage_checks.agree_to_read(op, shared, with_grad=with_grad)

    # Beside the model's outputs, weights take the dtype and the device that it computes in.
    dtype = device = None
    if not targets and not op.makes_views:
        dtypes = {
            each for use in filter(None, map(use_of, sharded.values())) for each in use.dtypes
        }
        dtype = next((each.dtype for each in plain if each.dtype in dtypes), None)
        device = next((each.device for each in plain if each.dim()), None)
    given = {}
    for key, each in sharded.items():
        full = exact = _full(each, lone, needs_values=needs_values, with_grad=with_grad)
        full = full.to(dtype) if dtype and full.dim() and full.is_floating_point() else full
        full = full.to(device) if device else full
        full = full.clone() if with_grad and key in targets else full
        is_copy = full is exact and needs_values and views.is_sharded(each)
        given[key] = _Operand(each, full, _private.version(full), full.grad_fn, is_copy)
    return given


def _wrapped(
    op: Operator,
    result: Any,
    given: Sequence[_Operand],
    plain: Sequence[Tensor],
    arguments: Any,
    *,
    with_grad: bool,
) -> Any:
    originals = {id(each): each for each in plain} | {id(e.plain): e.tensor for e in given}
    as_plain = any(each.dim() or each.requires_grad for each in plain)
    first = next((e.tensor for e in given if isinstance(e.tensor, ShardTensor)), given[0].tensor)
    lineage, numbers = lineage_checks.derived(op, arguments).value, itertools.count()
    # Noise for a loss is this rank's own. FSDP2's programs count on the weight's layout.
    is_own_noise = with_grad and (use := use_of(first)) is not None and not use.as_fsdp

    def wrapped(value: Any) -> Any:
        if isinstance(value, numpy.ndarray):
            value.flags.writeable = False  # An edit would not reach the shards.
        if not isinstance(value, Tensor) or id(value) in originals:
            return originals.get(id(value), value)
        if value.layout != torch.strided or value.device.type != first.device_mesh.device_type:
            return value
        if as_plain and views.source_of(value) is None:
            return value
        value = DTensor.from_local(value, first.device_mesh, run_check=False)
        if op.kind is Kind.RANDOM_FILL and views.is_sharded(first) and not is_own_noise:
            value = value.redistribute(placements=first.placements)
        return marked(value, lineage_checks.derived(op, (lineage, next(numbers))))

    return _private.map_leaves(wrapped, result)


def _full(
    tensor: DTensor, lone: Collection[Runtime], *, needs_values: bool, with_grad: bool
) -> Tensor:
    if is_own(tensor, with_grad=with_grad):
        # Through autograd only where needed: without it, a view can be edited and reshaped.
        needs_graph = with_grad and tensor.requires_grad
        return DTensor.to_local(tensor) if needs_graph else _private.local(tensor).detach()
    if not needs_values:
        with _private.hidden():
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if alone.is_among(tensor, lone):
        full = alone.read(tensor, with_grad=with_grad)
    else:
        full = inner_gradients.gathered_with_grad(tensor) if with_grad else views.gathered(tensor)
    if not _private.is_wrapper_subclass(full):
        views.Source(tensor, full)
    return full


def _check_edit_with_grad(tensor: DTensor) -> None:
    if tensor.is_leaf and tensor.requires_grad:
        raise RuntimeError(
            f"{lineage_checks.name_of([tensor])}: a leaf Variable that requires grad is being "
            "used in an in-place operation. Edit it under torch.no_grad()."
        )
    if views.is_view(tensor):
        raise RuntimeError(
            "A view of a sharded tensor cannot be edited in place with gradients on. "
            "Use torch.no_grad(), or the out-of-place operation."
        )


def _write_back(op: Operator, operand: _Operand, arguments: Any, *, with_grad: bool) -> None:
    target, full = operand.tensor, operand.plain
    if with_grad and full.grad_fn is not operand.node:
        _check_edit_with_grad(target)
        edited = DTensor.from_local(full, target.device_mesh, run_check=False)
        target.copy_(edited.redistribute(placements=target.placements))
        return lineage_checks.note_edit(op, [target], arguments)
    source = views.source_of(target)
    is_rearranged = full.shape != target.shape or (
        is_replicated(target) and full.stride() != _private.local(target).stride()
    )
    if is_rearranged:
        if lineage_checks.weight_behind(target) is not None:
            raise refusal(op, [target])
        return _private.rebind(
            target, DTensor.from_local(full, target.device_mesh, run_check=False)
        )
    if source is not None:
        source.write_back(op, _private.local(target), arguments)
        torch.autograd.graph.increment_version(target)
        return None
    if not is_replicated(target) or full.data_ptr() != _private.local(target).data_ptr():
        views.copy_own_part(target, full)
    return lineage_checks.note_edit(op, [target], arguments)
