"""Pointwise operations, which each rank runs on its own part without any communication.

Each function returns `NotImplemented` for a call that it cannot prove right.
"""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._comm.mesh import is_partial, is_replicated
from shardwise._eager import lineage_checks, views
from shardwise._eager.operators import SCALINGS, Operator, operands
from shardwise._engine.runtime import runtime_of
from shardwise._files import boxes
from shardwise._weights.shard_tensor import Lineage, ShardTensor, marked
from shardwise._weights.unreduced import is_unreduced
from shardwise._weights.write_back import low_precision_edit

Function = Callable[..., Any]


def on_equal_layouts(op: Operator, func: Function, args: Any, kwargs: Any) -> Any:
    """The quick way, for operands that are all laid out as the first, or are numbers."""
    if not args or "out" in kwargs or isinstance(args[0], (list, tuple)) != op.takes_lists:
        return NotImplemented
    first = args[0] if op.takes_lists else args[:1]
    if not first or not all(map(isinstance, first, repeat(ShardTensor))):
        return NotImplemented
    layouts = {each.placements: each for each in first}.values()
    if first[0].is_meta or any(map(is_partial, layouts)):
        return NotImplemented

    def part(value: Any) -> Any:
        values = value if isinstance(value, (list, tuple)) else (value,)
        # A plain scalar, such as a count of steps, is like a number.
        if not [e for e in values if isinstance(e, Tensor) and (type(e) is not Tensor or e.dim())]:
            return value
        if len(values) != len(first) or not _private.are_laid_out_as(values, first):
            return NotImplemented
        if has_replicated and any(map(views.is_view, values)):
            return NotImplemented
        return list(map(_private.local, values)) if values is value else _private.local(value)

    has_replicated = any(map(is_replicated, layouts))
    return _run(op, func, args, kwargs, first, part)


