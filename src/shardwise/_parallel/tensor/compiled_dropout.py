"""Random numbers in a compiled block, under tensor parallelism.

A graph draws all its numbers from one stream. So the block is first run once as it is, without
gradients, to see which streams it draws from. If that is one, the graph runs on it. If it is both,
the block is not compiled.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _private
from shardwise._comm.votes import Vote
from shardwise._parallel.tensor import dropout
from shardwise._parallel.tensor.rng_streams import OWN, SHARED, streams_of
from shardwise._parallel.tensor.state import TensorState
from shardwise._weights.parallelism import Forward


def run(
    state: TensorState,
    known: dict[Any, tuple[int, int]],
    block: nn.Module,
    compiled: Forward,
    plain: Forward,
    args: Any,
    kwargs: Any,
) -> Any:
    """`known` keeps the block's trials. `plain` is its forward, perhaps compiled by the user."""
    streams = streams_of(state.mesh)
    key = (streams.current, _switches(block))
    if key not in known:
        known[key] = _try_out(state, block, plain, args, kwargs)
    drawn, last = known[key]
    if drawn == SHARED | OWN:
        warnings.warn(
            f"{type(block).__name__} is not compiled: it has dropout both on split and on "
            "replicated activations, and one graph cannot draw masks for both. Set one of the two "
            "rates to 0, or use sequence parallelism.",
            stacklevel=1,
        )
        with torch.compiler.set_stance("force_eager"):
            return plain(*args, **kwargs)
    streams.use(drawn or streams.current)
    before = None if drawn else streams.state()
    output = compiled(*args, **kwargs)
    if before is not None and streams.state() != before:
        raise RuntimeError(
            f"This {type(block).__name__} draws random numbers in some calls only, so it is not "
            "known whether the ranks of the tensor axis should draw the same. Do not compile it."
        )
    streams.use(last)
    return output


def _switches(block: nn.Module) -> tuple[bool, ...]:
    """Whatever may turn dropout on: each module's mode, and whether its rates are zero."""
    modules = list(block.modules())
    rates = (each for module in modules for each in vars(module).values() if type(each) is float)
    return (*(module.training for module in modules), *map(bool, rates))


def _try_out(
    state: TensorState, block: nn.Module, plain: Forward, args: Any, kwargs: Any
) -> tuple[int, int]:
    """The streams that any rank draws from, and the one that is in use at the end."""
    mesh = state.mesh
    with (
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        _on_copies_of_buffers(block),
        streams_of(mesh).trial() as result,
        dropout.RefusingDrawsBySample(mesh),
    ):
        args, kwargs = _private.map_leaves(_copied, (args, kwargs))
        for each in _private.leaves_of(plain(*args, **kwargs)):
            _private.finish_pending(each)
    dropout.restart(block)
    # A rank whose part is empty draws nothing.
    vote = Vote({}, {"drawn": result[0]})
    verdict = state.axis.control.agree(vote, "the others along the tensor axis")
    return verdict.union["drawn"], result[1]


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


@contextlib.contextmanager
def _on_copies_of_buffers(block: nn.Module) -> Iterator[None]:
    tables = [(table, dict(table)) for table in map(_private.buffers_of, block.modules())]
    try:
        for table, contents in tables:
            table.update({name: _copied(each) for name, each in contents.items()})
        yield
    finally:
        for table, contents in tables:
            table.update(contents)
