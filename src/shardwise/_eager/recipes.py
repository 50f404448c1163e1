"""How a sharded tensor was computed, so that one rank can read what the others never made.

`p.grad.float().abs()` runs on this rank's shard alone. To read the result, the rank fetches the
full `p.grad`, and repeats those operations on it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._comm.mesh import is_partial
from shardwise._weights.holdings import Holdings, Part
from shardwise._weights.shard_tensor import Lineage, ShardTensor, lineage_of

_MAX_DEPTH = 32


class Operand(NamedTuple):
    """A sharded tensor as it was at some moment. It does not keep the tensor alive."""

    lineage: Lineage
    value: int
    recipe: "Recipe | None"

    @classmethod
    def of(cls, tensor: Tensor, holdings: Holdings) -> "Operand":
        """Recipes of an earlier epoch may refer to gradients or state that have changed since."""
        lineage = lineage_of(tensor)
        recipe = lineage.recipe
        is_valid = recipe is not None and (recipe.value, recipe.epoch) == (
            lineage.value,
            holdings.epoch,
        )
        return cls(lineage, lineage.value, recipe if is_valid else None)


class Recipe(NamedTuple):
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    epoch: tuple[int, int]
    depth: int
    value: int = 0
    """The lineage of the result. A later edit changes that, and so ends the recipe."""


def begin(func: Callable[..., Any], args: Any, kwargs: Any, holdings: Holdings) -> Recipe | None:
    """Before a pointwise operation or a conversion. `None` if it could not be repeated."""
    kept, depth = [], 0
    for each in (*args, *kwargs.values()):
        if (
            isinstance(each, Tensor)
            and not each.dim()
            and not (isinstance(each, DTensor) and is_partial(each))
        ):
            each = _private.local_or_self(each).detach().clone()
        elif (
            isinstance(each, ShardTensor)
            and not is_partial(each)
            and not lineage_of(each).is_outdated()
        ):
            each = Operand.of(each, holdings)
            depth = max(depth, each.recipe.depth if each.recipe else 0)
        elif isinstance(each, (Tensor, list)):
            return None
        kept.append(each)
    if depth >= _MAX_DEPTH:
        return None
    named = dict(zip(kwargs, kept[len(args) :], strict=True))
    return Recipe(func, tuple(kept[: len(args)]), named, holdings.epoch, depth + 1)


class Replay:
    """Owns the list of tensors to fetch for some results, and computes those results from them."""

    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self.parts: dict[tuple[int, int], Part] = {}
        self._is_resolved: dict[int, bool] = {}

    def add(self, operand: Operand) -> bool:
        """Returns whether it can be had. Its own recipe is tried before the tensor itself is."""
        find, (lineage, value, recipe) = self._holdings.find_own, operand
        part = find(lineage, value, searches_heap=False)
        if part is None and recipe is not None and self._add_operands(recipe):
            return True
        if (part := part or find(lineage, value, searches_heap=True)) is not None:
            self.parts[id(lineage), value] = part
        return part is not None

    def _add_operands(self, recipe: Recipe) -> bool:
        if id(recipe) not in self._is_resolved:
            before = dict(self.parts), dict(self._is_resolved)
            given = (*recipe.args, *recipe.kwargs.values())
            is_resolved = all(self.add(each) for each in given if isinstance(each, Operand))
            if not is_resolved:
                self.parts = before[0]
                self._is_resolved = {k: v for k, v in self._is_resolved.items() if not v} | before[
                    1
                ]
            self._is_resolved[id(recipe)] = is_resolved
        return self._is_resolved[id(recipe)]

    def compute(self, operand: Operand, known: dict[tuple[int, int], Tensor]) -> Tensor:
        """`known` starts with the full values of `parts`, on the host."""
        key, recipe = (id(operand.lineage), operand.value), operand.recipe
        if key not in known:
            assert recipe is not None

            def full(each: Any) -> Any:
                """A copy, since the operation may be in place."""
                each = self.compute(each, known) if isinstance(each, Operand) else each
                return each.to("cpu", copy=True) if isinstance(each, Tensor) else each

            kwargs = {name: full(each) for name, each in recipe.kwargs.items()}
            with torch.no_grad():
                known[key] = recipe.func(*map(full, recipe.args), **kwargs).cpu()
        return known[key]
