"""The operations that are right on each rank's tokens alone.

A rule gets the function, its arguments, and the first part among those. It returns
`NotImplemented` for a call that it cannot prove right, which then runs on the gathered sequence.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise import _private
from shardwise._eager.operators import operands
from shardwise._parallel.context.part import SequencePart, Tokens, entire_of, local_of

Rule = Callable[[Any, Any, Any, SequencePart], Any]
RULES: dict[str, Rule] = {}
_TOKEN_STRIDE = 7
"""An arbitrary stride, by which `_view` finds the dim of the tokens in a view."""

_CUTS = ("narrow", "chunk", "split", "split_with_sizes", "tensor_split")


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _argument(args: Any, kwargs: Any, position: int, name: str, default: Any = None) -> Any:
    return args[position] if len(args) > position else kwargs.get(name, default)


def _mapped(change: Callable[[Any], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    def one(value: Any) -> Any:
        return type(value)(map(one, value)) if type(value) in (list, tuple) else change(value)

    return one(tuple(args)), {key: one(each) for key, each in kwargs.items()}


def _as_parts(result: Any, tokens: Tokens) -> Any:
    if isinstance(result, Tensor):
        return SequencePart.of(result, tokens)
    return type(result)([SequencePart.of(each, tokens) for each in result])


def own_tokens(value: Any, tokens: Tokens, ndim: int) -> Any:
    """What meets this rank's tokens, of an operand that broadcasts to `ndim` dims."""
    if not isinstance(value, Tensor):
        return value
    at = tokens.at(tokens.dim - ndim + value.dim())
    if isinstance(value, SequencePart) and value.tokens == at:
        return value.local
    value = entire_of(value)
    return value if at.dim < 0 or value.shape[at.dim] == 1 else at.own(value)


def pointwise(func: Any, args: Any, kwargs: Any, part: SequencePart) -> Any:
    ndim = max(each.dim() for each in operands((*args, *kwargs.values())))
    tokens = part.tokens.at(part.tokens.dim + ndim - part.dim())
    args, kwargs = _mapped(lambda each: own_tokens(each, tokens, ndim), args, kwargs)
    return _as_parts(func(*args, **kwargs), tokens)


@_rule("where max min")
def _maybe_pointwise(func: Any, args: Any, kwargs: Any, part: SequencePart) -> Any:
    if len(args) == 3 if func.__name__ == "where" else len(operands(args)) == 2:
        return pointwise(func, args, kwargs, part)
    return NotImplemented if func.__name__ == "where" else _along_dim(func, args, kwargs, part)


@_rule("dropout")
def _dropout(func: Any, args: Any, kwargs: Any, part: SequencePart) -> Any:
    trains = _argument(args, kwargs, 2, "training", kwargs.get("train", True))
    if not trains or not _argument(args, kwargs, 1, "p", 0.5):
        return pointwise(func, args, kwargs, part)
    part.tokens.axis.dependencies += 1
    with part.tokens.axis.own_random_numbers():
        return pointwise(func, args, kwargs, part)


def conversion(func: Any, args: Any, kwargs: Any, part: SequencePart) -> Any:
    """Any further tensor gives only a dtype and a device."""
    is_new = func.__name__.startswith("new")
    if is_new and operands((*args[1:], *kwargs.values())):
        return NotImplemented
    if func.__name__ in ("new_empty", "new_zeros") and len(args) > 1:
        shape = tuple(args[1]) if isinstance(args[1], (list, tuple)) else args[1:]
        if len(shape) > 2 and shape.count(part.tokens.size) == 1:  # It is about to be filled.
            tokens = part.tokens.at(shape.index(part.tokens.size))
            return SequencePart.of(func(part.local, tokens.own_shape(shape), **kwargs), tokens)
    own, named = _mapped(local_of, args, kwargs)
    result = func(*own, **named)
    if is_new or not args or args[0] is not part or not isinstance(result, Tensor):
        return result if args else NotImplemented
    if result is own[0]:
        return part
    return SequencePart.of(result, part.tokens) if result.device == part.device else NotImplemented


# Views


