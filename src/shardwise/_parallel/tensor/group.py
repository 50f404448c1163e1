"""The ranks along the tensor axis, which compute one batch together and must stay alike."""

import contextlib
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _generators, _private
from shardwise._comm.mesh import ParallelMesh
from shardwise._comm.votes import Vote
from shardwise._modules import module_state
from shardwise._parallel.tensor import dropout, uneven
from shardwise._parallel.tensor.replicated_grads import sample
from shardwise._parallel.tensor.rng_streams import streams_of

_SAMPLES = 64


@dataclass(eq=False)
class TensorGroup:
    mesh: ParallelMesh
    is_planned: bool = False
    """Whether the styles' hooks are from a `tensor_plan`, so that they can be switched off."""
    is_off: bool = False
    checks_batches: bool = False
    checked: set[Any] = field(default_factory=set)
    """The kinds of call whose batches have been compared."""
    uneven_dims: tuple[int, ...] = ()
    """Those along which some activation has been cut unevenly."""
    has_checked_draws: bool = False
    """Whether a training forward has shown that its random numbers suit their streams."""
    drops_layers: bool = False
    """Whether a module has transformers' `layerdrop`, which draws from the host's generator."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorGroup":
        """A copy of a model has shards, even if it is made inside `gathered`."""
        return replace(self, is_off=False, checked=set())

    def align(self, kind: Any, arguments: Callable[[], Iterable[Tensor]]) -> None:
        """Before a forward: all draw the first rank's random numbers, and have the same batch."""
        axis = self.mesh.tensor
        if axis.ranks == 1:
            return
        self.finish()
        with _private.hidden():
            own = [*_generators.defaults(self.mesh.comm.device), *_generators.OUTSIDE_TORCH]
            vote = Vote({"state": (axis.rank, [each.get() for each in own])}, {})
            # Only once for each kind of call, since it waits for the device.
            if self.checks_batches and kind is not None and kind not in self.checked:
                for index, value in enumerate(_fingerprint(arguments())):
                    vote.lowest.update({(index, 1): value, (index, -1): -value})
            verdict = axis.control.agree(vote, "the others along the tensor axis").lowest
            for generator, state in zip(own, verdict.pop("state")[1], strict=True):
                generator.set(state)
        spans = [(low, -verdict[key[0], -1]) for key, low in verdict.items() if key[1] == 1]
        if any(
            high - low > (0.01 * max(abs(low), 1) if type(low) is float else 0)
            for low, high in spans
        ):
            raise ValueError(
                f"The ranks {axis.members} compute one batch together along the tensor axis, and "
                f"were given different ones. Divide the data among {self.mesh.data_ranks} ranks: "
                f"with shardwise.mesh, this rank's index is dist.get_rank() // {axis.ranks}."
            )
        self.checked.add(kind)

    def finish(self) -> None:
        """After a forward, which may have ended on split activations."""
        if self.mesh.tensor.ranks > 1:
            streams_of(self.mesh).finish()


def _fingerprint(tensors: Iterable[Tensor]) -> list[float]:
    """Floating-point values may differ in their last bits, if another model has made them."""
    exact, samples = 0, list[float]()
    for each in tensors:
        if type(each) is not Tensor or each.is_meta or each.layout != torch.strided:
            continue
        exact = zlib.crc32(repr(each.shape).encode(), exact)
        flat = each.reshape(-1)
        if each.is_floating_point():
            samples += sample(flat, _SAMPLES).float().nan_to_num().tolist()
        elif not each.is_complex():
            exact = zlib.crc32(flat.cpu().numpy().tobytes(), exact)
    return [exact, *samples]


class Switched:
    """A hook of a style, which a model with whole weights has no use for."""

    def __init__(self, hook: Callable[..., Any], group: TensorGroup) -> None:
        self.hook, self.group = hook, group

    def __call__(self, *given: Any) -> Any:
        return None if self.group.is_off else self.hook(*given)


def _has_style(module: nn.Module) -> bool:
    hooks = (*_private.pre_hooks_of(module).values(), *_private.post_hooks_of(module).values())
    homes = (getattr(each, "__module__", None) or "" for each in hooks)
    return (
        any(isinstance(each, Switched) for each in hooks)
        or any(each.startswith("torch.distributed.tensor.") for each in homes)
        or _dim_of(module) is not None
    )


def attach(modules: Collection[nn.Module], group: TensorGroup) -> None:
    """What follows from how the weights are cut, whoever has cut them."""
    if group.mesh.tensor.ranks == 1:
        return
    for module in modules:
        if _has_style(module):
            dropout.follow_style(module, group)
        dropout.share_if_by_sample(module, group.mesh)
        group.drops_layers |= bool(vars(module).get("layerdrop"))
    for module in modules:
        layers = [(each, dim) for each in module.children() if (dim := _dim_of(each)) is not None]
        if sum(dim for _, dim in layers) == 1:
            layers.sort(key=lambda each: each[1])
        columns: list[Any] = []
        for layer, dim in layers:
            if dim == 0:
                columns.append(layer)
                continue
            uneven.attach_to_rowwise(layer, group)
            layer.register_forward_hook(_finish_sum)
            if columns:
                dropout.attach(module, columns, layer, group.mesh)
            columns = []


def _finish_sum(module: nn.Module, args: Any, output: Any) -> None:
    """A recomputation may stop before it uses the sum, which would then leak."""
    if not torch.compiler.is_compiling():
        _private.finish_pending(output)


def _dim_of(module: nn.Module) -> int | None:
    """Along which a linear layer's weight is cut."""
    weight = (
        module_state.weights_of(module).get("weight") if isinstance(module, nn.Linear) else None
    )
    return weight.cut.dim if weight and weight.cut else None


def refuse_wrappers(modules: Mapping[nn.Module, str]) -> None:
    """An adapter would add its whole output to the part that the layer inside it gives."""
    for module, name in modules.items():
        if module_state.find(module) is None and any(
            _dim_of(e) is not None for e in module.children()
        ):
            raise ValueError(
                f"{name} wraps a layer that tensor parallelism has split, as an adapter does. "
                "Use a mesh with tensor=1, or adapt only layers outside the plan."
            )


@contextlib.contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """Inside `gathered`: a model that is whole computes without the other ranks."""
    groups = {
        state.group
        for module in model.modules()
        if (state := module_state.find(module)) and state.group and state.group.is_planned
        if not state.group.is_off and _is_whole(module_state.root_of(module), model)
    }
    tables = [_private.buffers_of(module) for module in model.modules()] if groups else []
    spread = [(t, k, v) for t in tables for k, v in t.items() if isinstance(v, DTensor)]
    for table, name, value in spread:
        table[name] = _private.local(value)
    for group in groups:
        group.is_off = True
    try:
        yield
    finally:
        for group in groups:
            group.is_off = False
        for table, name, value in spread:
            table[name] = value


def _is_whole(root: nn.Module, model: nn.Module) -> bool:
    return any(each is root for each in model.modules())
