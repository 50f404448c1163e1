"""Where a weight is registered: a tied weight is in several modules' tables of parameters."""

import copy
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor


class Places:
    """Pairs of a table and a name. The tables own the weight, so these references are weak."""

    def __init__(self) -> None:
        self._places: list[tuple[weakref.ref[dict[str, Any]], str]] = []

    def add(self, table: Any, name: str) -> None:
        self._places.append((weakref.ref(table), name))

    def __iter__(self) -> Iterator[tuple[Any, str]]:
        return ((table, name) for ref, name in self._places if (table := ref()) is not None)

    def holding(self, parameter: Tensor) -> list[tuple[Any, str]]:
        """The places in which this very object is registered now."""
        return [(table, name) for table, name in self if dict.get(table, name) is parameter]

    def replace(self, old: Tensor, new: Tensor) -> None:
        for table, name in self.holding(old):
            dict.__setitem__(table, name, new)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Places":
        new = Places()
        for table, name in self:
            new.add(copy.deepcopy(table, memo), name)
        return new
