"""A sharded weight, and the unit of weights that are all-gathered together.

In FSDP2 these are `FSDPParam` and `FSDPParamGroup`. Modules and autograd's graph own units, and
units own weights. Nothing points back strongly, so a model's memory is freed with its last
reference, and needs no garbage collection.
"""

import copy
import dataclasses
import enum
import operator
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._comm.mesh import ParallelMesh, from_local
from shardwise._options import Precision
from shardwise._spec import buckets
from shardwise._spec.param_spec import ParamSpec
from shardwise._weights.parallelism import Parallelism
from shardwise._weights.places import Places
from shardwise._weights.policies import GradientPolicy, ReshardPolicy, Transports
from shardwise._weights.shard_tensor import Lineage, lineage_of, marked

_by_shard: "weakref.WeakValueDictionary[int, ShardedWeight]" = weakref.WeakValueDictionary()


def weight_of(tensor: object) -> "ShardedWeight | None":
    """The weight whose shard this is.

    It is found by identity: `Module.to` replaces a shard's attributes, and refuses weak references.
    """
    return _by_shard.get(id(tensor))


shard_of: "Callable[[ShardedWeight], DTensor]" = operator.attrgetter("shard")


def weights_of_all(tensors: Iterable[object]) -> "list[ShardedWeight | None]":
    """`weight_of` each."""
    references = _by_shard.data  # type: ignore[attr-defined]
    return [(found := references.get(id(each))) and found() for each in tensors]


def units_of(weights: "Iterable[ShardedWeight | None]") -> "list[Unit]":
    """Each once, in order."""
    return [each.unit for each in {id(w.unit_ref): w for w in weights if w is not None}.values()]


class WeightState(enum.Enum):
    """Which parameter is registered in the weight's modules. A pass does not unshard this way.

    While a forward runs, `module.weight` returns the unsharded weight without registering it.
    """

    SHARDED = "the shard, a DTensor"
    UNSHARDED = "the unsharded weight in the compute dtype, after FSDPModule.unshard()"
    FULL = "the full weight in the shard's dtype, inside shardwise.gathered()"


class ShardedWeight:
    """One parameter of the model, however many names it has.

    It owns the shard, which is the `nn.Parameter` that optimizers see. Its `state` changes only
    when the user holds it unsharded, in `_eager/user_holds.py`.
    """

    index: int
    """Its position in its unit."""
    unit_id: int
    id: int
    """The same on every rank."""
    unit_ref: "weakref.ref[Unit]"
    count = 0
    """How many weights the process has made."""

    def __init__(self, spec: ParamSpec, shard: DTensor, mesh: ParallelMesh) -> None:
        ShardedWeight.count += 1
        self.spec, self.mesh, self.shard = spec, mesh, marked(shard)
        self.name, self.shape, self.split = spec.name, spec.shape, spec.split
        self.places = Places()
        self.state = WeightState.SHARDED
        self.unsharded_param: Tensor | None = None
        """The parameter that is registered in the shard's place, in the other two states."""
        self.is_edited: Callable[[], bool] = bool
        """Whether that parameter has edits which the shard lacks."""
        self.has_aliases = False
        """Whether the model has ever taken `.data` or `.numpy()` of an unsharded copy."""
        self.hook_grad: DTensor | None = None
        """The last backward's gradient, while a hook on another rank may be reading it."""
        self.last_gradient: tuple[Any, Any, Any] = (None, None, None)
        self.last_encoding: tuple[Any, Any, Any] = (None, None, None)
        """Caches for the reduce-scatter and the all-gather: two keys, and then the result."""
        self.cleared_at = 0
        """How many backwards had run when the user last cleared its gradient."""
        self.drift: str | None = None
        """The error message, once the ranks are known to have changed it differently."""
        _by_shard[id(shard)] = self

    @property
    def unit(self) -> "Unit":
        unit = self.unit_ref()
        assert unit is not None, "The weight has outlived its model."
        return unit

    @property
    def is_orphan(self) -> bool:
        """Whether its model is gone. A tensor that the user has kept can keep a weight alive."""
        return self.unit_ref() is None

    local: Any = property(_private.local_of_shard, doc="The plain tensor inside the shard.")

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the model computes in."""
        return self.spec.codec.compute_dtype(self.local.dtype)

    @property
    def is_cast_down(self) -> bool:
        """Whether the model computes with fewer bits than the shard has."""
        return self.dtype.itemsize < self.local.dtype.itemsize

    @property
    def grad_dtype(self) -> torch.dtype:
        return getattr(self.shard, "grad_dtype", None) or self.local.dtype

    def check_drift(self) -> None:
        if self.drift is not None:
            raise RuntimeError(self.drift)

    def shard_of(self, full: Tensor) -> DTensor:
        """A copy of this rank's shard of a full tensor, laid out as the weight's own."""
        own = self.spec.copy_shard(full, self.mesh.shard_device)
        return _private.like(self.shard, self.mesh.for_storage(own))

    def on_model_mesh(self, unsharded: Tensor) -> DTensor:
        """The model-parallel ranks' unsharded weights, as one DTensor."""
        placements = [each.placement for each in self.spec.model_splits]
        return from_local(unsharded, self.mesh.model_mesh, placements, self.shape)

    def keep_dtype(self) -> None:
        """Exempt it from mixed precision."""
        codec = dataclasses.replace(self.spec.codec, param_dtype=None)
        self.spec = dataclasses.replace(self.spec, codec=codec)

    def rebind(self, shard: DTensor) -> None:
        """Make a new parameter of the same layout the shard, under all the weight's names."""
        self.places.replace(self.shard, shard)
        del _by_shard[id(self.shard)]
        self.shard = marked(shard, Lineage(hash((lineage_of(self.shard).value, 1))))
        self.drift = None
        _by_shard[id(shard)] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedWeight":
        if self.is_edited():
            raise RuntimeError(
                f"{self.name} has an edit that its shards lack so far, and so would a copy. "
                "Copy the model after leaving shardwise.gathered(), or after reshard()."
            )
        shard = memo.get(id(self.shard))
        if shard is None:
            with _private.hidden():
                values = _private.like(self.shard, self.mesh.for_storage(self.local.clone()))
                shard = _private.as_parameter(values, self.shard.requires_grad)
            memo[id(self.shard)] = shard
            vars(shard).update(copy.deepcopy(vars(self.shard), memo))
        new = memo[id(self)] = ShardedWeight(self.spec, shard, self.mesh)
        new.drift = self.drift
        codec, new.places, _ = copy.deepcopy((self.spec.codec, self.places, self.unit_ref()), memo)
        new.spec = dataclasses.replace(self.spec, codec=codec)  # A codec may refer to a module.
        return new


