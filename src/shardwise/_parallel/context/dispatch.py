"""What an operation on a `SequencePart` does: a rule's way, or else on the gathered sequence."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardwise import _private
from shardwise._eager.operators import Kind, Operator, operands, operator_of
from shardwise._parallel.context import attention, rules  # noqa: F401  (attention adds a rule)
from shardwise._parallel.context.part import SequencePart

_SIZES = ("shape__get__", "size", "numel", "nelement", "__len__")
_OF_MEMORY = ("data_ptr", "untyped_storage", "storage", "__repr__")
_REFUSED = ("register_hook", "retain_grad", "requires_grad_", "requires_grad__set__", "detach_")
_RESHAPE_IN_PLACE = ("transpose_", "t_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_")
running: list[str] = []
"""The names of the classes of the blocks that are running."""


@_private.opaque
def _torch_function(
    cls: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    kwargs, op = kwargs or {}, operator_of(func)
    tensors = operands((*args, *kwargs.values()))
    part = next((each for each in tensors if isinstance(each, SequencePart)), None)
    if part is not None and op.kind is Kind.METADATA and op.name not in _OF_MEMORY:
        return _describe(op, func, args, kwargs, part)
    if op.name in _RESHAPE_IN_PLACE:
        raise RuntimeError(
            f"{op.name} is not supported on activations that context parallelism has split. Use "
            f"{op.name[:-1]}, which is not in place."
        )
    if part is not None and not rules.is_in_custom_function():
        axis = part.tokens.axis
        sizes_read = axis.sizes_read
        result = _by_rule(op, func, args, kwargs, part)
        axis.sizes_read = sizes_read  # Only the model's own reads count.
        if result is not NotImplemented:
            _follow_aliases(op, args, kwargs, part, result)
            return result
    return _on_entire(op, func, args, kwargs)


def _follow_aliases(op: Operator, args: Any, kwargs: Any, part: SequencePart, result: Any) -> None:
    """This goes by the operation, since whether memory is shared can differ between the ranks."""
    is_edit = bool(op.targets(args, kwargs))
    may_alias = is_edit or op.makes_views or op.kind is Kind.ALIAS
    if may_alias and part.before_gathering is None:
        for each in operands([result]):
            if isinstance(each, SequencePart):
                each.mirrors = part.mirrors
    for mirror in part.mirrors if is_edit else ():
        mirror.refresh()


def _describe(op: Operator, func: Any, args: Any, kwargs: Any, part: SequencePart) -> Any:
    if op.name in _REFUSED:
        if part.before_gathering is not None:
            return _on_entire(op, func, args, kwargs)
        if op.name.startswith("requires_grad") and part.requires_grad and all(args[1:]):
            return part
        raise RuntimeError(
            f"{op.name} is not supported on activations that context parallelism has split. Call "
            "it on the model's inputs or outputs, or on a parameter."
        )
    part.tokens.axis.sizes_read += op.name in _SIZES
    is_own = op.name in ("requires_grad__get__", "is_contiguous")
    with _private.no_subclass_torch_function():
        return func(part._local if is_own else args[0], *args[1:], **kwargs)


def _by_rule(op: Operator, func: Any, args: Any, kwargs: Any, part: SequencePart) -> Any:
    is_conversion = op.kind in (Kind.CONVERSION, Kind.ALIAS)
    if part.before_gathering is not None:  # Outside the model, results are ordinary tensors.
        is_lazy = op.name in ("float", "detach", "contiguous") and part._viewed is None
        result = rules.conversion(func, args, kwargs, part) if is_lazy else NotImplemented
        if is_lazy:
            result.before_gathering = part.before_gathering
        return result
    targets = op.targets(args, kwargs)
    if "out" in kwargs or any(each is not part for each in targets):
        return NotImplemented
    if is_conversion:
        return rules.conversion(func, args, kwargs, part)
    if op.name in rules.RULES:
        return rules.RULES[op.name](func, args, kwargs, part)
    if op.kind is Kind.POINTWISE and not op.takes_lists:
        return rules.pointwise(func, args, kwargs, part)
    return NotImplemented


def _on_entire(op: Operator, func: Any, args: Any, kwargs: Any) -> Any:
    """The result is an ordinary tensor. It becomes a part again where it meets one."""
    keeps = op.makes_views or op.name in (*_OF_MEMORY, "data__get__") or bool(op.written)
    parts: dict[int, tuple[SequencePart, Tensor]] = {}

    def entire(value: Any) -> Any:
        if isinstance(value, SequencePart) and id(value) not in parts:
            parts[id(value)] = value, value.entire(keeps=keeps)
        return parts[id(value)][1] if isinstance(value, SequencePart) else value

    own, named = _private.map_leaves(entire, (args, kwargs))
    if not parts:
        raise RuntimeError(f"{op.name} is not supported on activations that context has split.")
    if running and op.name not in ("cat", "concat"):
        warnings.warn(
            f"{running[-1]} calls {op.name}, which may mix tokens. The ranks along context gather "
            "the sequence for it, so that part of the block saves no memory.",
            stacklevel=1,
        )
    result = func(*own, **named)
    first = next(iter(parts.values()))[0]
    for part, _ in parts.values():
        _ = part.local  # This writes back an edit.
    is_joined = op.name in ("cat", "concat") and first.tokens.size == first.tokens.length
    if is_joined and running and not rules.is_in_custom_function():
        # As when text and image tokens are joined for attention.
        tokens = first.tokens._replace(length=result.shape[first.tokens.dim])
        return SequencePart.of(tokens.own(result).clone(), tokens)
    return result


SequencePart.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment, method-assign]
