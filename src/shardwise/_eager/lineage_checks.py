"""Keeping lineages, and checking by them that all ranks run an operation on the same tensors."""

import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._comm.errors import capture_error
from shardwise._comm.mesh import is_replicated
from shardwise._comm.votes import Vote
from shardwise._eager import user_holds
from shardwise._eager.meshes import use_of
from shardwise._eager.operators import Operator, operands
from shardwise._engine.runtime import Runtime, runtime_of
from shardwise._weights import aliases
from shardwise._weights.shard_tensor import (
    Lineage,
    ShardTensor,
    describe,
    is_host_number,
    lineage_of,
)
from shardwise._weights.unit import ShardedWeight, WeightState, weight_of
from shardwise._weights.unreduced import is_unreduced

PHASE = "a computation with a sharded tensor outside the model"
_OVERWRITES = ("copy_", "_foreach_copy_")


class _Step(threading.local):
    """An optimizer's step. It enters its weights' lineages as a whole, which is much quicker."""

    is_running = False
    agreed: frozenset[object] = frozenset()
    """The runtimes whose ranks are known to be in it too."""
    _outermost: int | None = None

    def begin(self, optimizer: object) -> None:
        if not self.is_running:
            self.is_running, self._outermost = True, id(optimizer)
        self.agreed = frozenset()

    def end(self, optimizer: object) -> None:
        self.is_running &= self._outermost != id(optimizer)


step = _Step()


def weight_behind(tensor: Tensor) -> ShardedWeight | None:
    """The weight whose shard this is, or is an alias of."""
    weight = weight_of(tensor)
    if weight is None and isinstance(tensor, ShardTensor):
        reference = lineage_of(tensor).weight
        weight = None if reference is None else reference()
    return None if weight is None or weight.is_orphan else weight


def name_of(tensors: Iterable[Tensor]) -> str:
    weights = filter(None, map(weight_behind, tensors))
    return next((weight.name for weight in weights), "a sharded tensor")


def shared_lineage(tensor: Tensor) -> Lineage:
    """For an alias of the tensor."""
    lineage = lineage_of(tensor)
    if (weight := weight_of(tensor)) is not None:
        lineage.weight = weakref.ref(weight)
    return lineage


def derived(op: Operator, arguments: Sequence[Any], *, by_values: bool = False) -> Lineage:
    """For a result. One that is sharded goes `by_values`, so that its parts are known to fit."""
    if step.is_running:
        return Lineage(0)
    values = _own_values(arguments) if by_values else ()
    return Lineage(hash((op.id, *map(describe, arguments), *values)))


def _own_values(arguments: Sequence[Any]) -> list[int]:
    """Checksums of the tensors that may be this rank's own, and that `describe` does not read."""
    found = []
    for each in operands(arguments):
        if isinstance(each, DTensor):
            if not each.dim() or not is_replicated(each):
                continue
            each = _private.local(each)
        is_plain = type(each) in (Tensor, nn.Parameter) and not _private.is_transformed(each)
        if is_plain and not is_host_number(each) and not each.is_meta:
            found.append(aliases.checksum(each.detach().to_dense()))
    return found


def is_users_copy(tensor: Any) -> bool:
    """Whether it is sharded, and neither a weight nor a gradient, which may take ranks' noise."""
    if not isinstance(tensor, ShardTensor) or lineage_of(tensor).is_gradient:
        return False
    return weight_behind(tensor) is None and any(each.is_shard() for each in tensor.placements)


def end_hold(weight: ShardedWeight) -> None:
    """The shard changes, so the model must not go on with a full copy of it."""
    user_holds.reshard(weight.unit)
    if weight.state is WeightState.FULL:
        raise RuntimeError(
            f"The shard of {weight.name} was modified inside shardwise.gathered(), where the model "
            "has a copy of it. Read the weight from its module inside the block, and edit that."
        )