class Hold(enum.IntEnum):
    """A reason for a unit to stay unsharded. It may be resharded once it has none."""

    CALL = 0
    """One of its modules is running."""
    SAVED = 1
    """Backward has unpacked some of the weights that a forward saved, and will need the others."""
    NEXT_FORWARD = 2
    """The user asked for it early, by `unshard()` or `set_reshard_after_backward(False)`."""


@dataclass(eq=False)
class Unsharded:
    """A unit's weights after an all-gather."""

    tensors: list[Tensor]
    versions: list[int]
    """The shards' version counters at the all-gather."""
    is_validated: bool = True
    """Whether the running pass has made it, or has checked that the shards are unchanged."""
    outputs: tuple[Tensor, ...] | None = None
    """The same tensors as outputs of an `UnshardFunction`, once a forward has used them."""
    for_modules: tuple[Tensor, ...] | None = None
    """Those outputs as modules get them, which differs under model parallelism."""
    unpacking: dict[object, int] = field(default_factory=dict)
    """For each `SavedGroup` that backward has begun to unpack, how many weights are left."""


class UnitState:
    """Whether a unit is unsharded, and why. The planner simulates a step with only this much."""

    def __init__(self, id: int, name: str, reshard: ReshardPolicy) -> None:
        self.id, self.name, self.reshard = id, name, reshard
        self.weights: list[ShardedWeight] = []
        self.unsharded: Unsharded | None = None
        self.holds = [0] * len(Hold)
        """For each `Hold`, how many there are."""

    def versions(self) -> list[int]:
        return _private.versions(list(map(shard_of, self.weights)))

    def set_unsharded(self, unsharded: Unsharded | None) -> None:
        """Replace or free the unsharded weights. Only running calls keep their holds."""
        self.unsharded = unsharded
        self.holds[Hold.SAVED] = self.holds[Hold.NEXT_FORWARD] = 0


