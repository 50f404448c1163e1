"""The engine's entrance: modules are called, and read their weights."""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._comm.communicator import Communicator
from shardwise._engine import autograd, lone_call
from shardwise._engine.agreement import BACKWARD, FORWARD
from shardwise._engine.generation import Generation
from shardwise._engine.lone_ranks import GoesAloneError
from shardwise._engine.passes import Pass, Passes
from shardwise._engine.saved_weights import GraphWalk
from shardwise._weights.unit import Hold, ShardedWeight, Unit, UnitRegistry, weight_of

_MAX_KINDS_PER_CALL = 4
"""A call's later passes share one learnt schedule."""
_computes, _drift = operator.attrgetter("computes"), operator.attrgetter("drift")
_runtimes: "weakref.WeakValueDictionary[Communicator, Runtime]" = weakref.WeakValueDictionary()


def runtime_of(owned: Unit | ShardedWeight) -> "Runtime":
    """For the layers above the engine. Units and weights themselves know nothing of it."""
    return _runtimes[owned.mesh.comm]


def weight_in_use(tensor: object) -> ShardedWeight | None:
    """The weight whose shard this is, if an operation on the shard would all-gather it now."""
    weight = weight_of(tensor)
    return weight if weight is not None and runtime_of(weight).unshards_on_use else None


@dataclass(eq=False)
class Call:
    """One running call of a module, or of one of its methods."""

    key: int
    """Tells calls apart, and is the same on all ranks."""
    units: Sequence[Unit]
    """All units that have weights under the module."""
    held: Sequence[Unit] = ()
    """The units that stay unsharded, once they are, until the call returns."""
    is_forward: bool = False
    """A forward always opens a pass. Another method does so only if it comes to need one."""
    computes: bool = False
    """Whether `module.weight` returns the unsharded weight. If not, it returns the shard."""
    shares_pass: bool = False
    """Whether all calls inside this one share a pass, as the forwards in `generate` do."""
    on_open: Callable[[], None] | None = None
    """Runs when the call has opened a pass."""
    passes_opened: int = 0
    """A backward or a step inside the call makes this more than one."""
    is_alone: bool = False
    """Whether no other rank has come to it, so that it runs as a `LoneCall`."""
    is_bystander: bool = False
    """A method without tensor arguments on a second thread, which sees the model at rest."""


