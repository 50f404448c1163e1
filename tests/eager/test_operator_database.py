"""Torch's operator database on shards: each operator equals the plain result, or raises our error.

Its samples have 1, 2, 3, 5 and 10 rows, which three ranks hold evenly, unevenly, or not all.
`make test` runs a seeded choice of operators, and `make test-operators` all of them.
"""

import copy
import itertools
import os
import random
import warnings

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import shardwise as sw
from tests.harness.oracle import full

IS_WHOLE_RUN = os.environ.get("SHARDWISE_TEST_OPERATORS") == "all"
PARTS = 24 if IS_WHOLE_RUN else 2
SAMPLES = 3
UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


def chosen_operators(part):
    from torch.testing._internal.common_methods_invocations import op_db

    usable = [
        op
        for op in op_db
        if torch.float32 in op.supported_dtypes("cpu") and op.name not in UNINITIALISED
    ]
    return (usable if IS_WHOLE_RUN else random.Random(0).sample(usable, 48))[part::PARTS]


def samples_of(op):
    """With at least one tensor that can be a parameter. The same on every rank."""
    torch.manual_seed(0)
    samples = [
        (each.input, *each.args, each.kwargs)
        for each in itertools.islice(op.sample_inputs("cpu", torch.float32), 40)
    ]
    usable = [each for each in samples if any(map(is_weight, tree_leaves(each)))]
    return random.Random(0).sample(usable, min(SAMPLES, len(usable)))


def is_weight(value):
    is_float = isinstance(value, torch.Tensor) and value.dtype == torch.float32
    return is_float and value.layout == torch.strided and value.numel() > 0


def as_parameters(sample, *, sharded, only_first):
    leaves, spec = tree_flatten(sample)
    places = [index for index, each in enumerate(leaves) if is_weight(each)]
    places = places[:1] if only_first else places
    leaves = [
        each.clone() if isinstance(each, torch.Tensor) else copy.copy(each) for each in leaves
    ]
    model = nn.ParameterList(leaves[index].contiguous() for index in places)
    for index, parameter in zip(places, sw.shard(model) if sharded else model, strict=True):
        leaves[index] = parameter
    *args, kwargs = tree_unflatten(leaves, spec)
    return model, args, kwargs


def functional(op, args, kwargs):
    with torch.no_grad():
        return op(*args, **kwargs)


def in_place(op, args, kwargs):
    with torch.no_grad():
        return op.inplace_variant(*args, **kwargs)


def with_backward(op, args, kwargs):
    result = op(*args, **kwargs)
    outputs = [each for each in tree_leaves(result) if is_weight(each) and each.requires_grad]
    sum(each.sin().sum() for each in outputs).backward()
    return result


def into_out(op, args, kwargs):
    *args, out = args
    with torch.no_grad():
        return op(*args, **kwargs, out=out)


def outcome(form, op, sample, **how):
    """The result, and the arguments and their gradients afterwards."""
    model, args, kwargs = as_parameters(sample, **how)
    torch.manual_seed(1)
    result = form(op, args, kwargs)
    grads = [each.grad for each in model]
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    with torch.no_grad():
        return full([tree_leaves(result), tensors, grads])


def cases_of(op):
    for index, sample in enumerate(samples_of(op)):
        only_first = index % 2 == 1  # The others stay plain.
        yield functional, sample, only_first
        if op.inplace_variant is not None:
            yield in_place, sample, only_first
        if op.supports_autograd and index == 0:
            yield with_backward, sample, False
        if op.supports_out:
            try:
                result = outcome(functional, op, sample, sharded=False, only_first=False)[0]
            except Exception:
                continue
            if len(result) == 1 and is_weight(result[0]):
                yield into_out, (*sample[:-1], torch.zeros(result[0].shape), sample[-1]), False


def failure_of(form, op, sample, only_first):
    try:
        expected = outcome(form, op, sample, sharded=False, only_first=only_first)
    except Exception:
        return None  # Not valid in one process either.
    try:
        actual = outcome(form, op, sample, sharded=True, only_first=only_first)
        torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-4, atol=1e-4)
    except Exception as error:
        if not (isinstance(error, RuntimeError) and "shardwise.gathered" in str(error)):
            return f"{op.name} {op.variant_test_name}, {form.__name__}: {error!r:.300}"
    return None


@pytest.mark.cpu("the samples are for the CPU")
@pytest.mark.ranks(3, transports=("p2p",))
@pytest.mark.parametrize("part", range(PARTS))
def test_operators(part):
    failures, count = [], 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op in chosen_operators(part):
            for form, sample, only_first in cases_of(op):
                failures.append(failure_of(form, op, sample, only_first))
                count += 1
    assert count and not any(failures), "\n".join(filter(None, failures))
