"""Following whether activations are split, so that dropout draws from the right stream.

Features are split between a module's last colwise layer and its rowwise one. A sequence is split
from the style that splits it to the style that gathers it, which shows in what their hooks do to a
tensor. Compiled code runs none of this: see `compiled_dropout`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from shardwise import _private
from shardwise._comm.mesh import ParallelMesh
from shardwise._parallel.tensor.rng_streams import OWN, SHARED, streams_of
from shardwise._parallel.tensor.state import TENSOR, TensorState
from shardwise._spec.layout import Split

_BY_SAMPLE = ("DropPath", "StochasticDepth", "Dropout1d", "Dropout2d", "Dropout3d")
"""How the names of classes end that drop whole samples or channels, whatever the position."""


class _Region:
    def __init__(self, columns: Sequence[nn.Linear], mesh: ParallelMesh) -> None:
        self._streams, self._columns, self._passed = streams_of(mesh), len(columns), 0
        ranks = mesh.dims[TENSOR].size
        # A rank without features draws nothing, so it cannot tell whether the others did.
        self._is_blind = any(
            not Split((each.out_features,), ranks, 0).span(ranks - 1)[1] for each in columns
        )
        self._states: tuple[bytes, bytes] | None = None

    def after_column(self, module: Any, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or not module.training:
            return
        if isinstance(output, DTensor):
            self._passed += output.placements[0].is_shard()
        else:
            self._passed += output.size(-1) != module.out_features
        if self._passed == self._columns and self._states is None:
            self._states = self._streams.enter_features()

    def leave(self, *_: Any) -> None:
        if torch.compiler.is_compiling() or self._states is None:
            return
        states, self._states = self._states, None
        self._streams.leave_features(*states, is_blind=self._is_blind)

    def begin(self, *_: Any) -> None:
        """The last call may have raised, as a recomputation does once it has what it needs."""
        if not torch.compiler.is_compiling():
            self._passed, self._states = 0, None


def attach(
    parent: nn.Module, columns: Sequence[nn.Linear], row: nn.Module, mesh: ParallelMesh
) -> None:
    region = _Region(columns, mesh)
    for column in columns:
        column.register_forward_hook(region.after_column)
    row.register_forward_pre_hook(region.leave)
    parent.register_forward_pre_hook(region.begin)
    parent.register_forward_hook(region.leave)


def restart(block: nn.Module) -> None:
    """Before a recomputation, which calls the block's forward without its hooks."""
    for hook in _private.pre_hooks_of(block).values():
        if getattr(hook, "__func__", None) is _Region.begin:
            hook()


def _tensors(*values: Any) -> list[Tensor]:
    return [each for each in values if isinstance(each, Tensor)]


class _Observer:
    """Sees a module's inputs, or its outputs, before and after the hooks of its style."""

    def __init__(self, state: TensorState) -> None:
        self._state, self._streams = state, streams_of(state.mesh)
        self._before: list[tuple[torch.Size, bool]] = []

    def before_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            self._note(_tensors(*args, *kwargs.values()))

    def after_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            self._follow(module, _tensors(*args, *kwargs.values()))

    def before_outputs(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            self._note(_tensors(*output) if isinstance(output, tuple) else _tensors(output))

    def after_outputs(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            tensors = _tensors(*output) if isinstance(output, tuple) else _tensors(output)
            self._follow(module, tensors)

    def _note(self, tensors: list[Tensor]) -> None:
        self._before = [(each.shape, isinstance(each, DTensor)) for each in tensors]

    def _follow(self, module: nn.Module, tensors: list[Tensor]) -> None:
        for (shape, was_dtensor), tensor in zip(self._before, tensors, strict=False):
            stream = self._stream_for(module, shape, tensor, was_dtensor=was_dtensor)
            if stream is not None:
                if module.training:
                    self._switch(stream)
                return

    def _stream_for(
        self, module: nn.Module, before: torch.Size, tensor: Tensor, *, was_dtensor: bool
    ) -> int | None:
        """`None` if the tensor does not tell, or if it is the features that are split."""
        if isinstance(tensor, DTensor):
            dim = getattr(tensor.placements[0], "dim", None)
            if dim is None:
                return SHARED
            return None if dim % tensor.dim() == tensor.dim() - 1 else OWN
        if len(before) != tensor.dim() or before == tensor.shape:
            return SHARED if was_dtensor else None
        dim = next(dim for dim, length in enumerate(before) if length != tensor.size(dim))
        if dim == tensor.dim() - 1:
            return None
        if tensor.size(dim) > before[dim]:
            return SHARED
        if before[dim] == 1:
            return SHARED  # As the first rank takes it, whose part is all of it.
        ranks = self._state.axis.ranks
        if before[dim] % ranks and not self._state.is_planned:
            raise ValueError(
                f"A {type(module).__name__} splits a length of {before[dim]} among {ranks} ranks, "
                "and torch's styles would take the plain parts for equal ones. Pad it to a "
                f"multiple of {ranks}, pass use_local_output=False, or use tensor_plan."
            )
        return OWN

    def _switch(self, stream: int) -> None:
        if (
            stream == OWN
            and self._state.drops_layers
            and self._state.mesh.comm.device.type == "cpu"
        ):
            raise ValueError(
                "With layerdrop and sequence parallelism on a CPU, the ranks of the tensor axis "
                "would skip different layers. Set layerdrop to 0."
            )
        self._streams.use(stream)


def follow_style(module: nn.Module, state: TensorState) -> None:
    """For a module that has the hooks of a style, whoever applied it."""
    observer = _Observer(state)
    module.register_forward_pre_hook(observer.before_inputs, prepend=True, with_kwargs=True)
    module.register_forward_pre_hook(observer.after_inputs, with_kwargs=True)
    module.register_forward_hook(observer.before_outputs, prepend=True)
    module.register_forward_hook(observer.after_outputs)


class _BySample:
    """All parts of a sample's sequence must be dropped together."""

    def __init__(self, mesh: ParallelMesh) -> None:
        self._streams, self._outer = streams_of(mesh), SHARED

    def enter(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._outer = self._streams.current
            self._streams.use(SHARED)

    def leave(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._streams.use(self._outer)


def share_if_by_sample(module: nn.Module, mesh: ParallelMesh) -> None:
    if any(each.__name__.endswith(_BY_SAMPLE) for each in type(module).__mro__):
        hooks = _BySample(mesh)
        module.register_forward_pre_hook(hooks.enter)
        module.register_forward_hook(hooks.leave)


_DRAWS = {
    *("rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "dropout"),
    *("bernoulli", "bernoulli_", "uniform_", "normal", "normal_", "random_"),
}


class RefusingDrawsBySample(TorchFunctionMode):
    """For a first forward: on split activations, each part of a sample would get its own number."""

    def __init__(self, mesh: ParallelMesh) -> None:
        super().__init__()
        self._streams = streams_of(mesh)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_draw = getattr(func, "__name__", "") in _DRAWS and self._streams.current == OWN
        before = self._streams.state() if is_draw else None
        result = func(*args, **(kwargs or {}))
        if before is not None and self._streams.state() != before:
            shape = result.shape
            if shape in ((), (1,)) or (len(shape) > 2 and set(shape[1:]) == {1}):
                raise RuntimeError(
                    f"The model draws random numbers of shape {list(shape)} where its activations "
                    "are split along the tensor axis, so the ranks would treat the parts of one "
                    "sample differently. Draw them before the split, or on a split sequence in a "
                    "module whose class ends in DropPath."
                )
        return result
