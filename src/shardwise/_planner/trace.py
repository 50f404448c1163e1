"""One forward and backward, boiled down to what happens between the engine's events."""

import collections
import contextlib
import traceback
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shardwise import _hf_conventions, _private
from shardwise._parallel.context.part import SequencePart
from shardwise._parallel.expert import exchange
from shardwise._planner.choice import Computation
from shardwise._planner.ledger import Block, Freed, Ledger, Read, Work
from shardwise._planner.outline import Outline, PlannedUnit
from shardwise._planner.twin import (
    BACKWARD,
    END,
    ENTER,
    EXCHANGE,
    EXIT,
    GRADIENT,
    READ,
    Event,
    fake_of,
    twin_of,
)
from shardwise._transforms.precision import late_casts
from shardwise._transforms.precision.casts import Cast, tensors_in

ROUNDING = {"cpu": 64, "cuda": 512}


class Level(NamedTuple):
    activations: int
    gradients: int
    """Unsharded ones, which wait for their reduce-scatter."""


@dataclass
class Stretch:
    """Compute, and then an event. A `GRADIENT` event means that its unit's are complete."""

    event: Event = field(default_factory=lambda: Event(END))
    rise: Work = field(default_factory=Work)
    """Up to the highest level."""
    fall: Work = field(default_factory=Work)
    highest: Level = Level(0, 0)  # noqa: RUF009
    last: Level = Level(0, 0)  # noqa: RUF009


@dataclass
class Trace:
    stretches: list[Stretch]
    logits: int = 0
    """The most bytes at once in tensors that are as wide as the model's logits."""
    problem: str | None = None
    """Why the activations are left out, if they are."""


class BadInputsError(ValueError):
    pass


class _AsOnCuda(TorchFunctionMode):
    """The trace runs CPU kernels. These two would keep much more there than on a GPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_changed = func in (functional.scaled_dot_product_attention, functional.dropout)
        if is_changed and SequencePart in types:  # The part calls again, with its own tensors.
            return NotImplemented
        if func is functional.scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        if func is functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return func(*args, **kwargs)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Attention that keeps no matrix of scores wherever a fused kernel of CUDA keeps none.

    The CPU's fused kernel refuses dropout, values of another width than the keys, and a mask that
    trains or has three dims. CUDA's memory-efficient kernel takes all of those.
    """
    mask, operands = attn_mask, (query, key, value)
    is_refused_on_cpu = key.shape[-1] != value.shape[-1] or (
        mask is not None and (mask.requires_grad or mask.dim() == 3)
    )
    is_fused_on_cuda = query.itemsize <= 4 and all(
        each.dim() == 4
        and each.shape[:2] == query.shape[:2]
        and each.stride(-1) == 1
        and each.shape[-1] * each.itemsize % 16 == 0
        for each in operands
    )
    if not (is_refused_on_cpu and is_fused_on_cuda and any(map(_private.is_fake, operands))):
        return functional.scaled_dot_product_attention(*operands, mask, 0.0, is_causal, **options)
    if mask is not None:
        mask = mask.to(query.dtype).expand(*query.shape[:3], key.shape[2])
    keeps = torch.is_grad_enabled()
    return _private.EFFICIENT_ATTENTION(*operands, mask, keeps, is_causal=is_causal)[0]


