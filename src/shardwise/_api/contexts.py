"""`no_sync` and `join`."""

import contextlib
from collections.abc import Iterator

from torch import nn

from shardwise._api.lookup import runtimes_of, sharded_units


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Accumulate gradients without communication, in the backwards that run inside.

        with shardwise.no_sync(model):
            model(first).loss.backward()
        model(last).loss.backward()

    Each rank holds full-size gradients until the next backward outside, clip or step.
    Accumulating without this context gives the same result in less memory.
    """
    before = {unit: unit.grad_policy.reduce_scatter for unit in sharded_units(model, "no_sync")}
    for unit in before:
        unit.grad_policy.reduce_scatter = False
    try:
        yield
    finally:
        for unit, sync in before.items():
            unit.grad_policy.reduce_scatter = sync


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
    if not runtimes or runtimes[0].passes.agreements.in_join:
        yield
        return
    passes = runtimes[0].passes
    passes.agree_on("join()")
    passes.agreements.in_join = True
    try:
        yield
    except Exception as error:
        if not passes.comm.watchdog.broken:
            passes.leave_join(error)
        raise
    else:
        passes.leave_join(None)
    finally:
        passes.agreements.in_join = passes.agreements.join_is_abandoned = False
