"""The operations on logits that can wait, since they treat each token alone."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

_ARITHMETIC = "add sub mul div truediv true_divide multiply divide pow neg"
_POINTWISE = frozenset(
    f"{_ARITHMETIC} radd rsub rmul tanh sigmoid exp clamp clip clamp_min clamp_max masked_fill "
    "nan_to_num clone".split()
)
_CASTS = frozenset(["to", "type_as", "float", "double", "half", "bfloat16"])
_RESHAPES = frozenset(["view", "reshape", "flatten", "squeeze", "unsqueeze"])
_ALIASES = frozenset(["detach", "contiguous"])
IN_PLACE: dict[str, Callable[..., Tensor]] = {
    **{f"{name}_": getattr(Tensor, name) for name in ("add", "sub", "mul", "div", "tanh", "clamp")},
    **{f"__i{name}__": getattr(Tensor, name) for name in ("add", "sub", "mul", "div")},
    "__itruediv__": Tensor.div,
}
"""For the name of an edit, the function that returns its result instead."""


@dataclass(frozen=True)
class Modes:
    """Autograd's and autocast's, as they were when an operation was asked for."""

    with_grad: bool
    device_type: str
    autocast: torch.dtype | None

    @classmethod
    def now(cls, device: torch.device) -> "Modes":
        is_on = torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if is_on else None
        return cls(torch.is_grad_enabled(), device.type, dtype)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        with (
            torch.set_grad_enabled(self.with_grad and torch.is_grad_enabled()),
            torch.autocast(self.device_type, self.autocast, enabled=self.autocast is not None),
        ):
            yield


@dataclass(frozen=True, eq=False)
class Step:
    """A call, without the logits that are its first argument."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    modes: Modes

    def __call__(self, logits: Tensor, replaced: Mapping[int, Tensor] | None = None) -> Tensor:
        get = (replaced or {}).get
        args = [get(id(each), each) for each in self.args]
        kwargs = {name: get(id(each), each) for name, each in self.kwargs.items()}
        with self.modes.again():
            return self.function(logits, *args, **kwargs)

    def weights(self) -> list[Tensor]:
        given = (*self.args, *self.kwargs.values())
        return [each for each in given if isinstance(each, Tensor) and each.requires_grad]


@dataclass(frozen=True, eq=False)
class Recipe:
    """How some logits follow from the head's output."""

    tokens: Tensor
    """For each row, the number of its token in the head's input. No number occurs twice."""
    sample: Tensor
    """One row, which shows the dtype, the device, the width and whether gradients flow."""
    steps: tuple[Step, ...] = ()
    """What makes them from the whole output."""
    row_steps: tuple[Step, ...] = ()
    """What makes their rows from any rows of that output."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.tokens.shape, self.sample.shape[-1])

    def then(self, step: Step, row_step: Step | None, tokens: Tensor | None = None) -> "Recipe":
        if row_step is None and not step.modes.with_grad:
            row_step = Step(Tensor.detach, (), {}, step.modes)
        return Recipe(
            self.tokens if tokens is None else tokens,
            self.sample if row_step is None else on_rows(row_step, self.sample),
            (*self.steps, step),
            self.row_steps if row_step is None else (*self.row_steps, row_step),
        )


def on_rows(step: Step, rows: Tensor, replaced: Mapping[int, Tensor] | None = None) -> Tensor:
    """An operand such as a bias of [1, 1, vocabulary] adds dims, which this takes off again."""
    return step(rows, replaced).flatten(0, -2)


def may_alias(name: str) -> bool:
    """Whether the result of a recorded operation may share its operand's memory."""
    return name.strip("_") not in _POINTWISE and name not in _CASTS


def record(recipe: Recipe, function: Any, args: Any, kwargs: Any) -> Recipe | None:
    """The recipe for `function(logits, *args, **kwargs)`, or `None` if that needs real logits."""
    name, modes = getattr(function, "__name__", ""), Modes.now(recipe.sample.device)
    if "out" in kwargs:
        return None
    if name in _CASTS:
        cast = function(recipe.sample, *args, **kwargs)
        if cast.device != recipe.sample.device or not cast.is_floating_point():
            return None
        if cast is recipe.sample:
            return recipe
        step = Step(Tensor.to, (cast.dtype,), {"copy": True}, modes)
        return recipe.then(step, step)
    if name in _RESHAPES:
        shaped = function(torch.empty(recipe.shape, device="meta"), *args, **kwargs)
        if shaped.shape[-1:] != recipe.shape[-1:] or any(type(a) is torch.dtype for a in args):
            return None
        tokens = recipe.tokens.reshape(shaped.shape[:-1])
        return recipe.then(Step(function, args, kwargs, modes), None, tokens)
    if name == "__getitem__":
        return _indexed(recipe, args[0], modes)
    is_pointwise = name in _ALIASES or (name not in IN_PLACE and _is_pointwise(name))
    if is_pointwise and all(_suits_all_rows(each, recipe) for each in (*args, *kwargs.values())):
        copies = {key: _kept(each) for key, each in kwargs.items()}
        step = Step(function, tuple(map(_kept, args)), copies, modes)
        return recipe.then(step, step)
    return None


def _is_pointwise(name: str) -> bool:
    return name.removeprefix("__").removesuffix("__") in _POINTWISE


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor or nn.Parameter in type(tensor).__mro__[:2]


def _suits_all_rows(operand: Any, recipe: Recipe) -> bool:
    if not isinstance(operand, Tensor):
        return True
    is_one_row = operand.dim() <= len(recipe.shape) and operand.shape[:-1].numel() == 1
    return _is_plain(operand) and is_one_row


def _kept(operand: Any) -> Any:
    """A copy, since a weight is freed after the forward, and a buffer may be edited."""
    return operand.clone() if isinstance(operand, Tensor) else operand


def _indexed(recipe: Recipe, index: Any, modes: Modes) -> Recipe | None:
    """Slices and masks of the tokens, as in a shift, and a slice of the vocabulary."""
    items = list(index) if isinstance(index, tuple) else [index]
    used = 0
    for item in items:
        if isinstance(item, Tensor) and item.dtype == torch.bool:
            used += item.dim()
        elif type(item) in (slice, int):
            used += 1
        elif item is not Ellipsis:
            return None
    last = slice(None)
    if items and items[-1] is not Ellipsis:
        reaches_last = used == len(recipe.shape) or any(each is Ellipsis for each in items)
        last = items.pop() if reaches_last else last
    elif used >= len(recipe.shape):
        return None
    if type(last) is not slice:
        return None
    kept = tuple(map(_kept, index)) if isinstance(index, tuple) else _kept(index)
    columns = Step(Tensor.__getitem__, ((..., last),), {}, modes)
    return recipe.then(
        Step(Tensor.__getitem__, (kept,), {}, modes),
        None if last == slice(None) else columns,
        recipe.tokens[tuple(items)],
    )