def own_loss(output: Any) -> Tensor:
    """The model's, or else a mean square over its outputs."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, Tensor):
        return loss.mean()
    found = [each for each in tensors_in(output, objects=False) if each.requires_grad]
    if found and found[-1].dim() == 0:  # The first, as in a tuple from transformers.
        return found[-1]
    if not found:
        raise ValueError("none of its outputs has a gradient")
    return torch.stack([each.float().square().mean() for each in found]).sum()


def trace(
    outline: Outline,
    inputs: Any,
    loss: Callable[[Any], Tensor],
    computation: Computation,
    device: str,
) -> Trace:
    if inputs is None:
        return without_activations(outline, "No example inputs were given")
    ledger = Ledger(ROUNDING[device])
    twin = twin_of(outline, ledger, computation, device)
    args, kwargs = _arguments(inputs, ledger)
    needs_no_cache = computation.recompute or computation.context > 1
    if needs_no_cache and _hf_conventions.fills_cache(twin, args, kwargs):
        kwargs["use_cache"] = False
    as_on_device = _AsOnCuda() if device == "cuda" else contextlib.nullcontext()
    try:
        with ledger.recording(), torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with as_on_device:
                value, width = _forward(twin, args, kwargs, loss, outline)
            ledger.log.append(Event(BACKWARD))
            with as_on_device, late_casts.in_backward():
                _private.backward_under_modes(value)
    except Exception as error:
        text = " ".join(str(error).split())[:300]
        if isinstance(error, _private.NEEDS_VALUES) or "FakeTensor" in text or "subclass" in text:
            problem = f"The forward depends on its data{_place_of(error)}, and cannot be traced"
            return without_activations(outline, problem)
        raise BadInputsError(
            f"The step fails on the example inputs{_place_of(error)}, with "
            f"{type(error).__name__}: {text}"
        ) from error
    return _condensed(list(ledger.log), width)


def _arguments(inputs: Any, ledger: Ledger) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def placed(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        ledger.log.append(Block(value.nbytes, 0))
        return fake_of(value, ledger)

    if isinstance(inputs, Mapping):
        return (), _private.map_leaves(placed, dict(inputs))
    given = tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,)
    return _private.map_leaves(placed, given), {}


def _forward(
    twin: nn.Module, args: Any, kwargs: Any, loss: Callable[[Any], Tensor], outline: Outline
) -> tuple[Tensor, int | None]:
    """Nothing but the loss is kept for backward."""
    output = Cast(outline.precision.output_dtype)(twin(*args, **kwargs))
    logits = output if isinstance(output, Tensor) else getattr(output, "logits", None)
    width = logits.shape[-1] if isinstance(logits, Tensor) and logits.dim() > 1 else None
    is_hidden = any(each.split.shape[1:2] == (width,) for each in outline.weights)
    if not isinstance(value := loss(output), Tensor):
        raise TypeError(f"the loss is a {type(value).__name__}, and not a tensor")
    return value, None if is_hidden else width


def _place_of(error: BaseException) -> str:
    libraries = tuple(str(Path(each).parent) for each in (torch.__file__, _private.__file__))
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    return f" (in {own[-1].name}, {Path(own[-1].filename).name}:{own[-1].lineno})" if own else ""


def without_activations(outline: Outline, problem: str) -> Trace:
    """Each unit is taken to run once, in the model's order."""

    def exchanged(unit: PlannedUnit, kind: int) -> list[Any]:
        return [Event(EXCHANGE, unit, kind), Event(EXCHANGE, unit, 0)]

    roots = [unit for unit in outline.units if unit.head is outline.model and unit.experts is None]
    others = [unit for unit in outline.units if unit not in roots]
    log: list[Any] = [each for unit in roots for each in (Event(ENTER, unit), Read(unit))]
    for unit in others:
        run = [Event(ENTER, unit), Read(unit), Event(EXIT, unit)]
        log += run if unit.experts is None else exchanged(unit, exchange.FORWARD)
    log += [*(Event(EXIT, unit) for unit in roots), Event(BACKWARD), *map(Read, roots)]
    for unit in (*others[::-1], *roots):
        run = [Read(unit)] if unit.experts is None else exchanged(unit, exchange.BACKWARD)
        log += [] if unit in roots else run
        for weight in (each for each in unit.weights if each.parameter.requires_grad):
            block = Block(weight.split.numel * weight.dtype.itemsize, 0)
            log += [block, Event(GRADIENT, unit, block)]
    return Trace(_condensed(log, None).stretches, problem=problem)


def _mark_gradient(block: Block) -> None:
    """With the parts that it is the sum of, as for a tied weight."""
    stack = [block]
    while stack:
        each = stack.pop()
        each.is_gradient = True
        stack += [e for e in each.addends if e.nbytes == block.nbytes and not e.is_gradient]


def _condensed(log: list[Any], width: int | None) -> Trace:
    ends: dict[Any, int] = {}
    waiting = collections.defaultdict(list)
    for index, entry in enumerate(log):
        if isinstance(entry, Event) and entry.kind == GRADIENT and entry.detail is not None:
            ends[entry.unit] = index
            waiting[entry.unit].append(entry.detail)
            _mark_gradient(entry.detail)
    held = {block for group in waiting.values() for block in group}
    found = Trace([Stretch()])
    live: set[Block] = set()
    level, logits, last_read = [0, 0], 0, None

    def change(block: Block, sign: int) -> None:
        nonlocal logits
        if (block in live) == (sign < 0):
            (live.add if sign > 0 else live.remove)(block)
            level[block.is_gradient] += sign * block.nbytes
            logits += sign * block.nbytes * (block.width == width and not block.is_gradient)
            found.logits = max(found.logits, logits)

    for index, entry in enumerate([*log, Event(END)]):
        stretch = found.stretches[-1]
        if isinstance(entry, Read) and entry.owner is not last_read:
            last_read = entry.owner
            entry = Event(READ, last_read)
        if isinstance(entry, Work):
            stretch.fall.add(entry)
        elif isinstance(entry, Freed) and entry.block not in held:
            change(entry.block, -1)
        elif isinstance(entry, Block):
            change(entry, 1)
            if sum(level) >= sum(stretch.highest):
                stretch.rise.add(stretch.fall)
                stretch.highest, stretch.fall = Level(*level), Work()
        elif isinstance(entry, Event) and (entry.kind != GRADIENT or ends.get(entry.unit) == index):
            stretch.event, stretch.last = entry, Level(*level)
            last_read = last_read if entry.kind == READ else None
            for block in waiting[entry.unit] if entry.kind == GRADIENT else ():
                change(block, -1)
            found.stretches.append(Stretch(highest=Level(*level)))
    found.stretches.pop()
    return found
