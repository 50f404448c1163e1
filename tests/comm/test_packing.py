"""The fused copies into and out of communication buffers, in one process.

They must write what plain copies would, with launches that do not grow with the number of weights.
"""

import os
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardwise as sw
from benchmarks.launches import counting
from shardwise._comm import packing
from shardwise._comm.all_gather_buffers import AllGatherBuffers
from shardwise._comm.pool import Pool
from shardwise._comm.reduce_scatter_buffers import ReduceScatterBuffers
from shardwise._comm.transport import CollectiveTransport
from shardwise._spec import pieces
from shardwise._spec.bucket_layouts import (
    Gradient,
    Region,
    all_gather_layout,
    reduce_scatter_layouts,
)
from shardwise._spec.layout import split

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
shapes = st.lists(st.sampled_from([0, *range(1, 10), 16, 33]), max_size=3).map(tuple)
dims = st.sampled_from([None, None, None, 0, -1])


def values(shape, dtype, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).mul(50).to(dtype)


def garbage(nbytes):
    """NaN in every floating dtype."""
    return torch.full((nbytes,), 0xFF, dtype=torch.uint8)


def reduce_buffer(cuts, wire):
    (layout,) = reduce_scatter_layouts(
        tuple(Gradient(cut, wire, wire, wire) for cut in cuts), owner_sums=False
    )
    data = garbage(cuts[0].ranks * layout.row * wire.itemsize)
    return layout, packing.ReduceScatterInput(data, layout)


gradients = st.tuples(
    shapes,
    dims,
    st.sampled_from([BF16, BF16, BF16, FP32, FP16]),
    st.sampled_from([*["contiguous"] * 4, "transposed", "missing"]),
)


@given(
    st.lists(gradients, min_size=1, max_size=6) | st.lists(gradients, min_size=12, max_size=24),
    st.integers(1, 9) | st.just(512),
    st.sampled_from([BF16, FP32]),
    st.sampled_from([0, 2**40]),
)
def test_each_row_has_its_ranks_shards_and_zeros(weights, ranks, wire, limit):
    cuts, grads = [], []
    for seed, (shape, dim, dtype, kind) in enumerate(weights):
        cuts.append(split(shape, ranks, dim))
        grad = values(shape, dtype, seed)
        if kind == "transposed" and len(shape) > 1:
            grad = grad.mT.contiguous().mT
        grads.append(None if kind == "missing" else grad)
    layout, buffer = reduce_buffer(cuts, wire)
    with mock.patch.object(packing, "CPU_CHUNK_CAT_BYTES", limit):
        buffer.fill(grads, zero_padding=True)
    for rank in {*range(min(ranks, 9)), ranks - 1}:
        expected = torch.zeros(layout.row, dtype=wire)
        for grad, cut, start in zip(grads, cuts, layout.starts, strict=True):
            if grad is not None:
                own = pieces.own_part(grad, cut, rank).flatten()
                expected[start : start + len(own)] = own
        assert torch.equal(buffer.block[rank], expected)