class Unit(UnitState):
    """The weights that are all-gathered together, and whose gradients are reduced together.

    It owns them, their settings, and their unsharded copies. The engine's `UnshardedCache` decides
    when those copies are made and freed.
    """

    def __init__(
        self,
        name: str,
        registry: "UnitRegistry",
        mesh: ParallelMesh,
        precision: Precision,
        transports: Transports,
        reshard: ReshardPolicy,
        parallelism: Parallelism,
    ) -> None:
        super().__init__(registry.add(self), name, reshard)
        self.mesh, self.precision, self.parallelism = mesh, precision, parallelism
        self.transports, self.grad_policy = transports, GradientPolicy()
        self._registry = registry
        self.numels: tuple[int, ...] = ()
        self.as_fsdp: object = None
        """If it is from `fully_shard`, the mixed precision policy that it was given."""

    def add(self, weight: ShardedWeight) -> None:
        weight.unit_ref, weight.unit_id, weight.index = (
            weakref.ref(self),
            self.id,
            len(self.weights),
        )
        weight.id = hash((self.id, weight.index))
        marked(weight.shard, Lineage(weight.id))
        self.weights.append(weight)
        self.numels += (weight.shape.numel(),)

    @_private.opaque
    def __del__(self, known: Any = _by_shard) -> None:
        """Shards that an optimizer keeps belong to no model from now on."""
        for weight in self.weights:
            weight.unsharded_param, weight.is_edited = None, bool  # They refer back to the weight.
            if known.get(id(weight.shard)) is weight:
                del known[id(weight.shard)]
        self._registry.on_drop(self.id, self.weights)

    @property
    def grad_divisor(self) -> float:
        return self.grad_policy.divisor or self.weights[0].spec.grad_divisor

    def bucket_rule(self) -> buckets.BucketRule:
        first, transports, policy = self.weights[0], self.transports, self.grad_policy
        route = None
        if transports.reshard is None and policy.hook is None and not self.parallelism.exchanges:
            carriers = (transports.all_gather, transports.reduce_scatter, transports.all_reduce)
            route = (
                *[each and each.route for each in carriers],
                *(transports.pack_below, self.mesh.offloader, self.grad_divisor),
                *(policy.all_reduce, policy.max_in_flight, policy.zero_unused),
            )
        itemsize = first.dtype.itemsize
        rule = buckets.rule_for(first.spec, self.numels, itemsize, transports.pack_below, route)
        return rule._replace(lead=max(self.reshard.backward_prefetch, 1))

    def wrapped(self) -> list[ShardedWeight]:
        """The weights that modules get through `Parallelism.to_module`."""
        if type(self.parallelism) is Parallelism:
            return []
        return [weight for weight in self.weights if self.parallelism.wraps(weight.spec)]

    def trainable(self) -> list[ShardedWeight]:
        return [weight for weight in self.weights if weight.shard.requires_grad]

    def selected(self, mask: int) -> list[ShardedWeight]:
        """The inverse of `mask_of`."""
        return [weight for weight in self.weights if mask >> weight.index & 1]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Unit":
        settings = (copy.copy(self.transports), copy.copy(self.reshard))
        parallelism = copy.deepcopy(self.parallelism, memo)
        new = Unit(self.name, self._registry, self.mesh, self.precision, *settings, parallelism)
        memo[id(self)], new.grad_policy = new, copy.copy(self.grad_policy)
        new.as_fsdp = self.as_fsdp
        for weight in self.weights:
            new.add(copy.deepcopy(weight, memo))
        return new


def mask_of(weights: Iterable[ShardedWeight]) -> int:
    """A bit for each of these weights of one unit, which is how ranks name them to each other."""
    return sum([1 << weight.index for weight in weights])


def bucket_name(weights: list[ShardedWeight]) -> str:
    first, last = weights[0].unit, weights[-1].unit
    return first.name if first is last else f"{first.name} to {last.name}"


class UnitRegistry:
    """The units of all models on one set of ranks, under ids that the ranks share. It is weak."""

    def __init__(self) -> None:
        self.next_id = 0
        self.agreed_id = 0
        """All ranks know the same units below this id."""
        self._units: dict[int, weakref.ref[Unit]] = {}
        self.on_drop: Callable[[int, list[ShardedWeight]], None] = lambda *_: None
        """Is given the id and the weights of each unit that is freed."""

    def add(self, unit: Unit) -> int:
        self._units[self.next_id] = weakref.ref(unit)
        self.next_id += 1
        return self.next_id - 1

    def alive(self) -> dict[int, Unit]:
        found = self._units.items()
        return {
            id: e for id, ref in found if (e := ref()) is not None and not e.parallelism.is_gone
        }

    def missing_from(self, alive: dict[int, Unit]) -> list[int]:
        return [id for id in self._units if id not in alive]

    def remove(self, ids: list[int]) -> None:
        for id in ids:
            self._units.pop(id, None)
