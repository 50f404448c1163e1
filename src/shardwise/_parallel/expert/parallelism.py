"""Finding a model's experts, and putting the exchange in place of their forward."""

import copy
import functools
import inspect
import itertools
import weakref
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shardwise import _hf_conventions, _private, _quantized
from shardwise._comm.mesh import ParallelMesh, from_local
from shardwise._engine.runtime import runtime_of
from shardwise._files import checks
from shardwise._modules import module_state, parameter_table, weak_methods
from shardwise._parallel.expert import exchange, local
from shardwise._parallel.expert.arriving import Arriving
from shardwise._parallel.expert.axis import ExpertAxis
from shardwise._parallel.expert.exchange import Call, Exchange, ExchangeFunction, Layer
from shardwise._spec.buckets import Op
from shardwise._spec.dims import EXPERT
from shardwise._spec.inventory import Place
from shardwise._spec.param_spec import ModelSplit, ParamSpec
from shardwise._weights.parallelism import Parallelism
from shardwise._weights.unit import ShardedWeight, WeightState

Module = TypeVar("Module", bound=nn.Module)


def mark_experts(module: Module) -> Module:
    """Mark the experts of a model of your own for `expert_parallel`, and return them.

        self.experts = shardwise.mark_experts(MyExperts(...))

    They must follow transformers' convention. `forward(hidden, top_k_index, top_k_weights)` takes
    [tokens, width] and twice [tokens, k], and returns each token's weighted sum of its experts'
    outputs. The parameters have the experts along dim 0. `module.num_experts` is their number, and
    is this rank's number while the forward runs.
    """
    count = getattr(module, "num_experts", None)
    if type(count) is not int or not any(e.shape[:1] == (count,) for e in module.parameters(False)):
        raise ValueError(
            f"This {type(module).__name__} cannot be marked as experts. Give it num_experts, and "
            "parameters of its own that have that size along dim 0."
        )
    vars(module)[_hf_conventions.MARKED_AS_EXPERTS] = True
    return module


def experts_in(model: nn.Module) -> Iterator[nn.Module]:
    """Each layer's experts, or the outermost of PEFT's wrappers around them."""
    for child in model.children():
        yield from [child] if _hf_conventions.adapted_experts(child) else experts_in(child)


def places_of(module: nn.Module) -> dict[Place, tuple[ModelSplit, ...]]:
    """How all the weights under such a module are split."""
    lists = (each for each in module.modules() if isinstance(each, nn.ModuleList))
    if not all(map(_quantized.schemes_of, lists)):
        raise ValueError(
            f"expert_parallel cannot divide a {type(module).__name__}, which has a list of "
            "modules. Its experts must be stacked along dim 0 of its parameters."
        )
    found: dict[tuple[nn.Module, str], tuple[ModelSplit, ...]] = {}
    for owner in module.modules():
        for name, each in _private.parameters_of(owner).items():
            if each is not None and not each.dim():
                raise ValueError(f"expert_parallel cannot divide the scalar {name}. Give it a dim.")
            if each is not None:
                found[owner, name] = (ModelSplit(EXPERT, 0),)
    return found


