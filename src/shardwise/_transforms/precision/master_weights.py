"""When a 16-bit weight gets its fp32 master shard under mixed precision.

That is when it first trains: at a forward with gradients, or else at an optimizer's step. A weight
that is frozen by then stays as it is, so a base for LoRA is never doubled. A trainable weight is
also promoted before fp32 values or optimizer state are loaded for it, which would be rounded.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from shardwise import _private
from shardwise._modules import late_parameters, module_state, parameter_table
from shardwise._options import HALF_DTYPES
from shardwise._weights.master_weights import (
    PROMOTED_FROM,
    lacks_master,
    promote,
    promotions,
    rebind_aliases,
)
from shardwise._weights.replaced import current
from shardwise._weights.unit import Unit, weight_of

_HAS_HOOK = "_shardwise_loads_masters"

other_engines: list[Callable[[Tensor], None]] = []
"""Each promotes a parameter, if that is one of its own and lacks a master weight."""


@dataclass
class _Seen:
    """How far an optimizer's state has followed the promotions."""

    promotions: int = -1
    parameters: set[int] = field(default_factory=set)
    """The ids of those whose state is up to date."""


_seen: "weakref.WeakKeyDictionary[Optimizer, _Seen]" = weakref.WeakKeyDictionary()


def attach(module: nn.Module) -> None:
    """For each module that has weights of its own under mixed precision."""
    module.register_load_state_dict_pre_hook(_before_load_state_dict)


def attach_to_root(root: nn.Module) -> None:
    if not vars(root).get(_HAS_HOOK):
        vars(root)[_HAS_HOOK] = True
        root.register_load_state_dict_pre_hook(_shard_new_parameters)


def _shard_new_parameters(root: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A new head has no master weight until it is sharded. All ranks are here if shards load."""
    loaded = [(v, state[prefix + k]) for k, v in root.named_parameters() if prefix + k in state]
    would_round = any(
        type(own) is nn.Parameter
        and own.dtype in HALF_DTYPES
        and getattr(value, "dtype", None) not in HALF_DTYPES
        for own, value in loaded
    )
    has_shards = any(weight_of(own) is not None for own, _ in loaded)
    if would_round and has_shards and not module_state.of(root).runtime.calls:
        late_parameters.adopt_new_parameters(root)


def before_training(units: Iterable[Unit]) -> None:
    with _private.no_torch_function():
        for unit in units:
            for weight in unit.weights if unit.precision.has_master_weights else ():
                is_half = weight.shard.dtype in HALF_DTYPES
                if is_half and weight.shard.requires_grad and weight.unsharded_param is None:
                    promote(weight)


def before_loading(parameter: Tensor, dtype: torch.dtype, *, resumes: bool = False) -> None:
    """Make room for values of this dtype.

    A run that `resumes` gets back the master weights of frozen parameters too: they may have
    trained before, and may train again.
    """
    if dtype.is_floating_point and dtype.itemsize > 2 and (resumes or parameter.requires_grad):
        _promote(parameter)


def _promote(parameter: Tensor) -> None:
    weight = weight_of(current(parameter))
    if weight is None:
        for engine in other_engines:
            engine(parameter)
    elif lacks_master(weight) and weight.unsharded_param is None:
        promote(weight)


def _before_load_state_dict(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    weights = parameter_table.weights_of(module)
    for name, parameter in _private.parameters_of(module).items():
        value, weight = state.get(prefix + name), weights.get(name)
        if parameter is None or not isinstance(value, Tensor) or value.shape != parameter.shape:
            continue
        if weight is None or parameter is not weight.unsharded_param:
            before_loading(parameter, value.dtype)
        elif lacks_master(weight) and weight.shard.requires_grad and value.dtype.itemsize > 2:
            raise RuntimeError(
                f"load_state_dict inside shardwise.gathered() would round {weight.name} from "
                f"{value.dtype} to {weight.local.dtype}, since it has no fp32 shard yet. "
                "Load outside gathered(), on every rank."
            )


def _parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (current(each) for group in optimizer.param_groups for each in group["params"])


@_private.opaque
def before_step(optimizer: Optimizer, *_: Any) -> None:
    """State from before a promotion, such as Adagrad's, follows its parameter, once."""
    seen = _seen.get(optimizer) or _seen.setdefault(optimizer, _Seen())
    if seen.promotions == promotions():
        return
    for parameter in _parameters_of(optimizer):
        if parameter.requires_grad:
            _promote(parameter)
        earlier = vars(parameter).get(PROMOTED_FROM)
        if earlier is None or id(parameter) in seen.parameters:
            continue
        seen.parameters.add(id(parameter))
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if isinstance(value, Tensor) and value.dtype == earlier:
                state[key] = value.to(parameter.dtype)
    seen.promotions = promotions()
    rebind_aliases()


def around_load_state_dict(load: Callable[[Optimizer, Any], None]) -> Callable[..., None]:
    """Torch casts the state that it loads to each parameter's dtype."""

    @functools.wraps(load)
    def load_state_dict(optimizer: Optimizer, state_dict: Any) -> None:
        keys = (key for group in state_dict.get("param_groups", ()) for key in group["params"])
        for key, parameter in zip(keys, _parameters_of(optimizer), strict=False):
            state = state_dict.get("state", {}).get(key)
            for value in state.values() if isinstance(state, dict) else ():
                if isinstance(value, Tensor) and value.shape == parameter.shape:
                    before_loading(parameter, value.dtype, resumes=True)
        rebind_aliases()
        load(optimizer, state_dict)
        seen = _seen[optimizer] = _Seen()
        if not type(optimizer).__module__.startswith("torch.optim."):
            # Another optimizer may have saved 16-bit state for an fp32 weight on purpose.
            promoted = (each for each in _parameters_of(optimizer) if PROMOTED_FROM in vars(each))
            seen.parameters.update(map(id, promoted))

    return load_state_dict
