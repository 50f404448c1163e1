"""One forward or backward of a layer's experts, for the tokens of all ranks that divide them.

Every rank runs every exchange, with its own tokens or with none. A rank keeps the graph of what it
computed only beside a call of its own. A backward uses those graphs if all ranks have one from the
same forward. Otherwise the tokens travel again, and the experts recompute.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from shardwise import _private
from shardwise._engine.runtime import runtime_of
from shardwise._files import checks
from shardwise._parallel.expert import local
from shardwise._parallel.expert.axis import ExpertAxis
from shardwise._parallel.expert.local import Graph, Settings, Weights
from shardwise._parallel.expert.noise import RepeatCheck
from shardwise._spec.buckets import ALL_GATHER, Op
from shardwise._spec.layout import Split
from shardwise._weights.unit import ShardedWeight, mask_of

FORWARD, BACKWARD = 1, 2
_ACCUMULATES, _CAPTURES = 1, 2


@dataclass
class Call:
    """This rank's own tokens in an exchange, and what backward needs of it."""

    settings: Settings
    sent: list[int]
    """How many rows go to each rank."""
    with_grad: bool
    number: int = -1
    graph: Graph | None = None


class Layer:
    """Owns the count of a layer's exchanges, which is the same on all ranks."""

    def __init__(self, axis: ExpertAxis, count: int) -> None:
        self.axis, self.split = axis, Split((count,), axis.ranks, 0)
        self.number = 0
        self.repeats = RepeatCheck()
        self.shared: set[str] = set()
        """The names of weights that serve all experts. They are split only for storage."""
        self.load: list[int] = []
        """How many rows each rank got in the last forward."""


class _Own(NamedTuple):
    call: Call
    rows: Tensor
    """A token for each choice of an expert, in the order of the experts' ranks."""
    experts: Tensor


class Exchange:
    """All ranks make one at the same place in the schedule, and call `forward` or `backward`."""

    def __init__(
        self,
        layer: Layer,
        chain: list[Any],
        weights: list[ShardedWeight],
        kind: int,
        own: _Own | None,
    ) -> None:
        self._layer, self._chain, self._axis, self._own = layer, chain, layer.axis, own
        self._weights, self._passes = weights, runtime_of(weights[0]).passes
        self._span = layer.split.span(layer.axis.rank)
        collectives = self._passes.collectives
        op = Op(ALL_GATHER, weights[0].unit_id, kind)
        self._all_gather = collectives.claim(op, only_serves=own is None)
        collectives.run(collectives.schedule.prefetch(1))

    def _meet(self, *more: Any) -> list[Any] | None:
        """Learn who sends what. Returns the callers' `more`, or `None` if no rank has any call."""
        axis, call = self._axis, self._own and self._own.call
        offers = axis.from_all(call and (tuple(call.settings), call.sent, *more))
        callers = [each for each in offers if each is not None]
        if len({each[0] for each in callers}) != 1:
            self._all_gather.abandon()
            if not callers:
                return None
            raise RuntimeError(
                f"The ranks {axis.axis.members} call the experts of {self._weights[0].name} with "
                "different dtypes or active adapters, and each computes for all. Use the same."
            )
        self._settings = Settings(*callers[0][0])
        self._sent = call.sent if call else [0] * axis.ranks
        self._received = [each[1][axis.rank] if each else 0 for each in offers]
        self._layer.load = [sum(each) for each in zip(*(e[1] for e in callers), strict=True)]
        self._has_all = len(callers) == axis.ranks
        return [each[2:] for each in callers]

    def _unsharded(self) -> Weights:
        values = dict(zip(self._weights, self._all_gather.finish(), strict=True))
        for weight in (each for each in self._weights if each.name in self._layer.shared):
            values[weight] = self._axis.all_gather(values[weight], weight.shape[0])
        return values

    def _no_rows(self, count: int = 0) -> Tensor:
        dtype, device = checks.DTYPES[self._settings.dtype], self._axis.comm.device
        return torch.zeros(count, self._settings.width, dtype=dtype, device=device)

    def _dispatch(self) -> tuple[Tensor, Tensor]:
        """The rows for this rank's experts, and which of those each is for."""
        own, sizes = self._own, (self._sent, self._received)
        rows = own.rows if own else self._no_rows()
        experts = own.experts if own else torch.zeros(0, dtype=torch.int64, device=rows.device)
        experts = self._axis.all_to_all(experts, *sizes) - self._span[0]
        return self._axis.all_to_all(rows, *sizes), experts

    def _compute(self, experts: Tensor, weights: Weights, tokens: Tensor) -> Tensor:
        return local.run(self._chain, self._span, weights, tokens, experts, self._settings)

    def forward(self) -> Tensor | None:
        """Returns the results for this rank's rows. They are valid after the axis's `wait`."""
        self._layer.number += 1
        if self._meet() is None:
            return None
        weights, (tokens, experts) = self._unsharded(), self._dispatch()
        compute, call = functools.partial(self._compute, experts), self._own and self._own.call
        output = tokens
        try:
            if call and call.with_grad and self._has_all:
                call.number = self._layer.number
                call.graph = Graph(compute, weights, tokens) if len(tokens) else None
                output = call.graph.take_output() if call.graph else tokens
            elif len(tokens):
                output = compute(weights, tokens)
        finally:  # After an error too, or the other ranks would wait. The pass fails on all.
            returned = self._axis.start_all_to_all(output.detach(), self._received, self._sent)
        return returned

    def backward(self, grad: Tensor | None, wanted: int) -> Tensor | None:
        """Reduces the weights' gradients, and returns those of this rank's rows."""
        axis, call = self._axis, self._own and self._own.call
        if (offers := self._meet(call and call.number, wanted)) is None:
            return None
        wanted = functools.reduce(int.__or__, (each[1] for each in offers))
        numbers = {each[0] for each in offers}
        is_kept = self._has_all and len(numbers) == 1 and numbers != {-1}
        weights, again = self._unsharded(), None if is_kept else self._dispatch()
        # The engine averages over the ranks that shard these experts. This completes the mean.
        incoming = axis.all_to_all(
            self._no_rows() if grad is None else grad, self._sent, self._received
        )
        output, grads = incoming.div_(axis.ranks), dict[ShardedWeight, Tensor]()
        try:
            graph = call.graph if call and is_kept else None
            if again is not None and len(incoming):
                graph = self._recompute(weights, *again)
            if graph is not None:
                output, found = graph.backward(weights, incoming, with_weights=bool(wanted))
                grads.update(found)
        finally:
            returned = axis.start_all_to_all(output * axis.ranks, self._received, self._sent)
            trainable = [each for each in self._weights if wanted and each.shard.requires_grad]
            for weight in (each for each in trainable if each.name in self._layer.shared):
                full = grads[weight] if weight in grads else torch.zeros_like(weights[weight])
                grads[weight] = axis.reduce_scatter(full)
        # As in one process, an expert that got no token has a gradient of zeros.
        for weight in (each for each in trainable if each not in grads):
            grads[weight] = torch.zeros_like(weights[weight])
        del weights, graph, again
        self._reduce(grads, is_captured=bool(wanted & _CAPTURES))
        axis.wait()
        return returned

    def _recompute(self, weights: Weights, tokens: Tensor, experts: Tensor) -> Graph:
        compute = functools.partial(self._compute, experts)
        graph = Graph(compute, weights, tokens)
        name = self._weights[0].name
        self._layer.repeats.check(graph.take_output(), lambda: compute(weights, tokens), name)
        return graph

    def _reduce(self, grads: dict[ShardedWeight, Tensor], *, is_captured: bool) -> None:
        passes, current = self._passes, self._passes.current
        assert current is not None
        for unit in () if passes.collectives.has_failed else dict.fromkeys(w.unit for w in grads):
            own = {weight: grad for weight, grad in grads.items() if weight.unit is unit}
            current.captures |= is_captured
            current.accumulates |= not is_captured
            may_wait = not is_captured and passes.gradients.hooked.isdisjoint(own)
            if may_wait and not unit.grad_policy.reduce_scatter:
                passes.gradients.defer(unit, own)
            else:
                passes.collectives.reduce_scatter(unit, mask_of(own), own, direct=not is_captured)


