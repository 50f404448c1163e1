"""The schedule with a generated program for each rank, on threads and a pretend wire."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given
from hypothesis import strategies as st

from shardwise._engine.schedule import GATHER, REDUCE, Op, Schedule
from shardwise._wire.votes import Vote

_SECONDS = 10


class Wire:
    """As on a process group, operations pair up by their position alone."""

    def __init__(self, ranks):
        self.issued = [[] for _ in range(ranks)]
        self.votes = [None] * ranks
        self.barrier = threading.Barrier(ranks, timeout=_SECONDS)
        self.changed = threading.Condition()


class Rank:
    def __init__(self, wire, index):
        self.wire, self.index, self.log = wire, index, wire.issued[index]
        self.unfinished, self.rounds = set(), []
        self.schedule = Schedule(self)

    def issue(self, op, payload):
        with self.wire.changed:
            self.log.append((op, payload))
            self.wire.changed.notify_all()
        if op.verb == GATHER:
            self.unfinished.add(len(self.log) - 1)
        return len(self.log) - 1

    def wait(self, position):
        def all_have_issued():
            return all(len(log) > position for log in self.wire.issued)

        with self.wire.changed:
            assert self.wire.changed.wait_for(all_have_issued, _SECONDS), "deadlock"

    def abandon(self, position):
        self.unfinished.remove(position)
        self.wait(position)

    def is_small(self, op):
        return op.unit == 0

    def agree(self, vote, op):
        self.rounds[-1] += 1
        self.wire.votes[self.index] = vote
        self.wire.barrier.wait()
        verdict = functools.reduce(Vote.merge, self.wire.votes)
        self.wire.barrier.wait()
        return verdict

    def run(self, passes, depth):
        for kind, programs in passes:
            self.rounds.append(0)
            self.schedule.begin(kind, reverse=kind % 2 == 1)
            for action in programs[self.index]:
                self.act(action, depth)
            self.schedule.end(lambda: Vote({}, {}))
            assert not self.unfinished

    def act(self, action, depth):
        if action == "restart":
            self.schedule.restart(9)
        elif not isinstance(action, Op):
            self.schedule.discard(action)
        elif action.verb == REDUCE:
            position = self.schedule.need(action, "gradient")
            assert self.log[position] == (action, "gradient")
            self.wait(position)
        else:
            position = self.schedule.need(action)
            assert self.log[position][0] == action
            self.schedule.prefetch(depth)
            self.abandon(position)


def simulate(passes, depth):
    wire = Wire(len(passes[0][1]))
    ranks = [Rank(wire, index) for index in range(len(wire.issued))]
    with ThreadPoolExecutor(len(ranks)) as threads:
        list(threads.map(lambda rank: rank.run(passes, depth), ranks))
    return ranks


unit_ids = st.integers(0, 4)
ops = st.builds(Op, st.just(GATHER), unit_ids) | st.builds(
    Op, st.just(REDUCE), unit_ids, st.integers(1, 2)
)
actions = st.one_of(ops, ops, ops, unit_ids, st.just("restart"))
depths = st.integers(0, 3)


@st.composite
def jobs(draw):
    ranks = draw(st.integers(1, 4))
    programs = st.lists(st.lists(actions, max_size=8), min_size=ranks, max_size=ranks)
    return draw(st.lists(st.tuples(st.integers(0, 1), programs), min_size=1, max_size=5))


@given(jobs(), depths)
def test_ranks_issue_the_same_operations_and_lose_no_gradient(passes, depth):
    ranks = simulate(passes, depth)
    for rank in ranks:
        assert [op for op, _ in rank.log] == [op for op, _ in ranks[0].log]
        wanted = [each for _, programs in passes for each in programs[rank.index]]
        reduces = [each for each in wanted if isinstance(each, Op) and each.verb == REDUCE]
        assert [op for op, payload in rank.log if payload] == reduces


@given(st.lists(ops, max_size=12), st.lists(ops, max_size=12), depths)
def test_a_repeated_pass_takes_one_round_and_nothing_extra(earlier, program, depth):
    passes = [(0, [each] * 2) for each in (earlier, program, program)]
    (rank, _), (before, _) = simulate(passes, depth), simulate(passes[:2], depth)
    assert rank.rounds[-1] == 1
    assert sorted(op for op, _ in rank.log[len(before.log) :]) == sorted(program)


def test_in_backward_the_next_gather_goes_before_the_reduce():
    backward = [op for unit in (3, 2, 1) for op in (Op(GATHER, unit), Op(REDUCE, unit, 1))]
    (rank,) = simulate([(1, [backward])] * 2, depth=1)
    order = [(op.verb, op.unit) for op, _ in rank.log[6:]]
    assert order == [(GATHER, 3), (GATHER, 2), (REDUCE, 3), (GATHER, 1), (REDUCE, 2), (REDUCE, 1)]
