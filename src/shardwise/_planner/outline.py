"""A model as `shard` would find it, and the sharding plan for it on any mesh."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _private, _quantized
from shardwise._api import experts
from shardwise._api.shard import read_ignore
from shardwise._modules import module_state
from shardwise._options import HALF_DTYPES, Precision
from shardwise._parallel.expert.parallelism import experts_in, places_of
from shardwise._planner import expert_axis, tensor_axis
from shardwise._setup.survey import survey
from shardwise._spec.dims import ParallelDims
from shardwise._spec.inventory import Place
from shardwise._spec.param_spec import ParamSpec
from shardwise._spec.plan import ShardingPlan, make_plan
from shardwise._spec.units import read_units
from shardwise._transforms import blocks

_BEFORE = "_shardwise_planned_before"


def note_sharded_here(model: nn.Module, units: Any) -> None:
    """Plan as if `shard` ran now. What the model gains later then gets units of its own."""
    vars(model)[_BEFORE] = set(model.modules()), read_units(units, model)(model) | {model}


class PlannedWeight:
    """A weight on rank 0, which has the largest parts, once it has trained for a step."""

    def __init__(self, spec: ParamSpec, parameter: Tensor) -> None:
        self.spec, self.name, self.split, self.parameter = spec, spec.name, spec.split, parameter
        stored = parameter.dtype
        self.shard_dtype = spec.trained_dtype(stored) if parameter.requires_grad else stored
        self.dtype = spec.codec.compute_dtype(self.shard_dtype)
        self.reduce_dtype = spec.summed_dtype(self.shard_dtype, self.shard_dtype)


@dataclass(eq=False)
class PlannedUnit:
    id: int
    name: str
    head: nn.Module
    weights: list[PlannedWeight]
    experts: nn.Module | None = None
    """The layer's, if the expert axis divides these weights."""


class Outline:
    """What does not depend on how many ranks shard. `units_on` gives the rest."""

    def __init__(
        self,
        model: nn.Module,
        precision: Precision,
        units: Any,
        ignore: Any,
        tensor_plan: Any,
        *,
        tensor_ranks: int,
        ranks: int,
    ) -> None:
        if module_state.units_under(model):
            raise ValueError(
                "plan() takes a model that is not sharded: build another under "
                "torch.device('meta'). shardwise.memory(model) measures one that runs."
            )
        if tensor_ranks > 1 and _quantized.has_quantized(model):
            raise ValueError(
                "Tensor parallelism cannot split quantized weights. Leave the tensor axis out."
            )
        self.model, self.precision, self.tensor_ranks = model, precision, tensor_ranks
        ignored = read_ignore(ignore, model)
        self.ignored = [each for each in model.parameters() if id(each) in ignored]
        chosen = read_units(units, model)(model)
        early, first = vars(model).get(_BEFORE) or (set(model.modules()), chosen | {model})
        self._found = found = survey([model], lambda _: first | (chosen - early), ignored)
        self._late: dict[Place, Any] = {}
        for entry in found.entries:
            if entry.places[0][0] in early:
                entry.heads = [each for each in entry.heads if each in first]
            else:
                self._late[entry.places[0]] = "late"
        self._splits, self.styles = tensor_axis.split(model, tensor_plan, tensor_ranks, ranks)
        self.expert_ranks, self.experts = 1, list(experts_in(model))
        self._layer_of: dict[Place, nn.Module] = {}
        self.units_on = functools.cache(self._units_on)
        self.units = self.units_on(1)
        if not self.units:
            raise ValueError(f"This {type(model).__name__} has no parameters to shard.")
        self.weights = [weight for unit in self.units for weight in unit.weights]
        heads = [m for m in found.modules if m in first and any(True for _ in m.parameters())]
        self.blocks = blocks.innermost(blocks.candidates(heads, [model]), list(found.modules))
        self.buffers = {id(e.tensor): dtype for e, dtype in self._plan(1).buffer_dtypes.items()}
        """By id, the dtype of each buffer that does not keep its own."""
        norms = [each for each in found.modules if isinstance(each, _private.RunningStatsNorm)]
        for norm in norms if precision.has_master_weights else ():
            if any(each.requires_grad and id(each) not in ignored for each in norm.parameters()):
                self.buffers |= {
                    id(e): torch.float32 for e in norm.buffers() if e.dtype in HALF_DTYPES
                }

    def with_experts(self, size: int) -> "Outline":
        """With the experts divided among `size` of the ranks that shard."""
        if not experts.check(self.model, size, size):
            return self
        if problem := expert_axis.problem_with(self.experts):
            raise ValueError(problem)
        if set(self.ignored) & {each for layer in self.experts for each in layer.parameters()}:
            raise ValueError("expert_parallel cannot divide experts that are in `ignore`.")
        new = copy.copy(self)
        new.expert_ranks, new._splits, new._layer_of = size, dict(self._splits), {}
        for layer in self.experts:
            new._splits |= (places := places_of(layer))
            new._layer_of |= dict.fromkeys(places, layer)
        new.units_on = functools.cache(new._units_on)
        new.units = new.units_on(size)
        new.weights = [weight for unit in new.units for weight in unit.weights]
        if sum(unit.experts is not None for unit in new.units) > len(self.experts):
            raise ValueError("expert_parallel cannot be planned with units inside the experts.")
        return new

    def _plan(self, shard: int) -> ShardingPlan:
        """Replicas make no difference to a weight's sizes."""
        dims = ParallelDims.of_sizes(tensor=self.tensor_ranks, shard=shard)
        return make_plan(
            self._found,
            dims,
            self.precision,
            model_splits=self._splits,
            other_dims=dict.fromkeys(self._layer_of, dims.with_experts(self.expert_ranks)),
            apart=self._late | self._layer_of,
        )

    def _units_on(self, shard: int) -> list[PlannedUnit]:
        plan = self._plan(shard)
        return [
            PlannedUnit(
                id,
                f"{name.partition(', with ')[0]}, adapters"
                if entries[0].places[0] in self._late
                else name,
                head,
                [PlannedWeight(plan.params[e], e.tensor) for e in entries],
                self._layer_of.get(entries[0].places[0]),
            )
            for id, (name, head, entries) in enumerate(plan.units)
        ]

    @property
    def replicated_bytes(self) -> int:
        """Of buffers and ignored parameters."""
        buffers = (
            e.numel() * self.buffers.get(id(e), e.dtype).itemsize for e in self.model.buffers()
        )
        return sum(buffers) + sum(each.nbytes for each in self.ignored)