class Runtime:
    """The engine for one set of ranks. Their models share it, and so one order of collectives.

    It owns the registry of their units, the stack of running calls, and the passes.
    """

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.registry = UnitRegistry()
        self.passes = Passes(comm, self.registry)
        self.lone = self.passes.agreements.lone
        self.calls: list[Call] = []
        self.generation: Generation | None = None
        """Set while a `generate` runs."""
        self.in_gathered_call = False
        """Whether a module is running inside `gathered`, where it needs no `Call`."""
        self.computing_thread: int | None = None
        """The thread that last found `computing` to hold, for a quick check in each layer."""
        self._is_paused = self._computes = False
        self._walk: GraphWalk | None = None
        self._lone_call: lone_call.LoneCall | None = None
        _runtimes[comm] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Runtime":
        return self

    @property
    def allows_lone_reads(self) -> bool:
        """Inside a pass or `join`, the other ranks cannot stop to serve one."""
        passes = self.passes
        return self.lone.is_active and passes.current is None and not passes.agreements.in_join

    @property
    def is_calling_alone(self) -> bool:
        return self._lone_call is not None

    @property
    def computing(self) -> bool:
        """Whether this thread is inside a call that computes with the weights."""
        return self._computes and not self.comm.thread.is_other

    @property
    def in_backward(self) -> bool:
        return self.passes.current is not None and self.passes.current.phase == BACKWARD

    @property
    def gives_unsharded(self) -> bool:
        """Whether `module.weight` is unsharded now. Reading a shape must not open a pass."""
        return (self.passes.current is not None or self._lone_call is not None) and self.computing

    @property
    def unshards_on_use(self) -> bool:
        """Whether an operation on a shard all-gathers it, as it does in a forward."""
        is_running = bool(self.calls) or self.in_backward
        return is_running and not self._is_paused and not self.comm.thread.is_other

    def pause(self, paused: bool) -> None:
        """While an optimizer steps inside one of the model's methods, shards are only shards."""
        if not self.comm.thread.is_other:
            self._is_paused = paused
            self._computes = not paused and any(map(_computes, self.calls))
            self.computing_thread = threading.get_ident() if self._computes else None

    # Calls

    def enter(self, call: Call) -> None:
        """If this returns, `exit` must follow."""
        thread, in_backward = self.comm.thread, _private.current_task() != _private.NO_TASK
        if not call.computes and thread.is_guest:
            call.is_bystander = True
            return
        thread.acquire()
        if not self.calls:
            try:
                if not in_backward:
                    self.passes.interrupt()
            except BaseException:
                thread.release()
                raise
            self._walk = GraphWalk(self.passes)
        self.calls.append(call)
        for unit in call.held:
            unit.holds[Hold.CALL] += 1
        self.pause(False)
        try:
            if call.is_forward and self._alone() is None:
                current = self._open_pass()
                if len(call.units) > len(call.held) and not in_backward:
                    self._restart_if_looping(current, call)
        except BaseException as error:
            self.exit(call, (), error)
            raise

    def exit(self, call: Call, outputs: Sequence[Tensor], error: BaseException | None) -> None:
        if call.is_bystander:
            return
        try:
            if self._lone_call is None:
                self._prepare_backward(call, outputs)
        except BaseException as own:
            error = own
            raise
        finally:
            self.calls.pop()
            for unit in call.held:
                unit.holds[Hold.CALL] -= 1
            self._walk = self._walk if self.calls else None
            self.pause(False)
            try:
                if (alone := self._lone_call) is not None:
                    self._lone_call = None if call.is_alone else alone
                    alone.free(everything=call.is_alone)
                elif (
                    call.passes_opened
                    and self.passes.current
                    and self.passes.current.phase == FORWARD
                ):
                    self.passes.close(error)
            finally:
                self.comm.thread.release()

    def _prepare_backward(self, call: Call, outputs: Sequence[Tensor]) -> None:
        with _private.no_torch_function():
            found = [_private.node_of(_private.below_transforms(each)) for each in outputs]
            nodes = [node for node in found if node is not None]
            # Other ranks may be in a pass of this call, though this one has needed none.
            must_join_pass = call.passes_opened or (
                nodes and call.shares_pass and call is self._pass_owner()
            )
            if must_join_pass and not self.comm.watchdog.broken:
                self._open_pass()
            if nodes and self.passes.current is not None and self._walk is not None:
                self._walk.from_nodes(nodes)
                # The outputs open the backward pass, even if this rank used no weight.
                if call.passes_opened:
                    for node in nodes:
                        node.register_prehook(functools.partial(self._before_backward, call.key))

    @_private.opaque
    def _before_backward(self, key: int, _: Any) -> None:
        if self.passes.current is None:
            self.passes.open_backward(key)

    def _pass_owner(self) -> Call:
        return next((call for call in self.calls if call.shares_pass), self.calls[0])

    def _alone(self) -> lone_call.LoneCall | None:
        """Try to open a forward without gradients. If no other rank comes, it runs alone."""
        if (
            self._lone_call is not None
            or self.passes.current is not None
            or torch.is_grad_enabled()
        ):
            return self._lone_call
        is_outside = _private.current_task() == _private.NO_TASK and self.allows_lone_reads
        if self.calls and is_outside and not self.comm.thread.is_guest:
            self.lone.may_go_alone = all(map(lone_call.is_possible, self._pass_owner().units))
            try:
                self._open_pass()
            except GoesAloneError:
                self._lone_call, self.calls[-1].is_alone = lone_call.LoneCall(self.lone), True
            finally:
                self.lone.may_go_alone = None
        return self._lone_call

    def _open_pass(self) -> Pass:
        """The open pass, which is a new one if there was none."""
        passes = self.passes
        if passes.current is not None:
            return passes.current
        if self._lone_call is not None:
            lone_call.refuse("needs the other ranks")
        if _private.current_task() != _private.NO_TASK:
            return passes.open_backward()
        if not self.calls:
            raise RuntimeError(
                "This weight is a copy from a forward that has ended. Read it from its module."
            )
        call = self._pass_owner()
        passes.collectives.place = call.units[0].name if call.units else "no unit"
        with _private.no_torch_function():
            trainable = tuple(len(unit.trainable()) for unit in call.units)
        number = min(call.passes_opened, _MAX_KINDS_PER_CALL)
        kind = hash((call.key, torch.is_grad_enabled(), trainable, number))
        generation = None if torch.is_grad_enabled() else self.generation
        current = passes.open_forward(kind, generation.room() if generation else None)
        if generation is not None:
            generation.keep(current.room)
        call.passes_opened += 1
        if call.on_open is not None:
            call.on_open()
        return current

    def _restart_if_looping(self, current: Pass, call: Call) -> None:
        """A method such as `generate` calls the model again and again within one pass."""
        if call.key in current.calls:
            current.calls.clear()
            collectives, kind = self.passes.collectives, hash((current.kind, call.key))
            if self.generation is not None:
                self.generation.start_lap(kind, call.units)
            else:
                with _private.hidden():
                    collectives.run(collectives.schedule.restart(kind))
        current.calls.add(call.key)

    # Weights

    def read(self, weight: ShardedWeight) -> Tensor:
        """The weight as its module computes with it, tied into autograd."""
        unit = weight.unit
        if weight.unsharded_param is not None:
            given = weight.unsharded_param.to(self.comm.device, weight.dtype)
            is_ready = isinstance(given, DTensor) or not unit.parallelism.wraps(weight.spec)
            return given if is_ready else unit.parallelism.full_to_module(weight.spec, given)
        ready = unit.unsharded and unit.unsharded.for_modules
        return (ready or self.unshard(unit))[weight.index]

    def read_argument(self, weight: ShardedWeight) -> Tensor:
        """`read`, for a shard that may have been an argument of a custom Function."""
        tensor, current = self.read(weight), self.passes.current
        if _private.in_custom_function() and current is not None and weight in current.tokens:
            autograd.accept_unreduced(current.tokens[weight].grad_fn, weight)
        return tensor

    def unshard(self, unit: Unit) -> tuple[Tensor, ...]:
        """All-gather the unit unless it is here, and return its weights as modules get them."""
        ready = unit.unsharded and unit.unsharded.for_modules
        if (
            ready
            and self.generation
            and self.generation.keeps_all
            and unit in self.passes.cache.kept
        ):
            return ready
        if (alone := self._alone()) is not None:
            return alone.unshard(unit)
        current, cache, parallelism = self._open_pass(), self.passes.cache, unit.parallelism
        with _private.hidden():
            _check_weights(unit)
            unsharded = cache.fetch(unit)
            if unsharded.for_modules is None:
                with torch.enable_grad():  # The outputs may outlast a `no_grad` block.
                    token = functools.partial(self._token, current, unit)
                    outputs = autograd.tie_in(self.passes, unit, unsharded.tensors, token)
                    unsharded.outputs = outputs
                    given = list(outputs)
                    for each in unit.wrapped():
                        given[each.index] = parallelism.to_module(each.spec, outputs[each.index])
                    unsharded.for_modules = tuple(given)
                    cache.edits.hand_out(unit, outputs, self.read, in_forward=not cache.is_backward)
        return unsharded.for_modules

    def open_for(self, units: Sequence[Unit]) -> list[Tensor]:
        """For an exchange: open a pass, and return the tokens that tie the units to autograd."""
        if self._alone() is not None:
            lone_call.refuse(f"uses {units[0].name}, which needs all ranks")
        current = self._open_pass()
        with _private.hidden():
            for unit in units:
                _check_weights(unit)
            with torch.enable_grad():
                return [e for unit in units if (e := self._token(current, unit)) is not None]

    def _token(self, current: Pass, unit: Unit) -> Tensor | None:
        own = unit.trainable()
        if not own:
            return None
        token = current.tokens.get(own[0])
        if token is None or set(map(id, map(current.tokens.get, own))) != {id(token)}:
            # It covers all weights under the outermost call: other ranks may use those we skip.
            units = next((call.units for call in self.calls if unit in call.units), [unit])
            weights = [w for each in units for w in each.trainable() if not w.local.is_meta]
            token = autograd.token_for(self.passes, weights)
            current.tokens.update(dict.fromkeys(weights, token))
        return token

    def unshard_early(self, unit: Unit) -> None:
        """During a pass: all-gather a unit now, and hold it until its forward."""
        if self._alone() is not None:
            return
        self._open_pass()
        with _private.hidden():
            self.passes.cache.fetch(unit)
        unit.holds[Hold.NEXT_FORWARD] = int(not unit.holds[Hold.CALL])

    def invalidate(self, unit: Unit) -> None:
        """The unit's shards change. Another thread's pass keeps the copies that it has."""
        if not self.comm.thread.is_other:
            with _private.hidden():
                self.passes.cache.drop(unit)
            self.passes.collectives.slices.kept.pop(unit, None)


def _check_weights(unit: Unit) -> None:
    for weight in filter(_drift, unit.weights):
        weight.check_drift()
    weight = unit.weights[0]
    device, expected = weight.local.device, weight.mesh.shard_device
    if device.type == "meta":
        raise RuntimeError(
            f"{weight.name} is still on the meta device. Call "
            "model.to_empty(device=...) and initialise or load the weights first."
        )
    if device != expected:
        raise RuntimeError(
            f"{weight.name} has been moved to {device}, and this rank computes on {expected}. "
            f"Call model.to('{expected}') first, or shard with offload=True to keep weights on "
            "the host."
        )
