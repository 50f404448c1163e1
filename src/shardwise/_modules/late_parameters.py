"""Noticing parameters that are added after sharding: a new head, adapters, a resized table.

Left alone they would train on each rank's own gradients, and drift apart in silence.
"""

import dataclasses
import weakref
from collections.abc import Container, Iterable, Sequence

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._modules import module_state, outer_modules, parameter_table
from shardwise._spec.codecs import Codec, SubclassCodec
from shardwise._weights.unit import ShardedWeight

_registrations = 0
grown: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
"""The models that may have gained parameters."""
ignored: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()
"""By id, the parameters that the user has chosen to leave plain."""
frozen: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()
"""By id, those of a wrapper that were left plain only because they were frozen."""

_FROZEN = "_shardwise_frozen"


def on_registration(module: nn.Module, name: str, value: object) -> None:
    global _registrations
    state = module_state.find(module)
    if state is not None:
        _registrations += 1
        grown.add(module_state.root_of(module))
        if not isinstance(value, nn.Module):
            state.late.new_names.add(name)


def registrations() -> int:
    """How many parameters and modules have been added to sharded models."""
    return _registrations


def frozen_in(module: nn.Module) -> tuple[str, ...]:
    return vars(module).get(_FROZEN, ())


def adopt_when_unfrozen(module: nn.Module, name: str) -> None:
    parameter = _private.parameters_of(module)[name]
    frozen[id(parameter)] = parameter
    vars(module)[_FROZEN] = (*frozen_in(module), name)


def is_unnoticed(module: nn.Module, name: str, parameter: Tensor) -> bool:
    """Whether a plain parameter was put straight into `_parameters`, which calls no hook."""
    state = module_state.find(module)
    if state is None or id(parameter) in ignored:
        return False
    return name not in (*state.late.new_names, *state.late.plain_names, *frozen_in(module))


def plain_parameters(roots: Sequence[nn.Module]) -> list[tuple[nn.Module, str, Tensor]]:
    return [
        (module, name, each)
        for root in roots
        for module in root.modules()
        for name, each in _private.parameters_of(module).items()
        if each is not None and not isinstance(each, DTensor)
    ]


def leave_plain(roots: Sequence[nn.Module], but: Container[int]) -> None:
    """After sharding: whatever is still plain is meant to be, `but` for these ids."""
    for module, name, parameter in plain_parameters(roots):
        if id(parameter) not in but:
            ignored[id(parameter)] = parameter
            if (state := module_state.find(module)) is not None:
                state.late.plain_names |= {name}


def _note_unfrozen(module: nn.Module, state: module_state.ModuleState) -> None:
    table = _private.parameters_of(module)
    state.late.new_names.update(
        k for k in frozen_in(module) if getattr(table.get(k), "requires_grad", False)
    )
    vars(module)[_FROZEN] = tuple(
        name for name in frozen_in(module) if name not in state.late.new_names
    )


def _has_changed(root: nn.Module) -> bool:
    """Whether it has gained parameters, or has lost a unit, or has got a lost one back."""
    stack, seen, has_grown = [root], {root}, False
    known = set(module_state.of(root).owned_below)
    lost = set(known)
    while stack:
        module = stack.pop()
        state = module.__dict__.get(module_state.ATTRIBUTE)
        if state is not None and _FROZEN in module.__dict__:
            _note_unfrozen(module, state)
        if state is None or state.late.new_names:
            has_grown = True
        if state is not None and state.owned:
            lost.difference_update(state.owned)
            has_grown |= state.owned[0] not in known and state.root() is root
        for child in _private.children_of(module).values():
            if child is not None and child not in seen:
                seen.add(child)
                stack.append(child)
    return has_grown or bool(lost)


def _adopt(root: nn.Module) -> None:
    module_state.of(root).late.adopt(root)
    outer_modules.forget(root)


def adopt_new_parameters(module: nn.Module) -> None:
    root = module_state.root_of(module)
    state = module_state.of(root)
    # The root always looks, since `ModuleList.insert` and its like call no hook.
    if root is module or state.late.registrations != _registrations:
        if _has_changed(root):
            _adopt(root)
        state.late.registrations = _registrations


def adopt_for_optimizer(parameters: list[Tensor]) -> None:
    """Before a step: new parameters may have been used without any call that would notice."""
    _adopt_owners(parameters, grown)


def adopt_for_backward(leaves: list[Tensor]) -> None:
    """The same before a backward, so that a clip sees the mean. Where it cannot, the step will."""

    def can_adopt(state: module_state.ModuleState) -> bool:
        is_busy = state.runtime.calls or state.runtime.passes.agreements.in_join
        return not is_busy and all(each.unsharded_param is None for each in state.weights)

    _adopt_owners(leaves, [each for each in grown if can_adopt(module_state.of(each))])


def _adopt_owners(parameters: list[Tensor], roots: Iterable[nn.Module]) -> None:
    ids = {id(each) for each in parameters if not isinstance(each, DTensor)}
    for root in sorted(roots, key=lambda each: [unit.id for unit in module_state.of(each).units]):
        if not _has_changed(root):
            grown.discard(root)
        elif any(id(each) in ids for each in root.parameters()):
            _adopt(root)


def replace(weight: ShardedWeight, full: Tensor) -> None:
    """Give a weight's places to a plain parameter of another shape, which is then adopted."""
    global _registrations
    _registrations += 1
    new = nn.Parameter(full.detach(), weight.shard.requires_grad)
    for table, name in weight.places.holding(weight.shard):
        table[name] = new
        table.new_names.add(name)
    vars(weight.shard)["shardwise_replacement"] = new


def follow_all_gather_hooks(root: nn.Module) -> None:
    """FSDP2 lets a shard be given its all-gather hooks after `fully_shard`."""
    changed = [
        weight
        for weight in module_state.of(root).weights
        if hasattr(weight.local, "fsdp_pre_all_gather")
        != (type(weight.spec.codec) is SubclassCodec)
    ]
    for module in root.modules() if changed else ():
        for weight in set(parameter_table.weights_of(module).values()).intersection(changed):
            codec = Codec(weight.spec.codec.param_dtype)
            if hasattr(weight.local, "fsdp_pre_all_gather"):
                policy = weight.unit.as_fsdp or weight.unit.precision
                codec = SubclassCodec(
                    codec.param_dtype, name=weight.name, module=module, policy=policy
                )
            weight.spec = dataclasses.replace(weight.spec, codec=codec)
            module_state.of(root).runtime.invalidate(weight.unit)
