"""`no_sync`, `join` and `gathered`."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from shardwise import _private
from shardwise._api.lookup import runtimes_of, sharded_units, weights_under
from shardwise._engine import lending
from shardwise._engine.runtime import Runtime
from shardwise._engine.stand_in import own_grad
from shardwise._modules import late_parameters
from shardwise._parallel.tensor import group
from shardwise._setup.same_model import same_weights, together
from shardwise._weights import aliases
from shardwise._weights.unit import ShardedWeight
from shardwise._weights.write_back import write_back_whole


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Accumulate gradients without communication, in the backwards that run inside.

        with shardwise.no_sync(model):
            model(first).loss.backward()
        model(last).loss.backward()

    Each rank holds full-size gradients until the next backward outside, clip or step.
    Accumulating without this context gives the same result in less memory.
    """
    before = {unit: unit.settings.sync for unit in sharded_units(model, "no_sync")}
    for unit in before:
        unit.settings.sync = False
    try:
        yield
    finally:
        for unit, sync in before.items():
            unit.settings.sync = sync


@contextlib.contextmanager
def join(model: nn.Module) -> Iterator[None]:
    """Let ranks call the model, and backward, different numbers of times.

        with shardwise.join(model):
            for batch in this_ranks_batches:
                model(batch).loss.backward()
        optimizer.step()

    A rank that has finished serves the others until all have. Gradients are still divided by all
    ranks. Clip and step after leaving. It covers every model that is sharded on the same ranks.
    """
    runtimes = runtimes_of(sharded_units(model, "join"))
    if len(runtimes) > 1:
        raise RuntimeError(
            "join() needs all parts of the model on the same ranks, and these are on "
            f"{len(runtimes)} different sets. Join each part where it is called."
        )
    if not runtimes or runtimes[0].passes.agreements.joined:
        yield
        return
    passes = runtimes[0].passes
    passes.agree_on("join()")
    passes.agreements.joined = True
    try:
        yield
    except Exception as error:
        if not passes.comm.watchdog.broken:
            passes.leave_join(error)
        raise
    else:
        passes.leave_join(None)
    finally:
        passes.agreements.joined = passes.agreements.join_is_abandoned = False


@contextlib.contextmanager
def gathered(model: nn.Module, writeback: bool | None = None) -> Iterator[None]:
    """Give a model, or any submodule, plain full weights in the shards' dtype.

        with shardwise.gathered(model.head, writeback=True), torch.no_grad():
            nn.init.orthogonal_(model.head.weight)

    Every rank enters and leaves. Inside, a rank may call that module alone.

    `writeback=True` keeps edits: each element takes its value from the first rank that changed it.
    `False` discards them. By default an edit raises on leaving, so that none is lost unnoticed.
    """
    weights = weights_under(model, "gathered")
    with contextlib.ExitStack() as stack:
        for runtime in runtimes_of(weight.unit for weight in weights):
            # While the model computes, its weights are full already.
            if not runtime.computing:
                own = [weight for weight in weights if weight.unit.runtime is runtime]
                stack.enter_context(_lent(runtime, own, writeback=writeback))
                stack.enter_context(group.switched_off(model))
        yield


@contextlib.contextmanager
def _lent(
    runtime: Runtime, weights: list[ShardedWeight], *, writeback: bool | None
) -> Iterator[None]:
    phase = f"gathered(writeback={writeback})"
    same_weights(runtime, phase, weights)
    for weight in weights:
        runtime.unsharded.end(weight.unit)
    borrowed = [weight for weight in weights if weight.unsharded_param is None]
    dtypes: dict[ShardedWeight, torch.dtype] = {}
    try:
        for weight in borrowed:
            lending.lend(weight, lending.whole(weight))
        sums = {each: _checksum(each) for each in borrowed if writeback is None}
        with together(runtime, f"the end of {phase}") as vote:
            yield
            for weight in (each for each in sums if sums[each] != _checksum(each)):
                raise RuntimeError(
                    f"{weight.name} was modified inside shardwise.gathered(), which holds a copy. "
                    "Pass writeback=True to keep such edits, or writeback=False to discard them."
                )
            vote.union["grads"] = any(
                w.unsharded_param is not None and own_grad(w.unsharded_param) is not None
                for w in borrowed
            )
        reshaped = [
            w
            for w in borrowed
            if w.unsharded_param is not None and w.unsharded_param.shape != w.shape
        ]
        if writeback:
            for weight in weights:
                if weight not in reshaped:
                    _keep_edits(weight)
        elif reshaped:
            raise RuntimeError(
                f"{reshaped[0].name} changed its shape inside gathered(). Pass writeback=True."
            )
        new = {
            each: each.unsharded_param.detach()
            for each in reshaped
            if each.unsharded_param is not None
        }
        for weight in borrowed:
            assert weight.unsharded_param is not None
            if writeback and weight not in new:
                dtypes[weight] = weight.unsharded_param.dtype
            if weight not in new:
                if vote.union["grads"]:
                    lending.share_gradient(weight, weight.unsharded_param)
                lending.forward_gradients(weight, weight.unsharded_param)
    finally:
        for weight in borrowed:
            lending.take_back(weight)
    for weight, full in new.items():
        late_parameters.replace(weight, full)
    if vote.union["grads"]:
        runtime.passes.flush(f"the end of {phase}")
    for weight, dtype in dtypes.items():  # As after `model.bfloat16()`.
        if dtype != weight.local.dtype:
            for each in filter(lambda each: each is not None, (weight.shard, weight.shard.grad)):
                each.data = each.data.to(dtype)  # type: ignore[union-attr]


def _checksum(weight: ShardedWeight) -> int:
    """Values show an edit however it was made."""
    assert weight.unsharded_param is not None
    return aliases.checksum(weight.unsharded_param)


def _keep_edits(weight: ShardedWeight) -> None:
    full, runtime = weight.unsharded_param, weight.unit.runtime
    assert full is not None
    runtime.invalidate(weight.unit)
    with _private.hidden():
        write_back_whole(weight, full)
