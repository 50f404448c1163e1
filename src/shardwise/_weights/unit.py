"""A weight, and the unit of weights that are gathered together."""

import copy
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._comm.mesh import Cut, ParallelMesh
from shardwise._comm.offload import Offloader
from shardwise._comm.transport import Transport
from shardwise._options import Precision, computed_in, is_rounded, summed_in
from shardwise._spec.buckets import BucketRule, shared_limit
from shardwise._spec.layout import Split
from shardwise._weights.shard_tensor import Lineage, lineage_of, marked


@dataclass
class Settings:
    """What may differ between units. `shardwise.fsdp` changes these while training."""

    precision: Precision
    reshard_after_forward: bool
    gatherer: Transport
    reducer: Transport
    pack_below: int
    replicas: Transport | None = None
    """To the ranks that hold the same shards."""
    neighbours: Transport | None = None
    """To the few ranks that a unit is resharded to between forward and backward."""
    host: Offloader | None = None
    """If the shards are offloaded."""
    sync: bool = True
    sync_replicas: bool = True
    kept_as_root: bool = False
    """Whether `reshard_after_forward` is off only until an outer module is sharded."""
    reshard_after_backward: bool = True
    forward_prefetch: int = 1
    backward_prefetch: int = 1
    reduces_in_flight: int = 1
    divisor: float | None = None
    after_reduce: Callable[[Tensor], None] | None = None
    zero_unused: bool = False

    def route(self) -> Hashable:
        """Equal for units that one gather or one reduce can serve. `None` if it must be alone."""
        if self.neighbours is not None or self.after_reduce is not None:
            return None
        wires = (self.gatherer, self.reducer, self.replicas)
        sums = (self.sync_replicas, self.reduces_in_flight, self.divisor, self.zero_unused)
        return (*(each and each.route for each in wires), self.pack_below, self.host, *sums)