class ExpertParallelism(Parallelism):
    """For the experts of one layer."""

    exchanges = True

    def __init__(
        self, mesh: ParallelMesh, axis: ExpertAxis, module: nn.Module, *, overlaps: bool
    ) -> None:
        self.mesh, self._overlaps = mesh, overlaps
        experts = _hf_conventions.adapted_experts(module)[-1]
        self.layer = Layer(axis, experts.num_experts)  # type: ignore[arg-type]
        self.outermost, self._experts = weakref.ref(module), weakref.ref(experts)

    def module(self) -> Any:
        """The outermost of PEFT's wrappers around the experts, or else the experts."""
        return self._experts() if (found := self.outermost()) is None else found

    @property
    def is_gone(self) -> bool:  # type: ignore[override]
        return self._experts() is None

    def __deepcopy__(self, memo: dict[int, Any]) -> "ExpertParallelism":
        new = memo[id(self)] = copy.copy(self)
        new.layer = copy.deepcopy(self.layer, memo)
        if not self.is_gone:
            modules: Any = copy.deepcopy((self.module(), self._experts()), memo)
            new.outermost, new._experts = map(weakref.ref, modules)
        return new

    def _chain(self) -> list[Any]:
        return _hf_conventions.adapted_experts(self.module())

    def attach(self, modules: Collection[nn.Module]) -> None:
        chain = self._chain()
        for owner in chain[0].modules():
            for weight in parameter_table.weights_of(owner).values():
                if not local.is_per_expert(chain, owner, weight.shard):
                    self.layer.shared.add(weight.name)
        for each in chain:
            module_state.of(each).calls.own_methods["forward"] = weak_methods.bind(_forward, each)

    def exchanged_weights(self) -> list[ShardedWeight]:
        weights = module_state.of(self._chain()[0]).weights
        return sorted(weights, key=lambda each: (each.unit_id, each.index))

    def start(self, kind: int, own: Any = None) -> Exchange:
        return Exchange(self.layer, self._chain(), self.exchanged_weights(), kind, own)

    def serve(self, op: Op) -> None:
        started = self.start(op.mask)
        try:
            started.forward() if op.mask == exchange.FORWARD else started.backward(None, 0)
        except Exception as error:
            if self.mesh.comm.watchdog.broken:
                raise
            # This rank may be closing the pass already. It goes on serving, and the close raises.
            collectives = runtime_of(self.exchanged_weights()[0]).passes.collectives
            collectives.serving_error = collectives.serving_error or error
        self.layer.axis.wait()

    def call(self, hidden: Tensor, index: Tensor, factors: Tensor) -> Tensor:
        weights, layer = self.exchanged_weights(), self.layer
        module: Any = self.module()
        runtime = module_state.of(module).runtime
        anchors = runtime.open_for(list(dict.fromkeys(weight.unit for weight in weights)))
        if (
            hidden.dim() != 2
            or index.shape != factors.shape
            or index.shape[:-1] != hidden.shape[:1]
        ):
            raise ValueError(
                f"Under expert_parallel, a {type(module).__name__} takes [tokens, width] and twice "
                f"[tokens, k], and got {[list(each.shape) for each in (hidden, index, factors)]}."
            )
        with _private.hidden():
            experts, order = index.reshape(-1).long().sort(stable=True)
            ends = torch.arange(layer.axis.ranks + 1, device=index.device) * layer.split.chunk
            ends = torch.searchsorted(experts, ends.clamp(max=layer.split.numel))
            starts = ends.tolist()  # The layer's one wait for the device.
        if (starts[0], starts[-1]) != (0, len(experts)):
            raise ValueError(
                f"expert_parallel: a token chose none of the {layer.split.numel} experts."
            )
        device = hidden.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        settings = local.Settings(
            hidden.shape[1],
            checks.dtype_name(hidden.dtype),
            "" if autocast is None else checks.dtype_name(autocast),
            tuple(map(local.active_adapters, self._chain()[:-1])),
        )
        with_grad = torch.is_grad_enabled() and (hidden.requires_grad or bool(anchors))
        call = Call(settings, [b - a for a, b in itertools.pairwise(starts)], with_grad)
        sources = order // max(index.shape[1], 1)
        start = functools.partial(_start, module)
        rows = ExchangeFunction.apply(start, call, hidden, sources, experts, weights, *anchors)

        def finish() -> Tensor:
            with _private.hidden():
                layer.axis.wait()
            results = rows[order.argsort()].view(*index.shape, hidden.shape[1])
            return (results * factors[..., None]).sum(1).to(hidden.dtype)

        # A compiled block has taken the wrappers off its modules.
        if self._overlaps and _private.CALL in vars(module):
            return Arriving.of(finish, hidden.shape, hidden)
        return finish()

    # Reads of the experts' weights outside their forward

    def to_module(self, spec: ParamSpec, unsharded: Tensor) -> Tensor:
        placements = [spec.model_splits[0].placement]
        value = from_local(unsharded, self.mesh.model_mesh, placements, spec.shape)
        if value.requires_grad:
            value.register_hook(functools.partial(_refuse_gradient, spec.name))
        return value

    def full_to_module(self, spec: ParamSpec, full: Tensor) -> Tensor:
        return full

    @property
    def is_active(self) -> bool:
        return True

    def needs_wrapping(self, spec: ParamSpec) -> bool:
        return False


def _refuse_gradient(name: str, grad: Tensor | None) -> None:
    """DTensor would take it to be the same on all the ranks that divide the experts."""
    if grad is not None:
        raise RuntimeError(
            f"Under expert_parallel, {name} cannot get a gradient from a use outside the experts' "
            "forward. Detach it there, or compute that term after the model has returned."
        )


def parallelism_of(module: nn.Module) -> Any:
    """That of experts which are sharded already, or `None`."""
    state = module_state.find(_hf_conventions.adapted_experts(module)[-1])
    return state.units[0].parallelism if state is not None and state.units else None


def _start(module: nn.Module, kind: int, own: Any) -> Exchange:
    """This keeps the module alive for backward."""
    return parallelism_of(module).start(kind, own)


@_private.opaque
def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    state, stock = module_state.of(module), type(module).forward
    if all(weight.state is WeightState.FULL for weight in state.weights):
        return stock(module, *args, **kwargs)
    parallelism = parallelism_of(module)
    if parallelism.module() is not module:  # Adapters have been taken off.
        parallelism.outermost = weakref.ref(module)
    pairs = (pair for each in module.modules() for pair in _places(each))
    if any(value is not weight.shard for weight, value in pairs):
        raise RuntimeError(
            "Under expert_parallel, experts compute with their own shards, so functional_call "
            "cannot replace those, and shardwise.gathered() must cover all of a layer's or none."
        )
    experts = _hf_conventions.adapted_experts(module)[-1]
    kind: Any = type(experts)
    return parallelism.call(*_signature(kind).bind(experts, *args, **kwargs).args[1:])


def _places(module: nn.Module) -> Iterator[tuple[ShardedWeight, Any]]:
    table = _private.parameters_of(module)
    return ((w, dict.get(table, name)) for name, w in parameter_table.weights_of(module).items())


@functools.cache
def _signature(kind: Any) -> inspect.Signature:
    return inspect.signature(kind.forward)
