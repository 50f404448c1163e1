"""Tensor parallelism, as the hooks that the rest of shardwise calls."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate

from shardwise import _hf_conventions, _private
from shardwise._comm.mesh import ParallelMesh, from_local
from shardwise._modules import module_state
from shardwise._parallel import same_inputs
from shardwise._parallel.tensor import (
    compiled_dropout,
    dropout,
    layers,
    plans,
    replicated_grads,
    styles,
    uneven,
)
from shardwise._parallel.tensor.rng_streams import streams_of
from shardwise._parallel.tensor.state import TENSOR, TensorState
from shardwise._spec.param_spec import ParamSpec
from shardwise._spec.plan import ModelSplits
from shardwise._transforms import blocks
from shardwise._weights.parallelism import Forward, Parallelism


class TensorParallelism(Parallelism):
    """Torch's styles do the collectives on activations. This owns what keeps the ranks alike.

    That is their random numbers, and checks of their batches and gradients. Each check waits for
    the device, so it is made only until it has passed.
    """

    def __init__(self, mesh: ParallelMesh) -> None:
        self._state = TensorState(mesh)
        self._is_split = self._state.axis.ranks > 1
        self._checks_batches = self._has_checked_draws = False
        self._checked_calls: set[object] = set()
        self._gradient_checks: dict[str, int] = {}
        self._draws: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
        """For each compiled block, what `compiled_dropout` has found out."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorParallelism":
        new = TensorParallelism(self._state.mesh)
        new._state, new._checks_batches = copy.deepcopy(self._state, memo), self._checks_batches
        return new

    # While the model is sharded

    def apply_plan(
        self, model: nn.Module, plan: Any, ignored: Collection[int], undo: contextlib.ExitStack
    ) -> ModelSplits:
        """Give modules their styles' hooks, which `undo` takes off. The weights stay plain."""
        if plan is None:  # The user has applied the styles.
            _hf_conventions.refuse_ties_broken_by_styles(model)
            return {}
        state, modules = self._state, plans.modules_of(model)
        named = plans.read(plan, modules, state.axis.ranks, state.mesh.comm.ranks)
        earlier = {key for each in modules.values() for hooks in _hooks_of(each) for key in hooks}
        splits, applied = styles.apply(modules, named, state.mesh.model_mesh, ignored, undo)
        for module, style in applied:
            uneven.attach_for_style(module, style, state)
        for hooks in (each for module in dict(applied) for each in _hooks_of(module)):
            hooks.update(
                {key: layers.Switched(hooks[key], state) for key in hooks.keys() - earlier}
            )
        order = {name: index for index, name in enumerate(modules)}
        first = min(named, key=lambda each: order[each[0]])[1]
        state.is_planned, self._checks_batches = True, not uneven.takes_parts(first)
        return splits

    def attach(self, modules: Collection[nn.Module]) -> None:
        if self._is_split:
            layers.attach(modules, self._state)

    def check_new_modules(self, modules: Mapping[nn.Module, str]) -> None:
        layers.refuse_wrappers(modules)

    # For each weight

    def to_module(self, spec: ParamSpec, unsharded: Tensor) -> Tensor:
        (split,) = spec.model_splits
        value = from_local(unsharded, self._state.mesh.model_mesh, [split.placement], spec.shape)
        return value.to_local(grad_placements=[Partial()]) if split.sums_gradient else value

    def full_to_module(self, spec: ParamSpec, full: Tensor) -> Tensor:
        (split,) = spec.model_splits
        if split.sums_gradient:
            return self.to_module(spec, full)
        value = from_local(full, self._state.mesh.model_mesh, [Replicate()], spec.shape)
        return value.redistribute(placements=[split.placement])

    def check_gradients(self, grads: Iterable[tuple[ParamSpec, Tensor]]) -> None:
        if self._is_split:
            replicated_grads.check(grads, self._state.axis, self._gradient_checks)

    # For each call

    def start_forward(self, key: object, inputs: Callable[[], Iterable[Tensor]]) -> None:
        if self._is_split:
            streams_of(self._state.mesh).finish()
            checks = self._checks_batches and key is not None and key not in self._checked_calls
            state = self._state
            same_inputs.align(state.mesh, state.axis, TENSOR, inputs() if checks else None)
            self._checked_calls.add(key)

    @contextlib.contextmanager
    def around_call(self, module: nn.Module) -> Iterator[None]:
        is_root = module_state.of(module).root() is module
        is_first = is_root and module.training and not self._has_checked_draws
        # The compiler would trace the check. A compiled block gets it in its trial run.
        checks = is_first and not blocks.has_compiled(module)
        with (
            dropout.RefusingDrawsBySample(self._state.mesh) if checks else contextlib.nullcontext()
        ):
            yield
        self._has_checked_draws |= is_first

    def finish_forward(self, outputs: Iterable[Tensor]) -> None:
        if self._is_split:
            streams_of(self._state.mesh).finish()  # It may have ended on split activations.
            with _private.no_torch_function():
                nodes = [_private.node_of(_private.below_transforms(each)) for each in outputs]
            for node in filter(None, nodes):
                node.register_prehook(_refuse_second_order)

    def run_compiled(
        self, block: nn.Module, compiled: Forward, eager: Forward, args: Any, kwargs: Any
    ) -> Any:
        if not (self._is_split and self.is_active and block.training):
            return compiled(*args, **kwargs)
        known = self._draws.setdefault(block, {})
        return compiled_dropout.run(self._state, known, block, compiled, eager, args, kwargs)

    def before_recompute(self, block: nn.Module) -> None:
        dropout.restart(block)

    # Inside `gathered`

    @property
    def is_active(self) -> bool:
        return not self._state.is_off

    @contextlib.contextmanager
    def suspended(self, root: nn.Module) -> Iterator[None]:
        state = self._state
        if state.is_off or not state.is_planned:
            yield
            return
        tables = [_private.buffers_of(module) for module in root.modules()]
        buffers = [(t, k, v) for t in tables for k, v in t.items() if isinstance(v, DTensor)]
        for table, name, value in buffers:
            table[name] = _private.local(value)
        state.is_off = True
        try:
            yield
        finally:
            state.is_off = False
            for table, name, value in buffers:
                table[name] = value


def _hooks_of(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return _private.pre_hooks_of(module), _private.post_hooks_of(module)


@_private.opaque
def _refuse_second_order(_: Any) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "create_graph=True is not supported under tensor parallelism, where torch's second "
            "derivatives are wrong. Use a mesh with tensor=1."
        )
