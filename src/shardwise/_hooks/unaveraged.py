"""Refusing plain parameters that train with a sharded model, and whose gradients nobody averages.

Each rank would step them with its own gradients, so their copies would drift apart in silence.
"""

import gc
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._eager import meshes
from shardwise._engine.agreement import BACKWARD
from shardwise._engine.runtime import Runtime, runtime_of
from shardwise._hooks import backward_graph
from shardwise._modules import late_parameters, module_state, outer_modules
from shardwise._weights.replaced import ReplacedParameter
from shardwise._weights.unit import ShardedWeight, weight_of

_accepted: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()
"""By id, the parameters that a search has found to be looked after."""
_searched_at = 0
"""How many weights had been sharded at the last search for wrappers."""


class Graph:
    """What a backward reaches, together with the backwards that checkpointing runs inside it."""

    def __init__(self) -> None:
        self._runtimes: dict[Runtime, None] = {}
        self._plain: list[Tensor] = []

    def check(
        self, roots: Sequence[Any], inputs: Sequence[Any], reached: backward_graph.Reached
    ) -> None:
        """Before one of those backwards starts. If it has `inputs`, only those get gradients."""
        wanted = backward_graph.leaf_ids(inputs)
        plain = self._note(reached, wanted)
        if not plain and not self._plain:
            return
        runtime = next(filter(_has_data_ranks, self._runtimes), None)
        if plain and runtime is not None:
            # A frontier stands for all outputs of its call, and this backward may not need all.
            plain = self._note(backward_graph.walk(roots, is_exact=True), wanted)
        self._plain += plain
        if runtime is not None and (found := among(self._plain)):
            error = _refusal(found[0], "is in the same backward graph as a sharded model")
            if not runtime.in_backward:  # Else the failure of that pass tells the others.
                runtime.passes.agree_on(BACKWARD, error=error)
            raise error

    def _note(self, reached: backward_graph.Reached, wanted: set[int]) -> list[Tensor]:
        """Note the sharded models that it has. Returns the parameters that may be unaveraged."""
        for passes in reached.passes:
            for runtime in meshes.runtimes():
                if runtime.passes is passes:
                    self._runtimes[runtime] = None
        for weight in filter(None, map(weight_of, reached.leaves)):
            self._runtimes[runtime_of(weight)] = None
        return [e for e in reached.leaves if (not wanted or id(e) in wanted) and _is_unknown(e)]


def _has_data_ranks(runtime: Runtime) -> bool:
    units = runtime.registry.alive().values()
    return any(unit.mesh.dims.data_size > 1 for unit in units)


def check_optimizer(weights: Sequence[ShardedWeight], others: Iterable[Tensor]) -> None:
    """Before a step, for parameters that share no graph with the shards, only their optimizer.

    It does not ask which have gradients, since that may differ between ranks.
    """
    others = list(others)
    for each in (each for each in others if type(each) is Tensor and each.requires_grad):
        if any(weight.mesh.dims.data_size > 1 for weight in weights):
            raise RuntimeError(
                f"A plain tensor of shape {list(each.shape)} is in the same optimizer as a sharded "
                "model, and its gradients would not be averaged over the ranks. Make it an "
                "nn.Parameter of the model. If each rank keeps its own, give it its own optimizer."
            )
    plain = [each for each in others if _is_unknown(each)]
    if (
        plain
        and any(weight.mesh.dims.data_size > 1 for weight in weights)
        and (found := among(plain))
    ):
        raise _refusal(found[0], "is in the same optimizer as a sharded model")


def check_plain_optimizer(parameters: Iterable[Tensor]) -> None:
    """Before a step without shards, for a wrapper whose parameters no call has sharded."""
    unknown = [each for each in parameters if _is_unknown(each)]
    ids = set(map(id, unknown))
    if ids and _searched_at != ShardedWeight.count and any(map(_has_data_ranks, meshes.runtimes())):
        _find_earlier_wrappers(_modules(_heap(unknown)))
    for wrapper in list(outer_modules.wrappers) if ids else ():
        own = [each for each in wrapper.parameters() if id(each) in ids]
        states = module_state.with_weights_under(wrapper) if own else ()
        if any(each.mesh.dims.data_size > 1 for each in states) and (found := among(own)):
            raise _refusal(found[0], "trains beside a sharded model")


