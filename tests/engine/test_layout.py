"""Properties of who owns which elements, in one process."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from shardwise._spec import pieces
from shardwise._spec.bucket_layouts import (
    PIECE_ALIGNMENT,
    WEIGHT_ALIGNMENT,
    Gradient,
    Region,
    all_gather_layout,
    reduce_scatter_layouts,
)
from shardwise._spec.layout import split

shapes = st.lists(st.integers(0, 9) | st.integers(60, 70), max_size=3).map(tuple)
rank_counts = st.integers(1, 12) | st.just(512)


@st.composite
def splits(draw, ranks):
    shape = draw(shapes)
    return split(shape, ranks, draw(st.none() | st.integers(0, max(len(shape) - 1, 0))))


@given(rank_counts.flatmap(splits))
def test_shards_are_those_of_torch_chunk(cut):
    full = torch.arange(cut.numel).view(cut.shape)
    parts = [pieces.own_part(full, cut, rank) for rank in range(cut.ranks)]
    assert [part.shape for part in parts] == [cut.local_shape(rank) for rank in range(cut.ranks)]
    assert max(part.numel() for part in parts) == cut.piece
    expected = [full] * cut.ranks if cut.dim is None else full.chunk(cut.ranks, cut.dim)
    assert all(map(torch.equal, parts, expected))
    assert not any(part.numel() for part in parts[len(expected) :])


@given(st.integers(1, 12).flatmap(splits))
def test_rows_carry_each_ranks_shard_and_nothing_else(cut):
    full = torch.arange(1, cut.numel + 1).view(cut.shape)
    rows = torch.zeros(cut.ranks, cut.piece + 3, dtype=full.dtype)[:, :-3]
    for row, part in zip(pieces.row_parts(rows, cut), pieces.tensor_parts(full, cut), strict=True):
        row.copy_(part)
    for rank, row in enumerate(rows):
        own = pieces.own_part(full, cut, rank)
        assert torch.equal(pieces.shard_in(row, cut, rank), own)
        assert not row[own.numel() :].any()


@given(shapes, rank_counts)
def test_dim_0_is_left_only_to_save_much_padding(shape, ranks):
    chosen, first = split(shape, ranks), split(shape, ranks, 0)
    assert chosen == first or (first.piece - chosen.piece) * ranks > 4096


def test_a_table_with_a_first_dim_of_one():
    assert split((1, 4001, 96), 8).dim == 2
    assert split((4001, 96), 8).dim == 0


def disjoint(spans, end):
    spans = sorted(span for span in spans if span[1])
    edges = [*spans, (end, 0)]
    return all(start + size <= after for (start, size), (after, _) in itertools.pairwise(edges))


DTYPES = [torch.int8, torch.bfloat16, torch.float32, torch.complex128]
units = rank_counts.flatmap(
    lambda ranks: st.lists(st.tuples(splits(ranks), st.sampled_from(DTYPES)), min_size=1)
)


@given(units, st.sampled_from([0, 64, 2**17]))
def test_weights_and_pieces_never_overlap(unit, pack_below):
    cuts, sizes = [cut for cut, _ in unit], [dtype.itemsize for _, dtype in unit]
    layout = all_gather_layout(tuple(Region(*each) for each in unit), pack_below)
    lengths = [
        (cut.numel if index in layout.strided else cut.piece * cut.ranks) * size
        for index, (cut, size) in enumerate(zip(cuts, sizes, strict=True))
    ]
    assert disjoint(zip(layout.output_starts, lengths, strict=True), layout.output_bytes)
    assert not any(start % WEIGHT_ALIGNMENT for start in layout.output_starts)
    for starts, row in ((layout.fused, layout.fused_row), (layout.strided, layout.strided_row)):
        assert disjoint([(start, cuts[i].piece * sizes[i]) for i, start in starts.items()], row)
        assert not any(start % sizes[index] for index, start in starts.items())
        assert not row % PIECE_ALIGNMENT
    # The fused copy knows only widths, so its pieces follow each other with no gap.
    ends = list(itertools.accumulate((cuts[i].piece * sizes[i] for i in layout.fused), initial=0))
    assert ends == [*layout.fused.values(), layout.fused_row - layout.tail]
    gradients = tuple(Gradient(cut, *[torch.bfloat16] * 3) for cut in cuts)
    (reduce,) = reduce_scatter_layouts(gradients, owner_sums=False)
    assert disjoint(zip(reduce.starts, (cut.piece for cut in cuts), strict=True), reduce.row)
    staged = zip(reduce.staging_starts, (cut.numel for cut in cuts), strict=True)
    assert disjoint(staged, reduce.staging_bytes // 2)
