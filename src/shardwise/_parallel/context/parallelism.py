"""Context parallelism, as the hooks that the rest of shardwise calls."""

import functools
import sys
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise import _hf_conventions, _private, _quantized
from shardwise._comm import barrier
from shardwise._comm.communicator import Axis
from shardwise._comm.mesh import ParallelMesh
from shardwise._modules import module_state, parameter_table
from shardwise._parallel import same_inputs
from shardwise._parallel.context import attention, compiled, dispatch, rules
from shardwise._parallel.context.axis import CONTEXT, ContextAxis
from shardwise._parallel.context.part import SequencePart, Tokens, counting_copy, entire_of
from shardwise._parallel.expert.arriving import arrived
from shardwise._parallel.tensor.parallelism import TensorParallelism
from shardwise._transforms.precision.casts import Cast, tensors_in
from shardwise._weights.parallelism import Forward, Parallelism

_TOKENS = "_shardwise_tokens"
_READ_SECONDS = 60
_outputs: "weakref.WeakKeyDictionary[Axis, int]" = weakref.WeakKeyDictionary()
"""How many parts have left models on each axis. That names them alike on its ranks."""


class ContextParallelism(Parallelism):
    """Owns the context axis, and what has been checked or found out on the first calls."""

    def __init__(self, mesh: ParallelMesh, axis: Axis) -> None:
        self._mesh, self._context = mesh, ContextAxis(axis)
        self.context_size = axis.ranks
        self._compared: set[object] = set()
        self._sequences = 0
        """How many inputs of blocks have had the shape of a sequence."""
        self._compiled: dict[tuple[int, bool], list[str]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "ContextParallelism":
        return ContextParallelism(self._mesh, self._context.axis)

    def attach(self, modules: Collection[nn.Module]) -> None:
        super().attach(modules)
        _patch_transformers()
        context = self._context
        # Connect now, so that NCCL takes its memory before the activations do.
        if CONTEXT not in context.axis.groups:
            context.all_to_all(torch.zeros(context.ranks, device=self._mesh.comm.device))
        for module in filter(_has_own_kernel, modules):
            run_on_own_tokens(module)

    def start_forward(self, key: object, inputs: Callable[[], Iterable[Tensor]]) -> None:
        super().start_forward(key, inputs)
        is_first = key is not None and key not in self._compared
        same_inputs.align(self._mesh, self._context.axis, CONTEXT, inputs(), by_values=is_first)
        self._compared.add(key)

    # Where the sequence is split, and where it leaves the model

    def wrap_call(
        self, module: nn.Module, function: Forward, *, is_forward: bool, is_outermost: bool
    ) -> Forward:
        state = module_state.of(module)
        if is_forward and state.block.is_block:
            function = functools.partial(self._run_block, module, function)
        elif is_forward and state.block.encloses_blocks:
            function = functools.partial(self._run_enclosing, module, function)
        if is_outermost and _private.current_task() == _private.NO_TASK:
            function = functools.partial(self._run_outermost, module, function)
        if is_forward and state.block.encloses_blocks:
            function = functools.partial(_without_cache, module, function)
        return function

    def _run_enclosing(
        self, module: nn.Module, function: Forward, /, *args: Any, **kwargs: Any
    ) -> Any:
        """A layer with streams may have blocks inside it, which are not given the positions."""
        if args and _is_sequence(args[0], kwargs.get("position_ids")) and args[0].dim() == 4:
            return self._run_block(module, function, *args, **kwargs)
        return function(*args, **kwargs)

    def _run_block(self, block: nn.Module, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """The first argument of the shape [batch, tokens, width] is split. Any choice is exact."""
        is_checkpointed = block.training and getattr(block, "gradient_checkpointing", False)
        if is_checkpointed and module_state.of(block).block.recomputes:
            raise ValueError(
                "Under context parallelism, recompute= and gradient_checkpointing_enable() cannot "
                "both be on. Call gradient_checkpointing_disable()."
            )
        given, part = [*args, *kwargs.values()], None
        fits = functools.partial(_is_sequence, positions=kwargs.get("position_ids"))
        hidden: Any = kwargs.get("hidden_states", next(filter(fits, given), None))
        self._sequences += fits(hidden)
        if module_state.of(block).runtime.is_calling_alone or _hf_conventions.holds_cache(given):
            change = entire_of
        elif (
            isinstance(hidden, SequencePart)
            or not fits(hidden)
            or hidden.shape[1] < self._context.ranks
        ):
            change = None
        else:
            tokens = Tokens(self._context, 1, hidden.shape[1])
            part = SequencePart.of(counting_copy(tokens.own(hidden)), tokens)
            change = lambda each: part if each is hidden else each  # noqa: E731
        if change is not None:
            args, kwargs = tuple(map(change, args)), {k: change(v) for k, v in kwargs.items()}
        version = None if part is None else _private.version(part.local)
        dispatch.running.append(type(block).__name__)
        try:
            output = function(*args, **kwargs)
        finally:
            dispatch.running.pop()
        if part is not None and _private.version(part.local) != version:
            hidden.copy_(part.entire())  # The caller must see the edit.
        return output

    def _run_outermost(
        self, module: nn.Module, function: Forward, /, *args: Any, **kwargs: Any
    ) -> Any:
        state, axis = module_state.of(module), self._context
        if state.runtime.is_calling_alone:
            return function(*args, **kwargs)
        args, kwargs = _Inputs(axis)((args, kwargs))
        sequences, losses = self._sequences, axis.losses
        output = function(*args, **kwargs)
        if state.root() is module and state.calls.depth and not (sequences or self._sequences):
            raise ValueError(
                "The mesh has a context axis, and no block of this model is given a tensor of the "
                "shape [batch, tokens, width] to split. Name its blocks with units=, or use a mesh "
                "with context=1."
            )
        axis.before_late_gather = _ReadBarrier(axis)
        parts = [e for e in tensors_in(output, objects=False) if isinstance(e, SequencePart)]
        logits = max(parts, key=Tensor.numel) if parts and axis.losses > losses else None
        if logits is not None:
            logits.before_gathering = axis.before_late_gather
        return _Outputs(logits)(output) if parts else output

    def run_compiled(
        self, block: nn.Module, compiled_forward: Forward, eager: Forward, args: Any, kwargs: Any
    ) -> Any:
        if not any(isinstance(each, SequencePart) for each in (*args, *kwargs.values())):
            return super().run_compiled(block, compiled_forward, eager, args, kwargs)
        state = module_state.of(block)
        if state.block.is_compiled_by_user:
            raise ValueError(
                "Under context parallelism, compile the blocks with compile=True, and not yourself."
            )
        key, forward = (state.position, block.training), functools.partial(eager, *args, **kwargs)
        if key not in self._compiled:
            # What the trial saves must not count for a recomputation, which skips the trial.
            with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: _):
                self._compiled[key] = compiled.find(self._context, block, forward)
        return compiled.run(block, self._compiled[key], forward)


class ContextAndTensorParallelism(ContextParallelism, TensorParallelism):
    def __init__(self, mesh: ParallelMesh, axis: Axis) -> None:
        TensorParallelism.__init__(self, mesh)
        ContextParallelism.__init__(self, mesh, axis)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ContextAndTensorParallelism":
        new = ContextAndTensorParallelism(self._mesh, self._context.axis)
        vars(new).update(vars(TensorParallelism.__deepcopy__(self, memo)))
        return new


def _is_sequence(value: Any, positions: Any) -> bool:
    """Only the positions tell [batch, tokens, streams, width] from a convolution's feature map."""
    if type(value) not in (Tensor, SequencePart) or not value.is_floating_point():
        return False
    has_streams = value.dim() == 4 and isinstance(positions, Tensor)
    return value.dim() == 3 or (has_streams and positions.shape[-1:] == value.shape[1:2])


def _without_cache(module: nn.Module, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """A cache of keys and values needs all tokens, and a loss needs no cache."""
    needs_none = torch.is_grad_enabled() or kwargs.get("labels") is not None
    if needs_none and _hf_conventions.fills_cache(module, args, kwargs):
        kwargs["use_cache"] = False
    return function(*args, **kwargs)


class _Inputs(Cast):
    """Averages the gradients of the model's inputs along the axis."""

    def __init__(self, axis: ContextAxis) -> None:
        super().__init__(None)
        self._axis = axis

    def __call__(self, value: Any, depth: int = 3) -> Any:
        return super().__call__(value, depth)

    def _tensor(self, value: Tensor, dtype: torch.dtype | None) -> Tensor:
        needs_mean = type(value) is Tensor and value.requires_grad and torch.is_grad_enabled()
        return self._axis.with_mean_gradient(value) if needs_mean else value


class _Outputs(Cast):
    """Gathers all parts but one, which is too large for that unless somebody reads it."""

    def __init__(self, kept: Tensor | None) -> None:
        super().__init__(None)
        self._kept = kept

    def _tensor(self, value: Tensor, dtype: torch.dtype | None) -> Tensor:
        return value if value is self._kept else entire_of(value)


class _ReadBarrier:
    """Before an output is gathered. A rank that reads it alone gets an error, and does not hang."""

    def __init__(self, axis: ContextAxis) -> None:
        _outputs[axis.axis] = _outputs.get(axis.axis, 0) + 1
        self._axis, self._name, self._reads = axis, f"output-{_outputs[axis.axis]}", 0

    def __call__(self) -> None:
        axis, self._reads = self._axis, self._reads + 1
        name, store = f"{self._name}-{self._reads}", axis.axis.control.store
        seconds = min(_READ_SECONDS, axis.comm.watchdog.timeout / 4)
        try:
            if not axis.axis.control.is_fake:
                barrier.wait(store, name, axis.ranks, seconds)
        except dist.DistStoreError:
            store.add(f"{name}-arrived", axis.ranks)  # So that a rank that comes later fails too.
            raise RuntimeError(
                "This rank reads the logits alone, and each rank along context holds a part of "
                "them. Read them on all of those ranks, as in `logits = output.logits.clone()`."
            ) from None


def _patch_transformers() -> None:
    table = getattr(sys.modules.get("transformers.modeling_utils"), "ALL_ATTENTION_FUNCTIONS", None)
    if table is not None and "get_interface" not in vars(table):
        table.get_interface = attention.around_get_interface(table.get_interface)


# Modules that treat each token alone, in kernels or collectives that no rule can see into


def _has_own_kernel(module: nn.Module) -> bool:
    weights = parameter_table.weights_of(module).values()
    is_split = any(not e.sums_gradient for weight in weights for e in weight.spec.model_splits)
    package = type(module).__module__.partition(".")[0]
    is_quantized = isinstance(module, nn.Linear) and package in ("bitsandbytes", "torchao")
    is_quantized |= bool(_quantized.schemes_of(module)) and isinstance(module, nn.Linear)
    return is_split or is_quantized or bool(_hf_conventions.adapted_experts(module))


def run_on_own_tokens(module: nn.Module) -> None:
    module.register_forward_pre_hook(_to_own_tokens, prepend=True, with_kwargs=True)
    module.register_forward_hook(_to_parts)


def _to_own_tokens(module: nn.Module, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return None
    given = [*args, *kwargs.values()]
    part = next((each for each in given if isinstance(each, SequencePart)), None)
    if part is None or part.tokens.dim == part.dim() - 1:
        vars(module)[_TOKENS] = None
        change = entire_of
    else:
        vars(module)[_TOKENS] = part.tokens
        change = functools.partial(rules.own_tokens, tokens=part.tokens, ndim=part.dim())  # type: ignore[assignment]
    return tuple(map(change, args)), {key: change(each) for key, each in kwargs.items()}


def _to_parts(module: nn.Module, args: Any, output: Any) -> Any:
    tokens = None if torch.compiler.is_compiling() else vars(module).pop(_TOKENS, None)
    if tokens is None:
        return None
    output = _private.waited(arrived(output))
    if not _private.is_plain(output) or output.shape[tokens.dim] != tokens.own_size:
        raise ValueError(
            f"Under context parallelism, a {type(module).__name__} must return a plain tensor with "
            "the tokens that it was given. Leave sequence parallelism out of tensor_plan, and keep "
            "use_local_output=True."
        )
    return SequencePart.of(output, tokens)
