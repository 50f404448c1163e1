"""A copy of the model on fake tensors, which computes as the sharded one would."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise import _hf_conventions
from shardwise._options import Precision
from shardwise._parallel.context.parallelism import run_on_own_tokens
from shardwise._planner import tensor_axis
from shardwise._planner.choice import Computation
from shardwise._planner.context_axis import PlannedAxis
from shardwise._planner.expert_axis import PlannedExperts
from shardwise._planner.four_bits import PlannedFourBit, schemes_in
from shardwise._planner.host_inputs import HostInputs
from shardwise._planner.ledger import Block, Ledger
from shardwise._planner.outline import Outline, PlannedUnit
from shardwise._transforms import blocks
from shardwise._transforms.fused_loss import forward as fusing
from shardwise._transforms.precision.casts import match_inputs
from shardwise._transforms.precision.inputs import Inputs, run_layer

ENTER, EXIT, READ, GRADIENT, SEND, COPY, EXCHANGE, BACKWARD, END = range(9)


class Event(NamedTuple):
    kind: int
    unit: PlannedUnit | None = None
    detail: Any = None
    """A gradient's block, an axis and its bytes, a copy's bytes, or the kind of an exchange."""


def twin_of(outline: Outline, ledger: Ledger, computation: Computation, device: str) -> nn.Module:
    schemes = schemes_in(outline.model).values()
    memo: dict[int, Any] = {id(each): PlannedFourBit(**vars(each)) for each in schemes}
    for unit in outline.units:
        for weight in unit.weights:
            owner = unit if unit.experts is None else None  # An exchange gathers for itself.
            unsharded = nn.Parameter(ledger.fake(weight.split.shape, weight.dtype, owner), False)
            if weight.parameter.requires_grad:
                _catch_gradient(unsharded.requires_grad_(), unit, ledger)
            memo[id(weight.parameter)] = unsharded
    for module in outline.model.modules():
        own = (*module.parameters(False), *module.buffers(False), *vars(module).values())
        for each in own:
            if isinstance(each, Tensor) and id(each) not in memo:
                memo[id(each)] = fake_of(each, ledger, outline.buffers.get(id(each)))
    try:
        twin = copy.deepcopy(outline.model, memo).train()
    except Exception as error:
        raise ValueError(
            f"plan() traces a copy of the model, and copy.deepcopy fails ({error!s:.200}). Set "
            "that attribute to None for the plan."
        ) from error

    def sent(nbytes: float) -> None:
        ledger.log.append(Event(SEND, None, ("tensor", nbytes * (1 - 1 / outline.tensor_ranks))))

    for unit in (each for each in outline.units if each.experts is not None):
        _divide(memo[id(unit.experts)], unit, outline.expert_ranks, ledger)
    for module in fusing.language_models(twin) if computation.fused_loss else ():
        _wrap(module, functools.partial(fusing.run, module))
    for module, style in outline.styles.items():
        tensor_axis.attach(memo[id(module)], style, sent)
    match_inputs(twin.modules() if outline.precision.param_dtype else ())
    heads = {twin, *(memo[id(unit.head)] for unit in outline.units)}
    for module in twin.modules():
        if module in heads:
            _wrap(module, functools.partial(_with_inputs, module, outline.precision))
        elif outline.precision.casts_late and any(True for _ in module.parameters()):
            _wrap(module, functools.partial(_as_layer, outline.precision))
    # Of a head's units, the first is entered first, and so is wrapped last.
    for unit in (each for each in outline.units[::-1] if each.experts is None):
        _wrap(memo[id(unit.head)], functools.partial(_as_head, unit, ledger))
    host = HostInputs(lambda n: ledger.log.append(Event(COPY, None, n)), is_apart=device != "cpu")
    for index, block in enumerate(outline.blocks):
        if blocks.is_recomputed(index, computation.recompute):
            offloads = host if computation.offloads_inputs else None
            _wrap(memo[id(block)], functools.partial(_recomputed, offloads))
    if computation.context > 1:
        axis = PlannedAxis(
            computation.context, lambda n: ledger.log.append(Event(SEND, None, ("context", n)))
        )
        for module in outline.model.modules():
            if module in outline.styles or _hf_conventions.is_experts(module):
                run_on_own_tokens(memo[id(module)])
        for block in outline.blocks:
            _wrap(memo[id(block)], axis.run_block)
        _wrap(twin, axis.run_model)
    return twin


def fake_of(tensor: Tensor, ledger: Ledger, dtype: torch.dtype | None = None) -> Tensor:
    """Indices and masks keep their values, if they have any."""
    if not tensor.is_meta and not tensor.is_floating_point() and not tensor.is_complex():
        return tensor.detach().to("cpu", copy=True)
    new = ledger.fake(tensor.shape, dtype or tensor.dtype)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(new, tensor.requires_grad)
    return new.requires_grad_(tensor.requires_grad)


def _wrap(module: nn.Module, around: Callable[..., Any]) -> None:
    module.forward = functools.wraps(module.forward)(functools.partial(around, module.forward))


def _divide(module: nn.Module, unit: PlannedUnit, ranks: int, ledger: Ledger) -> None:
    experts = PlannedExperts(
        module,
        ranks,
        lambda kind: ledger.log.append(Event(EXCHANGE, unit, kind)),
        lambda nbytes: ledger.log.append(Event(SEND, None, ("expert", nbytes))),
    )
    bind = inspect.signature(module.forward).bind
    _wrap(module, lambda _, *args, **kwargs: experts.call(*bind(*args, **kwargs).args))


def _recomputed(
    host: HostInputs | None, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled() or _hf_conventions.has_cache(args, kwargs):
        return forward(*args, **kwargs)
    if host is not None:
        return host.recomputed(forward, args, kwargs)
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)


def _with_inputs(
    module: nn.Module, precision: Precision, forward: Callable[..., Any], /, *args: Any, **kw: Any
) -> Any:
    inputs = Inputs(module, precision, None)
    return inputs.run(forward, *inputs.convert(args, kw))


def _as_layer(precision: Precision, forward: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    return run_layer(forward, args, kw, precision)


def _as_head(
    unit: PlannedUnit, ledger: Ledger, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    ledger.log.append(Event(ENTER, unit))
    try:
        return forward(*args, **kwargs)
    finally:
        ledger.log.append(Event(EXIT, unit))


def _catch_gradient(unsharded: Tensor, unit: PlannedUnit, ledger: Ledger) -> None:
    """The engine takes a gradient as it is. What autograd does to put it in `.grad` is left out."""

    def before(grad: Tensor | None) -> None:
        block: Block | None = None if grad is None else ledger.block_of(grad)
        ledger.log.append(Event(GRADIENT, unit, block))
        ledger.is_paused = grad is not None

    def after(leaf: Tensor) -> None:
        leaf.grad, ledger.is_paused = None, False

    unsharded.register_hook(before)
    unsharded.register_post_accumulate_grad_hook(after)
