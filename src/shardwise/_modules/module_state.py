"""What shardwise keeps on each module of a sharded model."""

import copy
import functools
import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from shardwise import _private
from shardwise._comm.mesh import ParallelMesh
from shardwise._engine.runtime import Runtime
from shardwise._modules.parameter_table import refuse_pickling, weights_of
from shardwise._options import Precision
from shardwise._weights.parallelism import Parallelism
from shardwise._weights.unit import ShardedWeight, Unit

ATTRIBUTE = "_shardwise"


@dataclass
class CallState:
    """What the wrappers around a module's methods remember."""

    own_methods: dict[str, Any] = field(default_factory=dict)
    """Methods that were set on the module itself before shardwise wrapped them."""
    forward_methods: frozenset[str] = frozenset()
    """Methods that the user has declared to be forwards."""
    depth: int = 0
    """How many of its forwards are running."""
    moves_inputs: bool = False
    """Whether its last call was the outermost one. A recomputation does as that call did."""
    check: Callable[[nn.Module], bool] | None = None
    """May raise before a forward. It returns whether later forwards need it no more."""
    around_forward: Callable[..., Any] | None = None
    """Runs in place of the forward. It takes the module, that forward, and its arguments."""


@dataclass
class BlockState:
    """Whether and how a module is recomputed or compiled. See `_transforms/blocks.py`."""

    is_block: bool = False
    encloses_blocks: bool = False
    encloses_transformed: bool = False
    """Whether any of those blocks is recomputed or compiled."""
    recomputes: bool = False
    offloads_inputs: bool = False
    still_buffers: frozenset[int] = frozenset()
    """The ids of large buffers that the block's last forward left as they were."""
    compiled: Callable[..., Any] | None = None
    """From `compile=`. It takes the module and its arguments."""
    is_compiled_by_user: bool = False
    compiler: Any = None
    """That of the user's own `torch.compile`, if the last forward ran under it."""
    has_compiled: bool = False

    @property
    def is_transformed(self) -> bool:
        return self.recomputes or self.compiled is not None


@dataclass
class LateState:
    """For parameters that are added after sharding. See `late_parameters.py`."""

    adopt: Callable[[nn.Module], None]
    """Shards those that a model has gained."""
    new_names: set[str] = field(default_factory=set)
    """The module's names that have been given a new parameter."""
    plain_names: frozenset[str] = frozenset()
    """Those whose parameters were left plain on purpose. A copy of the model has them too."""
    registrations: int = 0
    """How many the process had made when the model was last searched for new parameters."""


@dataclass(eq=False)
class ModuleState:
    """A module's place in its sharded model, as FSDP2's `FSDPState` is. Heads own their units."""

    runtime: Runtime
    mesh: ParallelMesh
    """The one that the model was sharded on. The units of experts may lie on another."""
    precision: Precision
    parallelism: Parallelism
    root: "weakref.ref[nn.Module]"
    late: LateState
    is_head: bool
    as_fsdp: bool
    """Whether `fully_shard` was called on it."""
    calls: CallState = field(default_factory=CallState)
    block: BlockState = field(default_factory=BlockState)
    owned: list[Unit] = field(default_factory=list)
    """The units that it heads. Modules that are passed together to `fully_shard` share them."""
    covered: list[Unit] = field(default_factory=list)
    """The nearest head's units that have weights under this module. Its forward holds them."""
    units: list[Unit] = field(default_factory=list)
    """All units that have weights under this module."""
    weights: list[ShardedWeight] = field(default_factory=list)
    """Those weights."""
    owned_below: list[Unit] = field(default_factory=list)
    """On the root: the units of all heads, to notice when a head is removed from the model."""
    position: int = 0
    """The module's index among the model's."""

    __reduce_ex__ = refuse_pickling

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModuleState":
        new = memo[id(self)] = replace(self, block=replace(self.block))
        for name in ("owned", "owned_below", "covered", "units", "weights", "parallelism"):
            setattr(new, name, copy.deepcopy(getattr(self, name), memo))
        new.late = replace(self.late, new_names=copy.deepcopy(self.late.new_names, memo))
        own_methods = copy.deepcopy(self.calls.own_methods, memo)
        new.calls = replace(self.calls, own_methods=own_methods, depth=0)
        # The copy of a part is a model of its own, whose root `root_of` settles.
        root = memo.get(id(self.root()))
        new.root = _no_root if root is None else weakref.ref(root)  # type: ignore[assignment]
        return new


def _no_root() -> None:
    return None


def find(module: nn.Module) -> ModuleState | None:
    return vars(module).get(ATTRIBUTE)


of: Callable[[nn.Module], ModuleState] = operator.attrgetter(ATTRIBUTE)


def attach(module: nn.Module, new: ModuleState) -> None:
    vars(module)[ATTRIBUTE] = new


def original(module: nn.Module, name: str) -> Callable[..., Any]:
    """A method as it was before shardwise wrapped it, and a forward with its `around_forward`."""
    calls = of(module).calls
    method = calls.own_methods.get(name) or getattr(type(module), name).__get__(module)
    if name == "forward" and calls.around_forward is not None:
        return functools.partial(calls.around_forward, module, method)
    return method


def root_of(module: nn.Module) -> nn.Module:
    root = of(module).root()
    return module if root is None else root


def units_under(model: nn.Module) -> list[Unit]:
    """Also for a model that only contains sharded ones."""
    found = (each for module in model.modules() if (each := find(module)) is not None)
    return list(dict.fromkeys(unit for each in found for unit in each.units))


def with_weights_under(model: nn.Module) -> list[ModuleState]:
    """The states of the modules that have sharded weights of their own."""
    return [of(module) for module in model.modules() if weights_of(module)]


def index_units(root: nn.Module) -> None:
    """Work out which units lie under each module, after a change to the model."""
    seen: dict[nn.Module, list[ShardedWeight]] = {}
    _index_units(root, [], weakref.ref(root), seen)
    of(root).owned_below = [unit for module in seen for unit in of(module).owned]


def _index_units(
    module: nn.Module,
    owned: list[Unit],
    root: "weakref.ref[nn.Module]",
    seen: dict[nn.Module, list[ShardedWeight]],
) -> list[ShardedWeight]:
    """Not a closure: one that calls itself is a cycle, which would keep the model alive."""
    if module in seen:
        return seen[module]
    here, seen[module] = of(module), []
    here.position, here.root, here.owned_below = len(seen), root, []
    owned = here.owned if here.is_head else owned
    weights = dict.fromkeys(weights_of(module).values())
    for child in _private.children_of(module).values():
        if child is not None:
            weights.update(dict.fromkeys(_index_units(child, owned, root, seen)))
    here.weights = seen[module] = list(weights)
    units = dict.fromkeys(weight.unit for weight in weights)
    here.units, here.covered = list(units), [unit for unit in owned if unit in units]
    return here.weights
