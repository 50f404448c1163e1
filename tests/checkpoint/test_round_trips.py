"""Whatever `save` accepts, `load` gives back. And `export` needs few agreements."""

from unittest import mock

import numpy
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.torch import load_file
from torch import nn

import shardwise as sw
from shardwise._comm.control import ControlGroup
from tests.harness.oracle import built
from tests.harness.runs import ONE_TRANSPORT, assert_equal

text = st.text(st.characters(), max_size=3)
dtypes = arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.byte_string_dtypes()
keys = st.none() | st.booleans() | st.integers() | text | st.binary(max_size=3) | st.fractions()
leaves = st.one_of(
    keys,
    st.floats(),
    st.complex_numbers(),
    st.datetimes() | st.dates() | st.timedeltas(),
    text.map(numpy.str_) | st.binary(max_size=3).map(numpy.bytes_),
    arrays.scalar_dtypes().flatmap(arrays.from_dtype),
    arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0, max_side=2)),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=2).map(torch.ones),
    st.frozensets(st.integers(), max_size=1),
)
values = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.dictionaries(keys | st.tuples(keys), inner)
    ),
    max_leaves=6,
)


def described(value):
    if isinstance(value, (numpy.ndarray, numpy.generic)):
        return type(value), value.dtype, value.shape, repr(value)
    if isinstance(value, dict):
        return [(described(key), described(each)) for key, each in value.items()]
    is_sequence = isinstance(value, (list, tuple))
    return type(value), list(map(described, value)) if is_sequence else repr(value)


@settings(max_examples=100)
@given(values)
@example(numpy.str_(""))
@example(numpy.bytes_(b""))
@example(numpy.str_("a\0"))
def test_whatever_is_saved_comes_back(tmp_path_factory, value):
    folder, model = tmp_path_factory.getbasetemp() / "round-trip", nn.Linear(1, 1)
    try:
        sw.save(folder, model, extra={"v": value})
    except ValueError as error:
        assert "only a pickle could hold" in str(error)
    else:
        assert described(sw.load(folder, model)["v"]) == described(value)


@pytest.mark.ranks(3, **ONE_TRANSPORT)
def test_an_export_takes_few_agreements(tmp_path):
    def build():
        sizes = [(index % 4, 3) for index in range(300)]
        dtypes = [torch.float32, torch.bfloat16, torch.float64] * 100
        return nn.ParameterList(
            map(lambda size, dtype: torch.randn(size, dtype=dtype), sizes, dtypes)
        )

    model = sw.shard(built(build))
    with mock.patch.object(
        ControlGroup, "agree", autospec=True, side_effect=ControlGroup.agree
    ) as agree:
        sw.export(tmp_path, model)
    assert agree.call_count < 20
    assert_equal(load_file(tmp_path / "model.safetensors"), dict(built(build).state_dict()))
