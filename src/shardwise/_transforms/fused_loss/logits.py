"""Logits that have no memory until something needs their values."""

import inspect
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from shardwise import _private
from shardwise._transforms.fused_loss import steps
from shardwise._transforms.fused_loss.head import HeadCall
from shardwise._transforms.fused_loss.steps import Recipe, Step

_PROPERTIES = (
    "shape dtype device ndim layout requires_grad grad_fn is_leaf is_cpu is_cuda is_meta is_sparse "
    "is_nested is_quantized itemsize nbytes"
)
_METHODS = "size dim ndimension numel nelement element_size is_floating_point is_complex __len__"
_METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES.split()]
    + [getattr(Tensor, name) for name in _METHODS.split()]
    + [torch.is_floating_point, torch.is_complex, torch.numel]
)
_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)


@dataclass
class Outcome:
    """What has become of the logits of one forward."""

    is_running: bool = True
    is_fused: bool = False
    whole_for: str | None = None
    """The operation that first needed all their values."""


@dataclass(eq=False)
class Family:
    """The lazy logits that come from one call of the head. All become real at the same time.

    So those that are views share memory, and an edit of one does not reach an earlier copy.
    """

    head: HeadCall
    outcome: Outcome
    members: "list[weakref.ref[LazyLogits]]" = field(default_factory=list)

    def compute(self, reason: str) -> None:
        self.outcome.whole_for = self.outcome.whole_for or reason
        members = [each for known in self.members if (each := known()) is not None]
        with_grad = any(each.recipe.sample.requires_grad for each in members)
        with torch.inference_mode(False), torch.set_grad_enabled(with_grad):
            _finish(self.head.whole(), members, 0)


def _finish(value: Tensor, members: "list[LazyLogits]", done: int) -> None:
    """`value` is the result of the first `done` steps, which the members have in common."""
    branches: dict[Step, list[LazyLogits]] = {}
    for each in members:
        if len(each.recipe.steps) == done:
            each.value, each.family = value, None
        else:
            branches.setdefault(each.recipe.steps[done], []).append(each)
    for step, branch in branches.items():
        _finish(step(value), branch, done + 1)


class LazyLogits(Tensor):
    """Has a `family` and a `recipe` until it is read, and from then on stands for its `value`."""

    recipe: Recipe
    family: Family | None
    value: Tensor
    has_aliases = False

    @classmethod
    def of(cls, family: Family, recipe: Recipe) -> "LazyLogits":
        new = _Unread.apply(recipe.sample, recipe.shape)
        new.family, new.recipe = family, recipe
        family.members.append(weakref.ref(new))
        return new

    def read(self, reason: str) -> Tensor:
        if self.family is not None:
            self.family.compute(reason)
        return self.value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else kwargs.get("input")
        if isinstance(first, LazyLogits) and first.family is not None:
            if func in _METADATA:
                with _private.no_torch_function():
                    return func(*args, **kwargs)
            result = None
            if func is functional.cross_entropy:
                result = _fused(first, first.family, args, kwargs)
            elif args:
                result = _recorded(first, first.family, func, args[1:], kwargs)
            if result is not None:
                return result
        return _on_values(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_values(func, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read("pickle").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.read("deepcopy").__deepcopy__(memo)


class _Unread(Function):
    """Makes a `LazyLogits`. A gradient gets here only through code that did not read its value."""

    @staticmethod
    def forward(ctx: Any, sample: Tensor, shape: tuple[int, ...]) -> Tensor:
        return _private.empty_wrapper(LazyLogits, shape, sample.dtype, sample.device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:  # type: ignore[override]
        raise RuntimeError(
            "With fused_loss=True the logits are computed when they are first read, which a custom "
            "autograd Function does too late. Pass it output.logits.view_as(output.logits)."
        )


def _on_values(func: Any, args: Any, kwargs: Any) -> Any:
    leaves, rebuild = _private.flatten((args, kwargs))
    reason = getattr(func, "__name__", str(func))
    args, kwargs = rebuild([e.read(reason) if isinstance(e, LazyLogits) else e for e in leaves])
    return func(*args, **kwargs)


def _recorded(logits: LazyLogits, family: Family, func: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(func, "__name__", "")
    if any(isinstance(each, LazyLogits) for each in (*args, *kwargs.values())):
        return None
    if name in steps.IN_PLACE:
        old = logits.recipe.sample
        if logits.has_aliases:
            return None
        recipe = steps.record(logits.recipe, steps.IN_PLACE[name], args, kwargs)
        new = old if recipe is None else recipe.sample
        if recipe is None or (new.dtype, new.requires_grad) != (old.dtype, old.requires_grad):
            return None
        logits.recipe = recipe
        return logits
    recipe = steps.record(logits.recipe, func, args, kwargs)
    if recipe is None or recipe is logits.recipe:
        return None if recipe is None else logits
    result = LazyLogits.of(family, recipe)
    if steps.may_alias(name):
        logits.has_aliases = result.has_aliases = True
    return result


def _fused(logits: LazyLogits, family: Family, args: Any, kwargs: Any) -> Tensor | None:
    """`None` for any but a sum or mean over labels, in the model's own forward."""
    bound = _CROSS_ENTROPY.bind(*args, **kwargs)
    bound.apply_defaults()
    given, recipe = bound.arguments, logits.recipe
    target, reduction = given["target"], given["reduction"]
    if (
        not family.outcome.is_running
        or any(given[name] is not None for name in ("weight", "size_average", "reduce"))
        or reduction not in ("mean", "sum")
        or target.dtype != torch.int64
        or recipe.tokens.dim() != 1
        or target.shape != recipe.tokens.shape
    ):
        return None
    family.outcome.is_fused = True
    smoothing = given["label_smoothing"]
    return family.head.loss(recipe, target, given["ignore_index"], reduction, smoothing)
