"""Reads that one rank makes alone, and what every operation on a shard does to allow them."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._comm.mesh import is_replicated
from shardwise._eager import lineage_checks, recipes
from shardwise._eager.meshes import use_of
from shardwise._eager.operators import LOCAL_KINDS, Operator, operands
from shardwise._eager.recipes import Operand, Replay
from shardwise._engine import lone_call
from shardwise._engine.lone_ranks import EDIT_GRADIENTS, EDIT_OTHER, EDIT_WEIGHTS
from shardwise._engine.runtime import Runtime
from shardwise._weights.holdings import Part
from shardwise._weights.shard_tensor import ShardTensor, lineage_of
from shardwise._weights.unit import weight_of

# Reading


def is_among(tensor: Tensor, alone: Collection[Runtime]) -> bool:
    """For what `lineage_checks.agree_to_read` returns."""
    return bool(alone) and (use := use_of(tensor)) is not None and use.runtime in alone


def read_to_host(tensor: Tensor) -> Tensor:
    """The full values, as a plain tensor. No other rank need call this."""
    use = use_of(tensor)
    assert use is not None
    lone = use.runtime.lone
    operand, replay = Operand.of(tensor, lone.holdings), Replay(lone.holdings)

    def request() -> list[Part]:
        if not replay.add(operand):
            raise RuntimeError(
                "This rank reads a sharded tensor alone, but what it was computed from has changed "
                "since, or cannot be told from another tensor. Read it on every rank, or take "
                "`.full_tensor()` of it when you make it."
            )
        return list(replay.parts.values())

    with use.runtime.comm.thread.held(), _private.hidden():
        values = lone.read(request)
        return replay.compute(operand, dict(zip(replay.parts, values, strict=True))).contiguous()


def read(tensor: Tensor, *, with_grad: bool = False) -> Tensor:
    """As `read_to_host`, on the tensor's own device."""
    with _private.hidden():
        full = read_to_host(tensor).to(tensor.device)
    if with_grad and tensor.requires_grad:
        with _private.no_torch_function():
            return _NoBackward.apply(tensor, [full], lineage_checks.name_of([tensor]))
    return full


def is_copied_alone(op: Operator, tensor: Tensor) -> bool:
    """For a copy of `weight.detach()`. One that no other rank makes must have the full values."""
    use, is_alias = use_of(tensor), weight_of(tensor) is None and not tensor.requires_grad
    if use is None or not is_alias or lineage_checks.weight_behind(tensor) is None:
        return False
    if tensor.is_meta or lineage_checks.step.is_running or not _can_agree(use.runtime):
        return False
    is_shard = not (use.as_fsdp or _private.is_wrapper_subclass(_private.local(tensor)))
    return is_shard and bool(lineage_checks.agree_to_read(op, [tensor], with_grad=True))


class _NoBackward(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, full: list[Tensor], name: str) -> Tensor:
        ctx.what = name
        return full[0]

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:  # type: ignore[override]
        raise RuntimeError(
            f"The ranks went different ways: this one computed with {ctx.what} alone, outside the "
            "model, or with other numbers, so the others cannot average that gradient. Compute the "
            "same on every rank, equally often, or detach it. For numbers or loops of one rank's "
            "own, start from `.full_tensor()`."
        )


# Editing


def before_edit(
    runtime: Runtime, kind: str, name: str, operation: str, target: int | None = None
) -> None:
    """Inside the model, a backward or `join`, ranks go at their own pace, and cannot agree."""
    lone, thread = runtime.lone, runtime.comm.thread
    if kind == EDIT_WEIGHTS and runtime.is_calling_alone:
        lone_call.refuse(f"makes {name}")
    is_in_run = target is None and (kind, operation) in lone.runs
    if not is_in_run and _can_agree(runtime) and lone.starts_run(kind, operation, target):
        with thread.held():
            lone.before_edit(kind, name)
    lone.holdings.writes += 1


def _can_agree(runtime: Runtime) -> bool:
    thread = runtime.comm.thread
    is_idle = not runtime.calls and _private.current_task() == _private.NO_TASK
    return is_idle and runtime.allows_lone_reads and not (thread.is_guest or thread.is_other)


def before_writing(targets: Sequence[Tensor], operation: str) -> None:
    for target in targets:
        if (use := use_of(target)) is not None and not target.is_meta:
            if (weight := lineage_checks.weight_behind(target)) is not None:
                name = f"an edit of {weight.name}"
                before_edit(use.runtime, EDIT_WEIGHTS, name, operation, weight.id)
            elif lineage_of(target).is_gradient:
                before_edit(use.runtime, EDIT_GRADIENTS, "an edit of a gradient", operation)
            elif not is_replicated(target):
                before_edit(use.runtime, EDIT_OTHER, "an edit of a sharded tensor", operation)


def recorded(
    run: Callable[..., Any],
    op: Operator,
    func: Any,
    args: Any,
    kwargs: Any,
    targets: Sequence[Tensor],
) -> Any:
    """Run an operation outside an optimizer's step, and note how its results were made."""
    first = next(
        (e for e in operands((*args, *kwargs.values())) if isinstance(e, ShardTensor)), None
    )
    use = use_of(first)
    if first is None or use is None or not use.runtime.lone.is_active:
        return run(op, func, args, kwargs)
    holdings, lineage, recipe = use.runtime.lone.holdings, lineage_of(first), None
    is_local = op.kind in LOCAL_KINDS and "out" not in kwargs
    if is_local and not op.takes_lists and use.runtime.passes.current is None:
        with torch.no_grad():
            recipe = recipes.begin(func, args, kwargs, holdings)
    before, result = lineage.value, run(op, func, args, kwargs)
    for each in operands([result, *targets]):
        if isinstance(each, DTensor):
            own = lineage_of(each)
            if (own is not lineage or own.value != before) and not lineage_checks.weight_behind(
                each
            ):
                if own.born not in (None, holdings.epoch):
                    holdings.kept[id(own)] = each
                own.born = holdings.epoch
                own.recipe = recipe._replace(value=own.value) if recipe and each is result else None
    holdings.note_write()
    return result
