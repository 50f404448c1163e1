"""The engine for one set of ranks: which calls are running, and what a weight reads as."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._comm.communicator import Communicator
from shardwise._engine import autograd
from shardwise._engine.agreement import BACKWARD, FORWARD
from shardwise._engine.lazy import Lazy
from shardwise._engine.passes import Passes
from shardwise._engine.saved_weights import Walk
from shardwise._engine.unsharded import Unsharded
from shardwise._weights.shard_tensor import ShardTensor
from shardwise._weights.unit import ShardedWeight, Unit, UnitRegistry

_MAX_REOPENINGS = 4


@dataclass(eq=False)
class Scope:
    """One running call of a module or of its method."""

    key: int
    """Tells calls apart, and is the same on all ranks."""
    units: Sequence[Unit]
    """All that have weights under the module."""
    held: Sequence[Unit] = ()
    """Those that stay gathered, once they are, until the call returns."""
    is_forward: bool = False
    """A forward always opens a pass. A method does so only if it comes to need one."""
    computes: bool = False
    """Whether `module.weight` is the full weight. If not, it is a lazy shard."""
    spans: bool = False
    """Whether all calls inside this one share a pass."""
    passes: int = 0
    """How many it has opened. A backward or a step inside it makes that more than one."""
    opened: Callable[[], None] | None = None
    """Called when it has opened one."""
    is_apart: bool = False
    """Whether it is a method without tensors on a second thread, which sees the model at rest."""


@_private.opaque
def _refuse_second_order(_: Any) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "create_graph=True is not supported under tensor parallelism, where torch's second "
            "derivatives are wrong. Use a mesh with tensor=1."
        )


def _check_device(weight: ShardedWeight) -> None:
    if weight.local.is_meta:
        raise RuntimeError(
            f"{weight.name} is still on the meta device. Call "
            "model.to_empty(device=...) and initialise or load the weights first."
        )
    if weight.local.device != weight.home:
        raise RuntimeError(
            f"{weight.name} has been moved to {weight.local.device}, and this rank computes on "
            f"{weight.home}. Call model.to('{weight.home}') first, or shard with offload=True to "
            "keep weights on the host."
        )


class Runtime:
    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.registry = UnitRegistry()
        self.passes = Passes(comm, self.registry, self._pass_changed)
        self.owner = self.passes.agreements.owner
        self.scopes: list[Scope] = []
        self._computing = False
        self.in_gathered_call = False
        """Whether a module with plain weights is running, which needs no scope."""
        self.is_lazy = False
        self.unsharded = Unsharded(self.passes.cache)
        self.paused = False
        self._lazy: list[ShardedWeight] = []
        self._walk: Walk | None = None
        self._tokens: dict[ShardedWeight, Tensor] = {}
        self._lap: set[int] = set()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Runtime":
        return self

    @property
    def computing(self) -> bool:
        """Whether this thread is inside a call that computes with the weights."""
        return self._computing and not self.owner.is_other

    @property
    def in_backward(self) -> bool:
        return self.passes.current is not None and self.passes.current.phase == BACKWARD

    @property
    def gives_full(self) -> bool:
        """Until a method has needed a pass, reading a weight's shape must not open one."""
        return self.computing and self.passes.current is not None

    # Calls

    def enter(self, scope: Scope, *, eager: bool) -> None:
        if not scope.computes and self.owner.is_guest:
            scope.is_apart = True
            return
        in_backward = _private.current_task() != _private.NO_TASK
        self.owner.acquire()
        if not self.scopes:
            try:
                if not in_backward:
                    self.passes.interrupt()
            except BaseException:
                self.owner.release()
                raise
            self._walk = Walk(self.passes.cache)
        self.scopes.append(scope)
        for unit in scope.held:
            unit.calls += 1
        self._refresh(paused=False)
        if not scope.is_forward:
            return
        try:
            self.in_pass()
            if len(scope.units) > len(scope.held) and not in_backward:
                self._count_lap(scope)
            for unit in scope.held:
                self.unsharded.end(unit)
                if eager and not all(weight.unsharded_param is not None for weight in unit.weights):
                    self._visit(unit)
        except BaseException as error:
            self.exit(scope, (), error)
            raise

    def exit(self, scope: Scope, outputs: Sequence[Tensor], error: BaseException | None) -> None:
        if not scope.is_apart:
            try:
                self._exit(scope, outputs, error)
            finally:
                self.owner.release()

    def _exit(self, scope: Scope, outputs: Sequence[Tensor], error: BaseException | None) -> None:
        passes = self.passes
        try:
            self._hand_over(scope, outputs)
        except BaseException as own:
            error = own
            raise
        finally:
            self.scopes.pop()
            for unit in scope.held:
                unit.calls -= 1
            if not self.scopes:
                self._walk = None
            if scope.passes and passes.current is not None and passes.current.phase == FORWARD:
                passes.close(error)
            else:
                self._refresh(paused=False)

    def _hand_over(self, scope: Scope, outputs: Sequence[Tensor]) -> None:
        """Ready the graph behind a call's outputs for backward."""
        with _private.no_torch_function():
            found = [_private.node_of(_private.below_transforms(each)) for each in outputs]
            made = [node for node in found if node is not None]
            # Other ranks may be in a pass of this call, though this one has needed none.
            expected = scope.passes or (made and scope.spans and scope is self._owner())
            if expected and not self.comm.watchdog.broken:
                self.in_pass()
            if made and self.passes.current is not None and self._walk is not None:
                self._walk.from_nodes(made)
                if scope.passes:
                    # Likewise, a rank that used no weight takes part in the backward.
                    for node in made:
                        node.register_prehook(self._before_backward)
                        if any(unit.mesh.tensor.ranks > 1 for unit in scope.units):
                            node.register_prehook(_refuse_second_order)

    @_private.opaque
    def _before_backward(self, _: Any) -> None:
        self.in_pass()

    def _owner(self) -> Scope:
        return next((scope for scope in self.scopes if scope.spans), self.scopes[0])

    def _kind(self, scope: Scope) -> int:
        with _private.no_torch_function():
            trainable = tuple(len(unit.trainable()) for unit in scope.units)
        return hash(
            (scope.key, torch.is_grad_enabled(), trainable, min(scope.passes, _MAX_REOPENINGS))
        )

    def _count_lap(self, scope: Scope) -> None:
        current = self.in_pass().current
        assert current is not None
        if scope.key in self._lap:
            self._lap.clear()
            with _private.hidden():
                self.passes.schedule.restart(hash((current.kind, scope.key)))
        self._lap.add(scope.key)

    def in_pass(self) -> Passes:
        """Open a pass if none is open."""
        passes = self.passes
        if passes.current is None:
            if _private.current_task() != _private.NO_TASK:
                passes.open_backward()
            elif self.scopes:
                owner = self._owner()
                passes.cache.place = owner.units[0].name if owner.units else "no unit"
                passes.open_forward(self._kind(owner))
                owner.passes += 1
                if owner.opened is not None:
                    owner.opened()
            else:
                raise RuntimeError(
                    "A weight that autograd saved is gathered only during backward. "
                    "Read it inside `with shardwise.gathered(model):`."
                )
        return passes

    def pause(self, paused: bool) -> None:
        """While an optimizer steps inside one of the model's methods, shards are plain shards."""
        if not self.owner.is_other:
            self._refresh(paused=paused)

    def _pass_changed(self) -> None:
        self._tokens, self._lap = {}, set()
        self._refresh(paused=self.paused)

    def _refresh(self, *, paused: bool) -> None:
        self.paused = paused
        self._computing = not paused and any(scope.computes for scope in self.scopes)
        lazy = not paused and (bool(self.scopes) or self.in_backward)
        if lazy != self.is_lazy:
            self.is_lazy = lazy
            weights = self.registry.weights() if lazy else self._lazy
            for weight in weights:
                weight.shard.__class__ = Lazy if lazy else ShardTensor
            self._lazy = weights if lazy else []

    # Weights

    def read(self, weight: ShardedWeight) -> Tensor:
        """The full weight, tied into autograd."""
        if weight.unsharded_param is not None:
            stand_in = weight.unsharded_param.to(self.comm.device, weight.dtype)
            is_spread = isinstance(stand_in, DTensor)
            return stand_in if is_spread else weight.for_model(stand_in, is_whole=True)
        seen = self.passes.cache.seen_of(weight.unit) or self._visit(weight.unit)
        return seen[weight.index]

    def read_loose(self, weight: ShardedWeight) -> Tensor:
        """`read`, for a shard that may have been an argument of a custom Function."""
        full = self.read(weight)
        if _private.in_custom_function() and weight in self._tokens:
            autograd.accept_unreduced(self._tokens[weight].grad_fn, weight)
        return full

    def _visit(self, unit: Unit) -> tuple[Tensor, ...]:
        cache = self.in_pass().cache
        with _private.hidden():
            _check_device(unit.weights[0])
            for weight in unit.weights:
                weight.check_drift()
            resident = cache.fetch(unit)
            if resident.visit is None:
                # With gradients even under `no_grad`: the visit may outlast that block.
                with torch.enable_grad():
                    visit = autograd.UnshardFunction.apply(self._token(unit), unit, resident.fulls)
                    cache.hand_out(resident, unit, visit)
        assert resident.seen is not None
        return resident.seen

    def _token(self, unit: Unit) -> Tensor | None:
        own = unit.trainable()
        if not own:
            return None
        token = self._tokens.get(own[0])
        if token is None or any(self._tokens.get(weight) is not token for weight in own):
            # All weights under the outermost call: another rank may use those that this skips.
            units = next((scope.units for scope in self.scopes if unit in scope.units), [unit])
            weights = [w for each in units for w in each.trainable() if not w.local.is_meta]
            token = autograd.sink(self.passes, weights)
            self._tokens.update(dict.fromkeys(weights, token))
        return token

    def fetch_early(self, unit: Unit) -> None:
        """Gather a unit now, and keep it until its forward."""
        cache = self.in_pass().cache
        with _private.hidden():
            cache.fetch(unit).kept = not unit.calls

    def invalidate(self, unit: Unit) -> None:
        """The unit's shards change. Another thread's pass keeps the copies that it has."""
        if not self.owner.is_other:
            with _private.hidden():
                self.passes.cache.drop(unit)