def shared_bucket(cuts, units, grads):
    """The filled input of a reduce-scatter, to which `units` equal units add their gradients."""
    (layout,) = reduce_scatter_layouts(
        tuple(Gradient(cut, BF16, FP32, FP32) for cut in cuts), owner_sums=False
    )
    transport = mock.Mock(CollectiveTransport, ranks=cuts[0].ranks, inbox_rows=lambda *_, **__: 1)
    transport.pool = Pool(torch.device("cpu"), garbage)
    transport.reduce_scatter = lambda block, inbox: ([block], [])
    buffers = ReduceScatterBuffers(layout, transport, is_staged=True, zero_padding=False)
    for unit in range(units):
        buffers.add([g if i * units // len(cuts) == unit else None for i, g in enumerate(grads)])
    buffers.close()
    return layout, buffers.start()


@given(
    st.lists(st.tuples(shapes, dims), min_size=1, max_size=4),
    st.integers(2, 4),
    st.integers(2, 9),
    st.sampled_from([1, 64, 2**21]),
    st.sets(st.integers(0, 30), max_size=2),
)
def test_units_that_share_a_bucket(weights, units, ranks, launch_bytes, missing):
    cuts = [split(shape, ranks, dim) for shape, dim in weights] * units
    grads = [None if i in missing else values(cut.shape, BF16, i) for i, cut in enumerate(cuts)]
    with mock.patch.object(packing, "LAUNCH_BYTES", launch_bytes):
        layout, blocks = shared_bucket(cuts, units, grads)
    assert len(blocks) == bool(layout.row)
    for rank, row in enumerate(blocks[0] if blocks else ()):
        for grad, cut, start in zip(grads, cuts, layout.starts, strict=True):
            full = torch.zeros(cut.shape) if grad is None else grad.float()
            own = pieces.own_part(full, cut, rank).flatten()
            assert torch.equal(row[start : start + len(own)], own)


def test_the_last_units_large_gradients_are_copied_once(monkeypatch):
    monkeypatch.setattr(packing, "CPU_CHUNK_CAT_BYTES", 2**40)
    cuts = [split((1024, 1024), 512, 0)] * 6
    grads = [torch.ones(1024, 1024, dtype=BF16)] * 6
    with counting() as mode:
        shared_bucket(cuts, 2, grads)
    # The first unit waits in bf16, and both are then written in fp32.
    assert mode.counts["bytes copied"] == 1024 * 1024 * (3 * 2 + 6 * 4)


class OneRank:
    """The buffers of one rank's all-gather."""

    def __init__(self, fulls, cuts, dtypes, rank, pack_below):
        layout = all_gather_layout(tuple(map(Region, cuts, dtypes)), pack_below)
        self.buffers = AllGatherBuffers(layout, Pool(torch.device("cpu"), garbage), rank, slices=1)
        self.buffers.take_staging()
        pairs = zip(fulls, cuts, strict=True)
        self.shards = [pieces.own_part(full, cut, rank).contiguous() for full, cut in pairs]

    def copy_in(self):
        return self.buffers.copy_in(self.shards, non_blocking=False)

    def copy_out(self):
        with self.buffers.copying_out():
            return self.buffers.outputs()


@given(
    st.lists(
        st.tuples(shapes, dims, st.sampled_from([torch.int8, BF16, FP32, torch.complex128])),
        min_size=1,
        max_size=8,
    ),
    st.integers(1, 9),
    st.sampled_from([0, 64, 2**17]),
    st.integers(1, 3),
)
def test_a_gather_gives_every_rank_the_full_weights(weights, ranks, pack_below, units):
    weights = weights * units
    cuts, dtypes = [split(shape, ranks, dim) for shape, dim, _ in weights], [w[2] for w in weights]
    fulls = [values(cut.shape, FP32, seed).clamp(-99, 99) for seed, cut in enumerate(cuts)]
    everyone = [OneRank(fulls, cuts, dtypes, rank, pack_below) for rank in range(ranks)]
    for blocks in zip(*(each.copy_in() for each in everyone), strict=True):
        gathered = torch.stack([block[rank] for rank, block in enumerate(blocks)])
        for block in blocks:
            block.copy_(gathered)
    for own in everyone:
        found = own.copy_out()
        for one, full, dtype in zip(found, fulls, dtypes, strict=True):
            assert one.is_contiguous() and torch.equal(one, full.to(dtype))


def launches_of(work):
    with counting() as mode:
        work()
    return mode.counts["kernel launches"]


@pytest.mark.parametrize("ranks", [8, 512])
@pytest.mark.parametrize("count", [6, 60])
def test_launches_do_not_grow_with_the_weights(ranks, count, monkeypatch):
    monkeypatch.setattr(packing, "CPU_CHUNK_CAT_BYTES", 2**40)
    sizes = [(1024, 8), (13, 3), (5,)] * (count // 3)  # Even, uneven, and with empty shards.
    cuts, fulls = [split(each, ranks, 0) for each in sizes], [torch.ones(each) for each in sizes]
    own = OneRank(fulls, cuts, [BF16] * count, ranks - 1, 2**17)
    assert launches_of(own.copy_in) == 1
    assert launches_of(own.copy_out) == 2

    _, buffer = reduce_buffer(cuts, FP32)

    def to_fill(grads):
        return launches_of(lambda: buffer.fill(grads, zero_padding=False))

    grads = [each.bfloat16() for each in fulls]
    assert to_fill(grads) == 3  # The zeros for the gaps, the upload, and the kernel.
    assert to_fill([None if index % 2 else each for index, each in enumerate(grads)]) == 3
    assert to_fill([None] * count) == 1
    assert to_fill([grads[0].mT.contiguous().mT, *grads[1:]]) == 4


@pytest.mark.parametrize("count", [2, 20])
def test_equal_weights_along_another_dim_take_one_copy(count):
    cuts = [split((3, 16), 8, 1), split((5, 2, 8), 8, 2)] * count
    fulls = [torch.ones(cut.shape, dtype=BF16) for cut in cuts]
    own = OneRank(fulls, cuts, [BF16] * len(cuts), 0, 2**17)
    own.copy_in()
    assert launches_of(own.copy_out) == 2
    with counting() as mode:
        shared_bucket(cuts, 2, fulls)
    assert mode.counts["launches that copy"] == 4  # One for each unit, and one for each shape.


class Biases(torch.nn.Module):
    def __init__(self, count):
        super().__init__()
        self.biases = torch.nn.ParameterList(torch.ones(5) for _ in range(count))

    def forward(self, x):
        return sum(list(self.biases)[1:], x * x)  # The first one gets no gradient.


@pytest.mark.ranks(2, transports=("collective",))
@pytest.mark.parametrize("precision", ["bf16", "fp16", None])
def test_nor_do_they_grow_where_units_share_a_bucket(precision):
    os.environ["SHARDWISE_PACK_BELOW"] = str(2**17)
    found = []
    for count in (4, 12):
        blocks = torch.nn.Sequential(*(Biases(count) for _ in range(3)))
        model, batch = sw.shard(blocks, units=Biases, precision=precision), torch.ones(2, 5)
        for _ in range(3):
            model.zero_grad()
            with counting() as mode:
                model(batch).sum().backward()
        assert mode.counts["collectives"] == 2
        found.append(mode.counts["launches that copy"])
    assert found[0] == found[1] > 0


def test_a_large_buffer_on_a_cpu_is_filled_without_temporaries():
    grads = [torch.ones(1001, 128, dtype=BF16)] * 3
    _, buffer = reduce_buffer([split((1001, 128), 2)] * 3, FP32)
    with torch.profiler.profile(profile_memory=True) as profiler:
        buffer.fill(grads, zero_padding=False)
    events = profiler.profiler.kineto_results.events()
    assert not [each for each in events if each.name() == "[memory]"]
    assert buffer.block[0].eq(1).all()
