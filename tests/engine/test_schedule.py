"""The schedule with a generated program for each rank, on threads and a pretend wire."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwise._comm.votes import Vote
from shardwise._engine.executor import Executor
from shardwise._spec.buckets import ALL_GATHER, REDUCE_SCATTER, BucketRule, Op

_SECONDS = 10


class Wire:
    """As on a process group, operations pair up by their position alone."""

    def __init__(self, ranks):
        self.issued = [[] for _ in range(ranks)]
        self.votes = [None] * ranks
        self.barrier = threading.Barrier(ranks, timeout=_SECONDS)
        self.changed = threading.Condition()
        self.exchanges = [[] for _ in range(ranks)]


class Share(NamedTuple):
    rank: "Rank"
    position: int
    op: Op

    def abandon(self):
        self.rank.unfinished.remove(self)
        self.rank.wait(self.position)


class Rank(Executor):
    def __init__(self, wire, index, rules):
        super().__init__()
        self.rules = dict(enumerate(rules))
        self.wire, self.index, self.log = wire, index, wire.issued[index]
        self.unfinished, self.control, self.given, self.changed = set(), [], [], {}

    def issue(self, ops):
        with self.wire.changed:
            self.log.append(ops)
            self.wire.changed.notify_all()
        return len(self.log) - 1

    def start_all_gather(self, ops):
        position = self.issue(ops)
        self.unfinished.update(shares := [Share(self, position, op) for op in ops])
        return shares

    def add_gradients(self, ops, bucket, gradients):
        assert gradients in ops
        return [*(bucket or ()), gradients]

    def start_reduce_scatter(self, ops, bucket, gradients):
        assert gradients in (ops[-1], None) and set(bucket or ()) <= set(ops[:-1])
        self.given += filter(None, [*(bucket or ()), gradients])
        self.wait(self.issue(ops))

    def wait(self, position):
        def all_have_issued():
            return all(len(log) > position for log in self.wire.issued)

        with self.wire.changed:
            assert self.wire.changed.wait_for(all_have_issued, _SECONDS), "deadlock"

    def exchange(self, op, depth, *, only_serves):
        """It blocks until every rank has come to it."""
        share, logs = self.claim(op, only_serves=only_serves), self.wire.exchanges
        self.run(self.schedule.prefetch(depth))
        with self.wire.changed:
            logs[self.index].append((share.position, op))
            self.wire.changed.notify_all()
            count = len(logs[self.index])
            assert self.wire.changed.wait_for(lambda: min(map(len, logs)) >= count, _SECONDS), (
                "deadlock"
            )
        assert share.op == op
        share.abandon()

    def serve(self, op):
        self.exchange(op, 1, only_serves=True)

    def agree(self, vote, op):
        self.control[-1] += 1
        self.wire.votes[self.index] = vote
        self.wire.barrier.wait()
        verdict = functools.reduce(Vote.merge, self.wire.votes)
        self.wire.barrier.wait()
        return verdict

    def play(self, passes, depth):
        for kind, programs in passes:
            self.control.append(0)
            self.schedule.begin(kind, self.rules, reverse=kind % 2 == 1)
            for action in programs[self.index]:
                self.act(action, depth)
            self.end(lambda: Vote({}, {}))
            assert not self.unfinished

    def act(self, action, depth):
        if action == "restart":
            self.run(self.schedule.restart(9))
        elif not isinstance(action, Op):
            self.changed[action] = len(self.log)
            self.run(self.schedule.discard(action))
        elif action.kind == REDUCE_SCATTER:
            self.run(self.schedule.need(action), action)
        elif action.is_exchange:
            self.exchange(action, depth, only_serves=False)
        else:
            share = self.all_gather(action.unit)
            assert share.op == action and share.position >= self.changed.get(action.unit, 0), (
                "stale"
            )
            self.run(self.schedule.prefetch(depth))
            share.abandon()


def simulate(passes, depth, rules):
    wire = Wire(len(passes[0][1]))
    ranks = [Rank(wire, index, rules) for index in range(len(wire.issued))]
    with ThreadPoolExecutor(len(ranks)) as threads:
        list(threads.map(lambda rank: rank.play(passes, depth), ranks))
    return ranks


unit_ids = st.integers(0, 4)
ops = unit_ids.map(functools.partial(Op, ALL_GATHER)) | st.builds(
    Op, st.just(REDUCE_SCATTER), unit_ids, st.integers(1, 2)
)
# Units 5 and 6 are experts, with an exchange for each direction.
ops |= st.builds(
    Op, st.sampled_from([ALL_GATHER, REDUCE_SCATTER]), st.integers(5, 6), st.integers(1, 2)
)
actions = st.one_of(ops, ops, ops, unit_ids, st.just("restart"))
depths = st.integers(0, 3)
bucket_rule = st.builds(
    BucketRule,
    st.sampled_from([0, 1, 2, 40]),
    st.just(5),
    st.sampled_from("aab"),
    st.integers(1, 3),
    st.sampled_from([(1, 39), (20, 20)]),
)
# Experts are sent alone. Hypothesis would make up any field that is left out.
experts_rule = st.builds(
    BucketRule, st.sampled_from([1, 40]), st.just(0), st.none(), st.integers(1, 3), st.just(())
)
rules = st.tuples(*[bucket_rule] * 5, *[experts_rule] * 2)


@st.composite
def jobs(draw):
    ranks = draw(st.integers(1, 4))
    programs = st.lists(st.lists(actions, max_size=8), min_size=ranks, max_size=ranks)
    return draw(st.lists(st.tuples(st.integers(0, 1), programs), min_size=1, max_size=5))


def bytes_of(op, rule):
    """Each reduce-scatter here carries one of two weights."""
    return rule.nbytes if op.kind == ALL_GATHER else rule.nbytes * rule.numels[op.mask - 1] // 40


@given(jobs(), depths, rules)
def test_ranks_issue_the_same_buckets_and_lose_no_gradient(passes, depth, rules):
    passes = [
        each for each in passes for _ in range(2)
    ]  # So that expected orders are also followed.
    ranks = simulate(passes, depth, rules)
    for rank in ranks:
        assert rank.log == ranks[0].log
        started = [(at, op) for at, ops in enumerate(rank.log) for op in ops if op.is_exchange]
        assert rank.wire.exchanges[rank.index] == started
        wanted = [each for _, programs in passes for each in programs[rank.index]]
        reduces = [each for each in wanted if isinstance(each, Op) and each.kind == REDUCE_SCATTER]
        assert sorted(rank.given) == sorted(reduces)
    for bucket in (each for each in ranks[0].log if len(each) > 1):
        assert len({op.unit for op in bucket}) == len(bucket)
        assert len({(op.kind, rules[op.unit].route) for op in bucket}) == 1
        assert sum(bytes_of(op, rules[op.unit]) for op in bucket) <= 5


@given(st.lists(ops, max_size=12), st.lists(ops, max_size=12), depths, rules)
def test_a_repeated_pass_takes_one_agreement_and_nothing_extra(earlier, program, depth, rules):
    passes = [(0, [each] * 2) for each in (earlier, program, program)]
    (rank, _), (before, _) = simulate(passes, depth, rules), simulate(passes[:2], depth, rules)
    assert rank.control[-1] == 1
    assert sorted(op for ops in rank.log[len(before.log) :] for op in ops) == sorted(program)


@pytest.mark.parametrize(
    ("limit", "expected"), [(0, "G4 G3 R4 G2 R3 G1 R2 R1"), (2, "G43 G21 R43 R21")]
)
def test_in_backward_the_next_gather_goes_before_the_reduce(limit, expected):
    backward = [
        op for unit in (4, 3, 2, 1) for op in (Op(ALL_GATHER, unit), Op(REDUCE_SCATTER, unit, 1))
    ]
    (rank,) = simulate([(1, [backward])] * 2, 1, [BucketRule(1, limit)] * 5)
    names = ("GR"[ops[0].kind] + "".join(str(op.unit) for op in ops) for ops in rank.log[8:])
    assert " ".join(names) == expected


@pytest.mark.parametrize(("sizes", "issued"), [([99] * 5, 2), ([99, 9, 9, 9, 9, 99], 4)])
def test_prefetch_goes_by_bytes(sizes, issued):
    forward = [Op(ALL_GATHER, unit) for unit in range(len(sizes))]
    (rank,) = simulate([(0, [forward])], 1, list(map(BucketRule, sizes)))
    rank.schedule.begin(0, rank.rules, reverse=False)
    rank.act(forward[0], 1)
    assert len(rank.log) - len(forward) == issued


@pytest.mark.parametrize(("last", "kept"), [(99, True), (9, False)])
def test_idle_buffers_are_not_kept_for_a_small_gather(last, kept):
    backward = [Op(ALL_GATHER, unit) for unit in range(3)]
    (rank,) = simulate([(1, [backward])], 0, list(map(BucketRule, [99, 99, last])))
    rank.schedule.begin(1, rank.rules, reverse=True)
    for op in backward[:2]:
        rank.act(op, 0)
    assert rank.schedule.has_large_all_gathers_left == kept
