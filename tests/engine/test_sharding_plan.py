"""The sharding plan, in one process: torch's own DTensor rules are the oracle."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from shardwise._options import Precision
from shardwise._setup.survey import survey
from shardwise._spec.dims import MeshAxis, ParallelDims
from shardwise._spec.param_spec import ModelSplit
from shardwise._spec.plan import make_plan


@st.composite
def axes(draw, name):
    size = draw(st.integers(1, 4))
    return MeshAxis(name, size, draw(st.integers(0, size - 1)))


def chunk(tensor, axis, placement):
    if not placement.is_shard():
        return tensor
    parts = tensor.chunk(axis.size, placement.dim) if tensor.size(placement.dim) else ()
    return parts[axis.rank] if axis.rank < len(parts) else tensor.narrow(placement.dim, 0, 0)


@given(
    st.lists(st.integers(4, 9), min_size=3, max_size=3),
    st.tuples(*map(axes, ("replicate", "experts", "heads", "shard"))),
    st.permutations([0, 1, 2, None]),
)
def test_a_shard_is_what_its_placements_say_on_any_named_axes(shape, mesh_axes, dims):
    full = torch.arange(float(torch.Size(shape).numel())).view(shape)
    model = nn.ParameterList([full])
    splits = {(model, "0"): (ModelSplit("experts", dims[0]), ModelSplit("heads", dims[1]))}
    found = survey([model], lambda _: set(), ())
    (spec,) = make_plan(
        found, ParallelDims(mesh_axes), Precision(), model_splits=splits
    ).params.values()
    expected = full
    for axis, placement in zip(mesh_axes, spec.placements(), strict=True):
        expected = chunk(expected, axis, placement)
    assert torch.equal(spec.copy_shard(full, full.device), expected)
    assert torch.equal(full[tuple(slice(at, at + n) for at, n in spec.box())], expected)
    assert spec.split.local_shape(mesh_axes[-1].rank) == expected.shape
    assert spec.grad_divisor == mesh_axes[0].size * mesh_axes[-1].size


def test_planning_changes_nothing_and_a_plan_cannot_be_changed():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    before = list(model.parameters())
    plan = make_plan(
        survey([model], lambda _: set(model), ()), ParallelDims.of_sizes(shard=2), Precision()
    )
    assert all(a is b and a.shape[0] == 4 for a, b in zip(model.parameters(), before, strict=True))
    units = [[entry.name for entry in unit.entries] for unit in plan.units]
    assert units == [["0.weight"], ["0.bias"], ["1.bias"]]
    entry, spec = next(iter(plan.params.items()))
    with pytest.raises(TypeError):
        plan.params[entry] = spec
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.grad_divisor = 1