def note_edit(
    op: Operator,
    targets: Sequence[Tensor],
    arguments: Sequence[Any],
    *,
    is_through_view: bool = False,
) -> None:
    """After a write to the targets' own parts."""
    torch.autograd.graph.increment_version(targets)
    if step.is_running:
        return
    change = derived(op, arguments, by_values=any(map(is_users_copy, targets))).value
    is_overwrite, units = op.name in _OVERWRITES and not is_through_view, set()
    for target in targets:
        # Each rank may scale its own share of a gradient as it likes.
        if isinstance(target, ShardTensor) and not is_unreduced(target):
            lineage_of(target).note(change)
        if (weight := weight_behind(target)) is not None:
            units.add(weight.unit)
            end_hold(weight)
            if is_overwrite:
                weight.drift = None
    for unit in units:
        runtime_of(unit).invalidate(unit)


@contextlib.contextmanager
def in_turn(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Around collectives on these tensors, so that no other thread's come in between."""
    with contextlib.ExitStack() as stack:
        for runtime in _runtimes_of(tensors):
            stack.enter_context(runtime.comm.thread.held())
        yield


def _runtimes_of(tensors: Sequence[Tensor]) -> Iterable[Runtime]:
    return dict.fromkeys(use.runtime for use in map(use_of, tensors) if use is not None)


def agree(
    op: Operator, tensors: Sequence[Tensor], *settings: Any, also_in_join: bool = True
) -> None:
    """Before a collective on these tensors: check that all ranks are here, with the same ones.

    Inside a pass there can be no check, since the ranks follow its schedule at their own pace.
    """
    for runtime in _runtimes_of(tensors):
        with runtime.comm.thread.held():
            passes, in_backward = runtime.passes, _private.current_task() != _private.NO_TASK
            if passes.current is not None or (step.is_running and runtime in step.agreed):
                continue
            if passes.agreements.in_join and (in_backward or not also_in_join):
                continue
            mark = _fingerprint(op, tensors, settings)
            vote = Vote({"least operation": (mark, op.name, name_of(tensors))}, {})
            vote.lowest["most operation"] = (-mark, *vote.lowest["least operation"][1:])
            verdict = passes.agree_on(PHASE, vote, checks_drift=False).lowest
        if verdict["least operation"][0] != -verdict["most operation"][0]:
            raise RuntimeError(
                _different(verdict["least operation"][1:], verdict["most operation"][1:])
            )
        if step.is_running:
            step.agreed |= {runtime}


def agree_to_read(
    op: Operator,
    tensors: Sequence[Tensor],
    *settings: Any,
    with_grad: bool = False,
    also_in_join: bool = True,
) -> set[Runtime]:
    """As `agree`, for an operation that changes no sharded tensor, and that one rank may run alone.

    Returns the runtimes on whose tensors this rank is alone. See `alone.py`.
    """
    alone, runtimes = set[Runtime](), list(_runtimes_of(tensors))
    if step.is_running or not all(each.allows_lone_reads for each in runtimes):
        agree(op, tensors, *settings, also_in_join=also_in_join)
        return alone
    for runtime in runtimes:
        if (refusal := capture_error(runtime.comm.device, PHASE)) is not None:
            raise refusal
        with runtime.comm.thread.held():
            mark = _fingerprint(op, tensors, (*settings, with_grad))
            if not runtime.lone.all_read(mark, is_patient=with_grad):
                alone.add(runtime)
    return alone


def _fingerprint(op: Operator, tensors: Sequence[Tensor], settings: Any) -> int:
    own = [(describe(each), *each.shape, each.dtype.itemsize) for each in tensors]
    return hash((op.id, describe(settings), *own))


def _different(one: tuple[str, str], other: tuple[str, str]) -> str:
    what = f"{one[0]} of {one[1]} on one rank, and {other[0]} of {other[1]} on another"
    if one == other:
        what = f"{one[0]} of {one[1]}, which they have chosen, computed or edited differently"
    return (
        f"The ranks went different ways: they ask for {what}. Each rank holds only a part of a "
        "sharded tensor, so all must run the same operations on the same tensors, with the same "
        "numbers. For work that differs between ranks, use shardwise.gathered()."
    )