class ParameterTable(dict[str, Any]):
    """A module's table of parameters, which also knows the weights behind them."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        super().__init__(parameters)
        self.weights: dict[str, ShardedWeight] = {}
        self.fresh: set[str] = set()
        """The module's names that have been given a new parameter."""

    def stored(self, name: str) -> Any:
        return dict.get(self, name)

    def store(self, name: str, value: Any) -> None:
        dict.__setitem__(self, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ParameterTable":
        new = memo[id(self)] = type(self)({})
        new.weights, new.fresh = copy.deepcopy((self.weights, self.fresh), memo)
        for name, value in self.items():
            weight = self.weights.get(name)
            lent = weight is not None and value is weight.unsharded_param
            new.store(name, new.weights[name].shard if lent else copy.deepcopy(value, memo))
        return new

    def __reduce_ex__(self, protocol: object) -> Any:
        raise RuntimeError(
            "A sharded model cannot be pickled: each rank holds only a part of it. "
            "Use shardwise.save, shardwise.export or shardwise.full_state_dict instead."
        )


class Places:
    """The tables that hold a weight, each with its name there. They own it, so this is weak."""

    def __init__(self) -> None:
        self._places: list[tuple[weakref.ref[ParameterTable], str]] = []

    def append(self, place: tuple[ParameterTable, str]) -> None:
        self._places.append((weakref.ref(place[0]), place[1]))

    def __iter__(self) -> Iterator[tuple[ParameterTable, str]]:
        return ((slots, name) for ref, name in self._places if (slots := ref()) is not None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Places":
        new = Places()
        for slots, name in self:
            new.append((copy.deepcopy(slots, memo), name))
        return new


_by_shard: "weakref.WeakValueDictionary[int, ShardedWeight]" = weakref.WeakValueDictionary()


def weight_of(tensor: object) -> "ShardedWeight | None":
    """The weight whose shard this is.

    Found by identity: `Module.to` replaces a shard's attributes, and refuses weak references.
    """
    return _by_shard.get(id(tensor))


class ShardedWeight:
    """One parameter of the model, however many names it has.

    With a `cut`, the *full* weight is this rank's part along the tensor axis, and `split` divides
    that. The *whole* weight is always all of it.

    Modules and autograd's graph own units, and units own weights. Nothing points back strongly,
    so a model's memory is freed with its last reference, and needs no garbage collection.
    """

    index: int
    _unit: "weakref.ref[Unit]"
    _empty_unit: "Unit"
    count = 0
    """How many the process has made."""

    def __init__(
        self,
        name: str,
        shard: DTensor,
        mesh: ParallelMesh,
        split: Split,
        cut: Cut | None,
        *,
        keeps_dtype: bool,
    ) -> None:
        ShardedWeight.count += 1
        self.name = name
        self.shard = marked(shard)
        self.shape = shard.shape
        self.mesh, self.split, self.cut = mesh, split, cut
        self.keeps_dtype = keeps_dtype
        self.checks_left = 3
        """How many more of its gradients may be compared along the tensor axis."""
        self.slots = Places()
        self.extension: tuple[nn.Module, Any] | None = None
        """For a tensor subclass with gather hooks: the module and the policy that they get."""
        self.unsharded_param: Tensor | None = None
        """A plain full parameter that has the shard's place for a while."""
        self.has_aliases = False
        """Whether the model has ever taken `.data` or `.numpy()` of a gathered copy."""
        self.cleared_at = 0
        """How many backwards had run when the user last cleared its gradient."""
        self.drift: str | None = None
        """The error, once the ranks are known to have changed it differently."""
        _by_shard[id(shard)] = self

    @property
    def unit(self) -> "Unit":
        """An empty one once the model is gone, which a parameter from before sharding may see."""
        return self._unit() or self._empty_unit

    @unit.setter
    def unit(self, unit: "Unit") -> None:
        self._unit, self._empty_unit = weakref.ref(unit), unit.emptied

    @property
    def id(self) -> int:
        """The same on every rank."""
        return hash((self.unit.id, self.index))

    def check_drift(self) -> None:
        if self.drift is not None:
            raise RuntimeError(self.drift)

    @property
    def local(self) -> Tensor:
        return _private.local(self.shard)

    @property
    def home(self) -> torch.device:
        """Where the shard belongs."""
        return self.mesh.comm.device if self.unit.settings.host is None else torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the model computes in."""
        wanted = None if self.keeps_dtype else self.unit.settings.precision.param_dtype
        return computed_in(self.local.dtype, wanted)

    @property
    def is_cast_down(self) -> bool:
        """Whether the model computes with fewer bits than the shard has."""
        return self.dtype.itemsize < self.local.dtype.itemsize

    @property
    def is_rounded(self) -> bool:
        """Whether it travels in 8 bits."""
        precision = self.unit.settings.precision
        return not self.extension and is_rounded(self.split, self.dtype, precision)

    @property
    def grad_dtype(self) -> torch.dtype:
        return getattr(self.shard, "grad_dtype", None) or self.local.dtype

    @property
    def reduce_dtype(self) -> torch.dtype:
        dtype = self.dtype
        if self.grad_dtype != self.local.dtype and not dtype.is_complex:
            dtype = torch.promote_types(dtype, self.grad_dtype)
        return summed_in(dtype, self.unit.settings.precision.reduce_dtype)

    def for_model(self, tensor: Tensor, *, is_whole: bool) -> Tensor:
        """The full or whole weight, as tensor parallelism expects it."""
        if self.cut is None:
            return tensor
        return self.mesh.for_model(tensor, self.cut, self.shape, is_whole=is_whole)

    def own_slots(self) -> Iterator[tuple[ParameterTable, str]]:
        """The places that hold the shard now, and not a stand-in."""
        return ((slots, name) for slots, name in self.slots if slots.stored(name) is self.shard)

    def rebind(self, shard: DTensor) -> None:
        """Take a new parameter of the same layout as the shard, under all the weight's names."""
        for slots, name in self.own_slots():
            slots.store(name, shard)
        del _by_shard[id(self.shard)]
        self.shard = marked(shard, Lineage(hash((lineage_of(self.shard).value, 1))))
        self.drift = None
        _by_shard[id(shard)] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedWeight":
        shard = memo.get(id(self.shard))
        if shard is None:
            with _private.hidden():
                local, host = self.local.clone(), self.unit.settings.host
                values = _private.like(self.shard, host.holding(local) if host else local)
                shard = memo[id(self.shard)] = _private.as_parameter(
                    values, self.shard.requires_grad
                )
            vars(shard).update(copy.deepcopy(vars(self.shard), memo))
        layout = (self.mesh, self.split, self.cut)
        new = memo[id(self)] = ShardedWeight(
            self.name, shard, *layout, keeps_dtype=self.keeps_dtype
        )  # type: ignore[arg-type]
        new.index, new.drift = self.index, self.drift
        new.unit, new.slots, new.extension = copy.deepcopy(
            (self.unit, self.slots, self.extension), memo
        )
        return new


class Unit:
    def __init__(
        self, name: str, weights: list[ShardedWeight], settings: Settings, runtime: Any
    ) -> None:
        self.name = name
        self.weights = weights
        self.settings = settings
        self.runtime = runtime
        self.id: int = runtime.registry.add(self)
        self.calls = 0
        """How many calls of the unit's modules are running and have a scope."""
        self.numel = sum(weight.shape.numel() for weight in weights)
        self.emptied: Unit = copy.copy(self)
        """The unit without its weights, for any of them that outlives it."""
        self.emptied.weights = []
        for index, weight in enumerate(weights):
            weight.unit, weight.index = self, index
            marked(weight.shard, Lineage(weight.id))

    @_private.opaque
    def __del__(self, known: Any = _by_shard) -> None:
        """Shards that an optimizer keeps are no model's from now on, whoever holds the weights."""
        for weight in self.weights:
            if known.get(id(weight.shard)) is weight:
                del known[id(weight.shard)]

    @property
    def mesh(self) -> ParallelMesh:
        return self.weights[0].mesh

    def bucket_rule(self) -> BucketRule:
        nbytes = self.numel * self.weights[0].dtype.itemsize // self.mesh.tensor.ranks
        limit = shared_limit(self.settings.pack_below, self.mesh.shard.ranks)
        route = self.settings.route() if nbytes < limit else None
        if route is None or any(weight.extension for weight in self.weights):
            return BucketRule(nbytes)
        return BucketRule(nbytes, limit, route)

    def trainable(self) -> list[ShardedWeight]:
        return [weight for weight in self.weights if weight.shard.requires_grad]

    def selected(self, mask: int) -> list[ShardedWeight]:
        return [weight for weight in self.weights if mask >> weight.index & 1]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Unit":
        new = memo[id(self)] = Unit(self.name, [], copy.copy(self.settings), self.runtime)
        new.numel = self.numel
        new.weights = [copy.deepcopy(weight, memo) for weight in self.weights]
        for weight in new.weights:
            marked(weight.shard, Lineage(hash((new.id, weight.index))))
        return new


def name_of(weights: list[ShardedWeight]) -> str:
    """Of the units that share a message."""
    first, last = weights[0].unit, weights[-1].unit
    return first.name if first is last else f"{first.name} to {last.name}"


def mask_of(weights: Iterable[ShardedWeight]) -> int:
    return sum(1 << weight.index for weight in weights)


class UnitRegistry:
    """The units of all models on one set of ranks, under ids that the ranks share."""

    def __init__(self) -> None:
        self.next_id = 0
        self.agreed_id = 0
        """All ranks know the same units below this id."""
        self._units: dict[int, weakref.ref[Unit]] = {}

    def add(self, unit: Unit) -> int:
        self._units[self.next_id] = weakref.ref(unit)
        self.next_id += 1
        return self.next_id - 1

    def alive(self) -> dict[int, Unit]:
        return {id: unit for id, ref in self._units.items() if (unit := ref()) is not None}

    def missing_from(self, alive: dict[int, Unit]) -> list[int]:
        return [id for id in self._units if id not in alive]

    def remove(self, ids: list[int]) -> None:
        for id in ids:
            self._units.pop(id, None)

    def weights(self) -> list[ShardedWeight]:
        return [weight for unit in self.alive().values() for weight in unit.weights]
