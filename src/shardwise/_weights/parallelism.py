"""The hooks through which a kind of model parallelism joins in.

The sharding plan says how each weight is split. Everything else about a kind of parallelism, such
as its collectives on activations, goes into a subclass of `Parallelism` under `_parallel/`.
"""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from shardwise._spec.buckets import Op
from shardwise._spec.param_spec import ModelSplit, ParamSpec

Forward = Callable[..., Any]


class Parallelism:
    """One object serves a call of `shard`, and is copied with the model.

    This base class is no model parallelism.
    """

    context_size = 1
    """How many of the ranks that shard take the same batch."""

    # While the model is sharded

    def attach(self, modules: Collection[nn.Module]) -> None:
        """Add hooks to newly sharded modules."""

    def check_new_modules(self, modules: Mapping[nn.Module, str]) -> None:
        """May refuse modules that were added after sharding. Gets all, with their names."""

    def splits_of(self, parameter: Tensor) -> tuple[ModelSplit, ...] | None:
        """How a DTensor that the user has made is split, if this kind of parallelism knows it."""
        return None

    def note_weight(self, spec: ParamSpec, parameter: Tensor) -> None:
        """Sees each parameter just before its shard replaces it."""

    # For each weight
    def wraps(self, spec: ParamSpec) -> bool:
        """Whether modules get the weight through `to_module`."""
        return bool(spec.model_splits)

    def to_module(self, spec: ParamSpec, unsharded: Tensor) -> Tensor:
        """What a module computes with."""
        raise NotImplementedError

    def full_to_module(self, spec: ParamSpec, full: Tensor) -> Tensor:
        """As `to_module`, from the full weight, which `gathered` or `functional_call` supplies."""
        raise NotImplementedError

    def check_gradients(self, grads: Iterable[tuple[ParamSpec, Tensor]]) -> None:
        """Sees a unit's unsharded gradients before their reduce-scatter, and may raise."""

    # For each call

    def start_forward(self, key: object, inputs: Callable[[], Iterable[Tensor]]) -> None:
        """All ranks have entered a forward. `key` tells kinds of call on the root module apart."""

    def around_call(self, module: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Around each call of a module that heads a unit, or that is called from outside."""
        return contextlib.nullcontext()

    def wrap_call(
        self, module: nn.Module, function: Forward, *, is_forward: bool, is_outermost: bool
    ) -> Forward:
        """What to call in place of `function`, at the same places, after the arguments' casts."""
        return function

    def finish_forward(self, outputs: Iterable[Tensor]) -> None:
        """The call that started the forward is over. It has no outputs if it raised."""

    def run_compiled(
        self, block: nn.Module, compiled: Forward, eager: Forward, args: Any, kwargs: Any
    ) -> Any:
        """Call a compiled block. `eager` is its forward without our compilation."""
        return compiled(*args, **kwargs)

    def before_recompute(self, block: nn.Module) -> None:
        """Recomputation is about to call the block's forward without the block's hooks."""

    # For weights that compute for other ranks

    exchanges = False
    """Whether the weights are all-gathered only by an exchange: see `_engine/schedule.py`."""

    is_gone = False
    """Whether the module that would serve an exchange has been freed."""

    def exchanged_weights(self) -> list[Any]:
        """The `ShardedWeight`s that an exchange all-gathers."""
        raise NotImplementedError

    def serve(self, op: Op) -> None:
        """Take part in an exchange that only other ranks need."""
        raise NotImplementedError

    # Inside `gathered`
    @property
    def is_active(self) -> bool:
        """Whether modules expect split weights now."""
        return False

    def needs_wrapping(self, spec: ParamSpec) -> bool:
        """Whether modules cannot compute with this weight as a plain full tensor now."""
        return self.is_active and self.wraps(spec)

    def suspended(self, root: nn.Module) -> contextlib.AbstractContextManager[None]:
        """While the entire model has full weights, so that one rank may call it alone."""
        return contextlib.nullcontext()
