"""What shardwise keeps on each module of a sharded model."""

import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from shardwise import _private
from shardwise._engine.runtime import Runtime
from shardwise._options import Precision
from shardwise._weights.unit import ParameterTable, ShardedWeight, Unit

_ATTRIBUTE = "_shardwise"


@dataclass(eq=False)
class ModuleState:
    runtime: Runtime
    precision: Precision
    adopt: Callable[[nn.Module], None]
    """Shards the parameters that a model has gained since it was sharded."""
    root: "weakref.ref[nn.Module]"
    is_head: bool = False
    as_fsdp: bool = False
    """A module from `fully_shard` casts its output."""
    moves_inputs: bool = False
    """Whether its last call was the outermost one. A recomputation does as that call did."""
    owned: list[Unit] = field(default_factory=list)
    """For a head, the units that it has to itself or with the modules that it is listed with."""
    held: list[Unit] = field(default_factory=list)
    """The units of the nearest head that have weights under this module."""
    units: list[Unit] = field(default_factory=list)
    """All units that have weights under this module."""
    weights: list[ShardedWeight] = field(default_factory=list)
    """Those weights."""
    place: int = 0
    """The module's position in the model."""
    calls: int = 0
    fresh: set[str] = field(default_factory=set)
    """Names that have been given a new parameter."""
    registrations: int = 0
    """How many the process had made when the model was last searched for new parameters."""
    forwards: frozenset[str] = frozenset()
    """Methods that the user has declared to be forwards."""
    check: Callable[[nn.Module], bool] | None = None
    """May raise before a forward. It returns whether later forwards need it no more."""
    group: Any = None
    """The model's `TensorGroup`, if its mesh has a tensor axis."""
    is_block: bool = False
    encloses_blocks: bool = False
    encloses_adapted: bool = False
    """Whether any of those blocks is recomputed or compiled."""
    recomputes: bool = False
    is_compiled_by_user: bool = False
    compiled: Callable[..., Any] | None = None
    """Takes the module and its arguments."""
    compiler: Any = None
    """That of the user's own `torch.compile`, if the last forward ran under it."""
    has_compiled: bool = False
    draws: dict[Any, tuple[int, int]] = field(default_factory=dict)
    """For a compiled block under tensor parallelism: what `compiled_dropout` has found out."""
    still_buffers: frozenset[int] = frozenset()
    """The ids of large buffers that the block's last forward left as they were."""
    own_methods: dict[str, Any] = field(default_factory=dict)
    """Methods that were set on the module itself before shardwise wrapped them."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModuleState":
        new = memo[id(self)] = copy.copy(self)
        new.calls, new.draws = 0, {}
        for name in ("owned", "held", "units", "weights", "fresh", "own_methods", "group"):
            setattr(new, name, copy.deepcopy(getattr(self, name), memo))
        # The copy of a part is a model of its own, whose root `root_of` settles.
        root = memo.get(id(self.root()))
        new.root = _no_root if root is None else weakref.ref(root)  # type: ignore[assignment]
        return new

    def __reduce_ex__(self, protocol: Any) -> Any:
        return ParameterTable({}).__reduce_ex__(protocol)

    def __copy__(self) -> "ModuleState":
        return ModuleState(**vars(self))


def _no_root() -> None:
    return None


def find(module: nn.Module) -> ModuleState | None:
    return vars(module).get(_ATTRIBUTE)


def of(module: nn.Module) -> ModuleState:
    return vars(module)[_ATTRIBUTE]


def attach(module: nn.Module, new: ModuleState) -> None:
    vars(module)[_ATTRIBUTE] = new


def original(module: nn.Module, name: str) -> Callable[..., Any]:
    """A method as it was before shardwise wrapped it."""
    return of(module).own_methods.get(name) or getattr(type(module), name).__get__(module)


def root_of(module: nn.Module) -> nn.Module:
    root = of(module).root()
    return module if root is None else root


def weights_of(module: nn.Module) -> dict[str, ShardedWeight]:
    """Its own, by name."""
    table = _private.parameters_of(module)
    return table.weights if isinstance(table, ParameterTable) else {}


def units_under(model: nn.Module) -> list[Unit]:
    """Also for a model that only contains sharded ones."""
    found = (each for module in model.modules() if (each := find(module)) is not None)
    return list(dict.fromkeys(unit for each in found for unit in each.units))


def survey(root: nn.Module) -> None:
    """Work out which units lie under each module, after a change to the model."""
    _survey(root, [], weakref.ref(root), {})


def _survey(
    module: nn.Module,
    owned: list[Unit],
    root: "weakref.ref[nn.Module]",
    seen: dict[nn.Module, list[ShardedWeight]],
) -> list[ShardedWeight]:
    """Not a closure: one that calls itself is a cycle, which would keep the model alive."""
    if module in seen:
        return seen[module]
    here, seen[module] = of(module), []
    here.place, here.root = len(seen), root
    owned = here.owned if here.is_head else owned
    weights = dict.fromkeys(weights_of(module).values())
    for child in _private.children_of(module).values():
        if child is not None:
            weights.update(dict.fromkeys(_survey(child, owned, root, seen)))
    here.weights = seen[module] = list(weights)
    units = dict.fromkeys(weight.unit for weight in weights)
    here.units, here.held = list(units), [unit for unit in owned if unit in units]
    return here.weights
