"""Several optimizers in one checkpoint.

Those of one class are saved as one, by the names of their parameters. So it does not matter how a
list, or a pipeline's stages, divide the parameters among the optimizers of a class.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shardwise._checkpoint.optimizer_kinds import class_of
from shardwise._checkpoint.optimizers import Names
from shardwise._hooks.optimizers import rebind

ONE = "optimizer"
"""The key of the state, if all optimizers have one class."""
SEVERAL = "optimizers"
"""Otherwise the keys are this, a dot, and a class."""


def is_key(key: str) -> bool:
    return key.partition(".")[0] in (ONE, SEVERAL)


def is_list(given: Any) -> bool:
    return isinstance(given, (list, tuple))


def by_class(given: Any) -> dict[str, list[Any]]:
    """`given` is the `optimizer` argument of `save` or `load`."""
    found: dict[str, list[Any]] = {}
    for each in given if is_list(given) else [] if given is None else [given]:
        found.setdefault(class_of(each), []).append(each)
    return found


def _parameters(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def check(given: Any) -> None:
    if not given or not all(isinstance(each, Optimizer) for each in given):
        kinds = ", ".join(type(each).__name__ for each in given)
        raise ValueError(
            f"optimizer is the list [{kinds}]. Pass one or more torch optimizers in it, and "
            "anything else by name in `extra`."
        )
    for kind, optimizers in by_class(given).items():
        ids = [set(map(id, _parameters([each]))) for each in optimizers]
        if len(set().union(*ids)) != sum(map(len, ids)):
            raise ValueError(
                f"Two optimizers of the class {kind} have the same parameter. Pass one of them "
                "in the list, and the others by name in `extra`."
            )


def with_outsiders(names: Names, given: Any) -> Names:
    """Number the parameters outside the model throughout a list."""
    found = dict(names)
    for each in given if is_list(given) else ():
        rebind(each)
        for parameter in _parameters([each]):
            found.setdefault(id(parameter), f"#{len(found) - len(names)}")
    return found


def names_of_others(optimizer: Any, alike: list[Any], names: Names) -> set[str]:
    return {names[id(each)] for each in _parameters(e for e in alike if e is not optimizer)}