class ExchangeFunction(Function):
    """From a rank's tokens to one result for each choice, in the order in which they were sent."""

    @staticmethod
    def forward(
        ctx: Any,
        start: Any,
        call: Call,
        hidden: Tensor,
        sources: Tensor,
        experts: Tensor,
        weights: Any,
        *anchors: Tensor,
    ) -> Tensor:
        """`start` makes an `Exchange`, and `sources` has the token of each row.

        `anchors` are the outputs of the `GradSink`s, which tie the experts' shards to autograd.
        """
        # Autograd frees the call with this tensor, and a recomputation replaces it with its own.
        ticket = torch.empty(1, dtype=torch.uint8, device="cpu")
        ticket.untyped_storage().shardwise_call = call  # type: ignore[attr-defined]
        ctx.save_for_backward(hidden, sources, experts, ticket)
        ctx.start, ctx.weights, ctx.sinks = start, weights, [each.grad_fn for each in anchors]
        ctx.versions = [_private.version(each.shard) for each in weights]
        with _private.no_torch_function():
            return start(FORWARD, _Own(call, hidden[sources], experts)).forward()

    @staticmethod
    @_private.opaque
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True is not supported under expert_parallel.")
        hidden, sources, experts, ticket = ctx.saved_tensors
        call = ticket.untyped_storage().shardwise_call
        runtime_of(ctx.weights[0]).passes.open_backward(ctx.weights[0].unit_id)
        with _private.hidden():
            if ctx.versions != [_private.version(each.shard) for each in ctx.weights]:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: {ctx.weights[0].name} has changed since the forward."
                )
            leaves = (s.accumulators.get(weight) for s in ctx.sinks for weight in ctx.weights)
            uses = {_private.accumulates(leaf) for leaf in leaves if leaf is not None}
            wanted = _ACCUMULATES * (True in uses) | _CAPTURES * (False in uses)
            rows = ctx.start(BACKWARD, _Own(call, hidden[sources], experts)).backward(grad, wanted)
            total = torch.zeros_like(hidden, dtype=torch.promote_types(hidden.dtype, torch.float32))
            total = total.index_put_((sources,), rows.to(total.dtype), accumulate=True)
        blanks = [hidden.new_empty(0, dtype=torch.float32) for _ in ctx.sinks]
        return None, None, total.to(hidden.dtype), None, None, None, *blanks
