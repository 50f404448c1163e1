import functools
import math

from hypothesis import given
from hypothesis import strategies as st

from shardwise._comm.votes import Vote, partners

tables = st.dictionaries(st.sampled_from("abc"), st.integers(0, 255))


@given(st.lists(st.builds(Vote, tables, tables), min_size=1, max_size=21))
def test_a_round_gives_every_rank_the_merge_of_all_votes(votes):
    expected, ranks = functools.reduce(Vote.merge, votes), len(votes)
    for step in zip(*(partners(rank, ranks) for rank in range(ranks)), strict=True):
        assert all(step[target][0] == rank for rank, (_, target) in enumerate(step))
        votes = [vote.merge(votes[source]) for vote, (source, _) in zip(votes, step, strict=True)]
    assert votes == [expected] * ranks


@given(st.integers(1, 100_000))
def test_a_round_takes_a_logarithmic_number_of_steps(ranks):
    assert len(list(partners(0, ranks))) == math.ceil(math.log2(ranks))
