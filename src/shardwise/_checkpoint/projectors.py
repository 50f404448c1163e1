"""The projectors that GaLore and its relatives keep in an optimizer's state.

One is saved as its class's name and its attributes. Loading imports nothing and calls nothing: the
class must be a plain one, named as a projector, that the optimizer's own package has imported.
"""

import sys
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardwise import _private
from shardwise._checkpoint import optimizer_kinds
from shardwise._files import trees
from shardwise._files.checks import MismatchError
from shardwise._weights.shard_tensor import marked

KEY = "shardwise_projectors"
"""The key, in a parameter's saved state, of its projectors."""


def _find(optimizer: Optimizer, module: str, name: str) -> type | None:
    bases = type(optimizer_kinds.inner(optimizer)).__mro__
    packages = {each.__module__.partition(".")[0] for each in bases} - {"torch", "builtins"}
    if module.partition(".")[0] not in packages or "Projector" not in name:
        return None
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if type(kind) is not type or (kind.__module__, kind.__name__) != (module, name):
        return None
    special = ("__new__", "__slots__", "__del__", "__setstate__", "__reduce__", "__reduce_ex__")
    return None if any(key in vars(base) for base in kind.__mro__[:-1] for key in special) else kind


def for_saving(optimizer: Optimizer, state: Any) -> Any:
    """Return one parameter's state, with its projectors as plain values."""
    found = {}
    for key, each in state.items() if isinstance(state, dict) else ():
        kind = type(each)
        if _find(optimizer, kind.__module__, kind.__name__) is kind:
            found[key] = {"module": kind.__module__, "name": kind.__name__, "values": vars(each)}
    return {k: v for k, v in state.items() if k not in found} | {KEY: found} if found else state


def check(optimizer: Optimizer, state: dict[str, Any], label: str) -> None:
    for each in state.get(KEY, {}).values():
        if _find(optimizer, str(each["module"]), str(each["name"])) is None:
            raise MismatchError(
                f"{label} has a {each['module']!s:.80}.{each['name']!s:.80}, which is no projector "
                f"of {optimizer_kinds.class_of(optimizer)}. Use the optimizer that saved it."
            )


def restore(optimizer: Optimizer, parameter: Tensor, saved: dict[str, Any]) -> None:
    def placed(_: Any, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return trees.mapped(value, placed)
        if isinstance(value, DTensor) and _private.cut_order(value.placements):
            return marked(value)
        return _private.local_or_self(value).to(parameter.device)

    for key, each in saved.items():
        kind = _find(optimizer, each["module"], each["name"])
        assert kind is not None
        projector: object = object.__new__(kind)
        optimizer.state[parameter][key] = projector
        vars(projector).update(placed(key, each["values"]))