def _find_earlier_wrappers(modules: list[nn.Module]) -> None:
    """Those that were built before the model in them was sharded, which no hook has seen."""
    global _searched_at
    _searched_at = ShardedWeight.count
    for module in modules:
        if module_state.find(module) is None and any(map(module_state.find, module.modules())):
            outer_modules.wrappers.add(module)


def refuse_ddp(wrapper: nn.Module, _: str, module: nn.Module | None) -> None:
    """DDP would overwrite all ranks' shards with rank 0's."""
    if module is None or not isinstance(wrapper, nn.parallel.DistributedDataParallel):
        return
    ignored = _private.ignored_by_ddp(wrapper)
    for name, parameter in module.named_parameters():
        if weight_of(parameter) is not None and name not in ignored:
            raise RuntimeError(
                f"DistributedDataParallel cannot wrap {name}, which is sharded, and averaged "
                "already. Shard the outer module too, or use torch's composable replicate()."
            )


def _is_unknown(leaf: Any) -> bool:
    if isinstance(leaf, (DTensor, ReplacedParameter)) or not isinstance(leaf, nn.Parameter):
        return False
    key = id(leaf)
    is_ignored = key in late_parameters.ignored and key not in late_parameters.frozen
    return leaf.requires_grad and not is_ignored and key not in _accepted


def among(parameters: Iterable[Tensor]) -> list[Tensor]:
    """The unaveraged ones. A parameter does not know its owner, so this may search the heap."""
    found = [each for each in parameters if _is_unknown(each)]
    if found:
        # `gathered` makes new copies each time, which must not cost a search.
        units = (unit for each in meshes.runtimes() for unit in each.registry.alive().values())
        held = {id(weight.unsharded_param) for unit in units for weight in unit.weights}
        found = [each for each in found if id(each) not in held]
    if found:
        _accept_owned(_heap(found))
    return [each for each in found if _is_unknown(each)]


def _heap(parameters: list[Tensor]) -> list[Any]:
    """Python's objects, among which are all that have come to hold these parameters."""
    objects = gc.get_objects()
    if gc.get_freeze_count() and set(map(id, parameters)).difference(map(id, objects)):
        gc.unfreeze()  # What `gc.freeze` has set aside is not listed.
        objects = gc.get_objects()
        gc.freeze()
    return objects


def _modules(objects: list[Any]) -> list[nn.Module]:
    """By type, since `isinstance` would wake proxies and lazy imports."""
    modules = (each for each in objects if issubclass(type(each), nn.Module))
    return [each for each in modules if _private.PARAMETERS in vars(each)]


def _accept_owned(objects: list[Any]) -> None:
    for each in objects:
        if issubclass(type(each), nn.Module) or type(each).__name__ in _private.OF_FSDP:
            _accepted.update({id(p): p for p in _private.averaged_by(each) if _is_unknown(p)})
    for root in _modules(objects):
        if module_state.find(root) is not None and module_state.root_of(root) is root:
            # These are copies of ignored ones, or new ones that the next step will shard.
            for module in root.modules():
                for name, each in dict.items(_private.parameters_of(module)):
                    if (
                        type(each) is nn.Parameter
                        and name not in late_parameters.frozen_in(module)
                        and not late_parameters.is_unnoticed(module, name, each)
                    ):
                        _accepted[id(each)] = each


def _refusal(parameter: Tensor, place: str) -> RuntimeError:
    return RuntimeError(
        f"{_name_of(parameter)} {place}, but is not sharded, so its gradients would not be "
        "averaged over the ranks. Call shardwise.shard on its module, or on one around both; for "
        "a lone parameter, on nn.ParameterList([it]). If each rank is meant to keep its own, call "
        "shardwise.shard(module, ignore=module). If it is not meant to train, freeze it. "
        "To add it to a sharded module, set it as an attribute, and not through `_parameters`."
    )


def _name_of(parameter: Tensor) -> str:
    """Its name in the outermost module that has it."""
    modules = _modules(_heap([parameter]))
    parents = {id(c): (m, k) for m in modules for k, c in _private.children_of(m).items()}
    for module in modules:
        for name, each in dict.items(_private.parameters_of(module)):
            if each is parameter:
                owner, path = module, [name]
                while id(owner) in parents:
                    owner, key = parents.pop(id(owner))
                    path.insert(0, key)
                return f"The parameter {'.'.join(path)} of a {type(owner).__name__}"
    return f"A parameter of shape {list(parameter.shape)}"