def on_parts(op: Operator, func: Function, args: Any, kwargs: Any) -> Any:
    """For any operands that broadcast to a sharded one. Full ones give this rank's part."""
    targets = op.targets(args, kwargs)
    if op.takes_lists:
        lists = [each for each in (*args, *kwargs.values()) if isinstance(each, (list, tuple))]
        rows = [[each[i] for each in lists if len(each) > i] for i in range(len(lists[0]))]
        templates = [_template(operands(row), row[:1] if targets else []) for row in rows]
    else:
        tensors = operands((*args, *kwargs.values()))
        templates = [_template(tensors, targets)]
        if op.name in SCALINGS and is_unreduced(tensors[0]):
            templates = [None if any(each.dim() for each in tensors[1:]) else tensors[0]]
        elif op.name in ("add_", "__iadd__") and len(tensors) == 2:
            templates = [tensors[0]] if all(map(is_unreduced, tensors)) else templates
    if not templates or any(each is None for each in templates):
        return NotImplemented

    def part(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            if not operands(value):
                return value
            if len(value) != len(templates):
                return NotImplemented
            parts = list(map(_part_for, value, templates))
            return NotImplemented if any(each is NotImplemented for each in parts) else parts
        if not isinstance(value, Tensor):
            return value
        if not op.takes_lists:
            return _part_for(value, templates[0])
        if isinstance(value, DTensor):  # One number for all the lists' tensors.
            return _private.local(value) if is_replicated(value) else NotImplemented
        return value

    if targets:
        _refuse_low_precision(targets, operands((*args, *kwargs.values())))
    return _run(op, func, args, kwargs, templates, part)


def _template(tensors: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor | None:
    """The tensor whose layout the result has."""
    if targets:
        is_plain = not isinstance(targets[0], DTensor)
        fits = len(targets) == 1 and (is_plain or not is_partial(targets[0]))
        return targets[0] if fits and not views.is_view(targets[0]) else None
    if not any(isinstance(each, DTensor) for each in tensors):
        return tensors[0] if tensors else None
    if any(each.dim() and not isinstance(each, DTensor) for each in tensors):
        return None  # A plain operand may be this rank's own, so the result is plain and full.
    return next((each for each in tensors if views.is_sharded(each)), None)


def _part_for(value: Any, template: Any) -> Any:
    """The elements of an operand that meet this rank's part of the template."""
    if not isinstance(value, Tensor):
        return value
    if isinstance(value, DTensor):
        if not is_replicated(value):
            is_alike = isinstance(template, DTensor) and _is_alike(value, template)
            return _private.local(value) if is_alike else NotImplemented
        value = _private.local(value)
    if not value.dim() and not template.dim():
        return value
    if not value.dim():
        return value if value.is_cpu else value.to(template.device)
    if value.layout != torch.strided or not _broadcasts(value.shape, template.shape):
        return NotImplemented
    if isinstance(template, DTensor):
        full, own = boxes.full(template.shape), _private.box_of(template)
        value = boxes.view(value.expand(template.shape), full, own) if own != full else value
    return value.to(template.device)


def _is_alike(one: DTensor, other: DTensor) -> bool:
    return (one.shape, one.placements, one.device_mesh) == (
        other.shape,
        other.placements,
        other.device_mesh,
    )


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(own in (1, other) for own, other in pairs)


def _refuse_low_precision(targets: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    """In a forward, such values may be the weight's own, rounded."""
    dtypes = {each.dtype for each in tensors if each.dim()}
    for weight in filter(None, map(lineage_checks.weight_behind, targets)):
        if runtime_of(weight).computing and weight.is_cast_down and weight.dtype in dtypes:
            raise low_precision_edit(weight)


def _run(
    op: Operator, func: Function, args: Any, kwargs: Any, templates: Sequence[Any], part: Function
) -> Any:
    own = [part(each) for each in args]
    named = {key: part(each) for key, each in kwargs.items()}
    if any(each is NotImplemented for each in (*own, *named.values())):
        return NotImplemented
    if op.name in ("lerp_", "_foreach_lerp_") and len(own) > 1:
        own[1] = _in_dtype_of(own[0], own[1])
    first = own[0] if own and isinstance(own[0], Tensor) else None
    before = None if first is None else _private.version(first)
    result = func(*own, **named)
    arguments = (*args, *kwargs.values())
    if op.written and "out" not in kwargs and op.takes_lists:
        lineage_checks.note_edit(op, templates, arguments)
        return None if result is None else args[0]
    targets = op.targets(args, kwargs) if op.written or kwargs else []
    # Not every edit is declared: `relu(x, True)`.
    if not targets and first is not None and _private.version(first) != before:
        targets = args[:1]
    if targets:
        lineage_checks.note_edit(op, targets, arguments)
        return None if result is None else targets[0]
    if op.takes_lists:
        shared = lineage_checks.derived(op, arguments, by_values=True).value
        lineages = (Lineage(hash((shared, index))) for index in range(len(result)))
        return tuple(map(_like, templates, result, lineages))
    if result is first:
        return args[0]
    # A conjugate is a view, and `frexp` gives two tensors.
    if not isinstance(result, Tensor) or _private.is_view(result):
        return NotImplemented
    return _like(templates[0], result, lineage_checks.derived(op, arguments, by_values=True))


def _in_dtype_of(target: Any, end: Any) -> Any:
    """A frozen average stays in 16 bits when the model that it follows gets master weights."""
    if isinstance(target, list):
        return list(map(_in_dtype_of, target, end))
    return end.to(target.dtype) if target.dtype.itemsize == 2 else end


def _like(template: Any, part: Tensor, lineage: Lineage) -> Tensor:
    return marked(_private.like(template, part), lineage) if isinstance(template, DTensor) else part


def with_autograd(op: Operator, func: Function, args: Any, kwargs: Any) -> Any:
    """DTensor's own rules, where all operands are sharded alike."""
    arguments = (*args, *kwargs.values())
    tensors: list[Any] = operands(arguments)
    if op.targets(args, kwargs) or op.takes_lists or any(each is True for each in arguments):
        return NotImplemented
    are_alike = all(views.is_sharded(each) and _is_alike(each, tensors[0]) for each in tensors)
    if op.has_backward_kernel or not are_alike:
        return NotImplemented
    # A factor, such as the size of the batch, may be one rank's own.
    if "pow" not in op.name and any(isinstance(each, (int, float)) for each in arguments):
        return NotImplemented
    try:
        result = func(*args, **kwargs)
    except NotImplementedError:
        return NotImplemented
    if result is tensors[0]:
        return result
    lineage = lineage_checks.derived(op, (*arguments, *(each.requires_grad for each in tensors)))
    return marked(result, lineage)