def _blank(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


@_rule("view reshape flatten unflatten squeeze unsqueeze view_as reshape_as")
def _reshape(func: Any, args: Any, kwargs: Any, part: SequencePart) -> Any:
    if not args or args[0] is not part:
        return args[0].reshape(part.shape) if func.__name__.endswith("_as") else NotImplemented
    if any(not each.dim() for each in operands(args[1:])):
        return NotImplemented
    blanks, named = _mapped(_blank, args, kwargs)
    result, old = func(*blanks, **named), part.tokens
    before = math.prod(part.shape[: old.dim]) * old.outer
    after = math.prod(part.shape[old.dim + 1 :]) * old.inner
    for dim in range(result.dim()) if result.dtype == part.dtype and result.numel() else ():
        outer, rest = divmod(before, math.prod(result.shape[:dim]))
        inner, other_rest = divmod(after, math.prod(result.shape[dim + 1 :]))
        if not rest and not other_rest:
            tokens = old._replace(dim=dim, outer=outer, inner=inner)
            return SequencePart.of(part.local.reshape(tokens.own_shape(result.shape)), tokens)
    return NotImplemented


@_rule("""
    transpose swapaxes swapdims permute movedim moveaxis t T__get__ mT__get__ expand expand_as
    __getitem__ select narrow chunk split split_with_sizes tensor_split unbind
""")
def _view(func: Any, args: Any, kwargs: Any, part: SequencePart) -> Any:
    """The view of a tensor whose only stride is along the tokens shows where those go."""
    name, old = getattr(func, "__name__", ""), part.tokens
    if name == "expand_as":
        return args[0].expand(args[1].shape)
    indices = args[1] if name == "__getitem__" and isinstance(args[1], tuple) else args[1:]
    is_advanced = name == "__getitem__" and any(isinstance(e, (list, bool)) for e in indices)
    if not args or args[0] is not part or operands(args[1:]) or is_advanced:
        return NotImplemented
    strides = [_TOKEN_STRIDE * (dim == old.dim) for dim in range(part.dim())]
    views = func(torch.empty_strided(part.shape, strides, device="meta"), *args[1:], **kwargs)
    found = []
    for view in operands([views]):
        pairs = enumerate(zip(view.shape, view.stride(), strict=True))
        dims = [dim for dim, pair in pairs if pair == (old.size, _TOKEN_STRIDE)]
        if len(dims) != 1:
            return NotImplemented
        found.append(old.at(dims[0]))
    if name == "expand":
        return SequencePart.of(part.local.expand(found[0].own_shape(views.shape)), found[0])
    if len(found) == 1 and name in _CUTS:
        dim = _argument(args, kwargs, 1 if name == "narrow" else 2, "dim", 0)
        if dim % part.dim() == old.dim:
            return part if isinstance(views, Tensor) else (part,)
    result = func(part.local, *args[1:], **kwargs)
    parts = tuple(map(SequencePart.of, operands([result]), found))
    return parts[0] if isinstance(result, Tensor) else parts


@_rule("__setitem__")
def _set_item(func: Any, args: Any, kwargs: Any, part: SequencePart) -> Any:
    view, value = _view(Tensor.__getitem__, args[:2], {}, part), args[2]
    if view is NotImplemented or (isinstance(value, Tensor) and value.dim() > view.dim()):
        return NotImplemented
    view.local[...] = own_tokens(value, view.tokens, view.dim())
    return None


# Operations along other dims

_DIM_POSITIONS = {
    **dict.fromkeys("softmax log_softmax cumsum gather cat concat stack".split(), 1),  # noqa: SIM905
    **dict.fromkeys(("scatter", "scatter_", "scatter_add", "scatter_add_"), 1),
    **dict.fromkeys("sum mean prod var std amax amin max min argmax argmin".split(), 1),  # noqa: SIM905
    **dict.fromkeys("any all logsumexp sort argsort glu".split(), 1),  # noqa: SIM905
    **dict.fromkeys("topk norm normalize repeat_interleave linalg_vector_norm".split(), 2),  # noqa: SIM905
}
_LAST_BY_DEFAULT = ("topk", "sort", "argsort", "glu")


@_rule(" ".join(_DIM_POSITIONS.keys() - {"max", "min"}))
def _along_dim(func: Any, args: Any, kwargs: Any, part: SequencePart) -> Any:
    name, tokens, ndim = func.__name__, part.tokens, part.dim()
    default = -1 if name in _LAST_BY_DEFAULT else kwargs.get("axis")
    given = _argument(args, kwargs, _DIM_POSITIONS[name], "dim", default)
    dims = list(given) if isinstance(given, (list, tuple)) else [given]
    if not dims or any(type(each) is not int for each in dims):
        return NotImplemented
    dims = [each % (ndim + (name == "stack")) for each in dims]
    tensors = operands((*args, *kwargs.values()))
    fits = all(each.dim() == ndim and each.shape[tokens.dim] == tokens.size for each in tensors)
    if not fits or (tokens.dim in dims and name != "stack"):
        return NotImplemented
    args, kwargs = _mapped(lambda each: own_tokens(each, tokens, ndim), args, kwargs)
    result = func(*args, **kwargs)
    change = operands([result])[0].dim() - ndim
    shift = sum(dim <= tokens.dim for dim in dims) * ((change > 0) - (change < 0))
    return _as_parts(result, tokens.at(tokens.dim + shift))


def _on_last_dims(func: Any, args: Any, kwargs: Any, part: SequencePart, count: int) -> Any:
    """For an operation that reads only the last `count` dims of its one part."""
    others = [e for e in operands((*args, *kwargs.values())) if isinstance(e, SequencePart)]
    if len(others) > 1 or part.tokens.dim >= part.dim() - count:
        return NotImplemented
    args, kwargs = _mapped(local_of, args, kwargs)
    return SequencePart.of(func(*args, **kwargs), part.tokens)


@_rule("layer_norm rms_norm pad embedding one_hot view_as_complex view_as_real")
def _trailing(func: Any, args: Any, kwargs: Any, part: SequencePart) -> Any:
    name = func.__name__
    if not args or args[0] is not part:
        return NotImplemented
    if name == "one_hot" and _argument(args, kwargs, 1, "num_classes", -1) < 0:
        return NotImplemented
    if name == "embedding" and (kwargs.get("max_norm") or kwargs.get("scale_grad_by_freq")):
        return NotImplemented
    count = int(name == "view_as_complex")
    if name.endswith("norm"):
        shape = _argument(args, kwargs, 1, "normalized_shape")
        count = 1 if isinstance(shape, int) else len(shape)
    elif name == "pad":
        count = len(_argument(args, kwargs, 1, "pad")) // 2
    return _on_last_dims(func, args, kwargs, part, count)


@_rule("linear addmm")
def _linear(func: Any, args: Any, kwargs: Any, part: SequencePart) -> Any:
    at = int(func.__name__ == "addmm")
    if len(args) < at + 2 or args[at] is not part or (at and args[0].dim() > 1):
        return NotImplemented
    weight = args[at + 1]
    is_mixed = weight.is_floating_point() and weight.dtype != part.dtype
    if is_mixed and not torch.is_autocast_enabled(part.device.type):  # As `match_input` does.
        part = SequencePart.of(part.local.to(weight.dtype), part.tokens)
    return _on_last_dims(func, (*args[:at], part, *args[at + 1 :]), kwargs, part, 1)


@_rule("matmul __matmul__ bmm mm")
def _product(func: Any, args: Any, kwargs: Any, part: SequencePart) -> Any:
    """Eager attention takes this way: each rank's queries meet all keys."""
    if len(args) != 2 or kwargs or args[0] is not part or args[1].dim() < 2:
        return NotImplemented
    right, ndim = args[1], max(each.dim() for each in args)
    tokens = part.tokens.at(part.tokens.dim + ndim - part.dim())
    if tokens.dim == ndim - 1:
        return NotImplemented
    right = entire_of(right) if tokens.dim == ndim - 2 else own_tokens(right, tokens, ndim)
    return SequencePart.of(func(part.local, right), tokens)


@_rule("cross_entropy")
def _cross_entropy(func: Any, args: Any, kwargs: Any, part: SequencePart) -> Any:
    if len(args) != 2 or args[0] is not part or (part.dim(), part.tokens.dim) != (2, 0):
        return NotImplemented
    labels, reduction = entire_of(args[1]), kwargs.get("reduction", "mean")
    has_others = any(kwargs.get(key) is not None for key in ("weight", "size_average", "reduce"))
    if has_others or labels.is_floating_point():
        return NotImplemented
    axis, own = part.tokens.axis, part.tokens.own(labels)
    axis.losses += 1
    if reduction == "none":
        return SequencePart.of(func(part.local, own, **kwargs), part.tokens)
    losses = func(part.local, own, **{**kwargs, "reduction": "none"})
    total = axis.sum(losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32)))
    if reduction == "mean":
        total = total / (labels != kwargs.get("ignore_index", -100)).sum()
    return total.to(losses.dtype)


def is_in_custom_function() -> bool:
    """Also in its backward. Its own code decides what gradients mean, so it gets all tokens."""
    is_backward = _private.current_task() != _private.NO_TASK and not torch.is_grad_enabled()
    return is_backward or _private.in_custom_function()
