"""A generated model, with another generated program for each rank and step."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from tests.harness.oracle import check, if_sharded

WAYS = ("call", "child", "weight", "listed", "checkpoint", "reentrant", "no_grad", "method")


class Layer(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(4, hidden), nn.Linear(hidden, 4)
        self.gain = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        return self.down(self.up(x).tanh()) * self.gain

    def shift(self, x):
        return x * self.down.bias


class Model(nn.Module):
    def __init__(self, widths, frozen, tied):
        super().__init__()
        self.layers = nn.ModuleList(map(Layer, widths))
        if tied:
            self.layers[-1].down.bias = self.layers[0].down.bias
        for index, parameter in enumerate(self.parameters()):
            parameter.requires_grad_(index not in frozen)

    def forward(self, x, route):
        for index, way in route:
            x = x + self.through(self.layers[index % len(self.layers)], way, x)
        return x * 2

    @staticmethod
    def through(layer, way, x):
        if way in ("checkpoint", "reentrant"):
            return checkpoint(layer, x, use_reentrant=way == "reentrant")
        if way == "child":
            return layer.down(layer.up(x).sin())
        if way in ("weight", "listed"):
            weight = layer.up.weight if way == "weight" else next(layer.up.parameters())
            return (x @ weight.T).tanh() @ weight
        with torch.set_grad_enabled(way != "no_grad"):
            return layer.shift(x) if way == "method" else layer(x)


routes = st.lists(st.tuples(st.integers(0, 3), st.sampled_from(WAYS)), max_size=5)
KINDS = ("train", "train", "no_sync", "evaluate", "two forwards", "retain")
turns = st.tuples(st.sampled_from(KINDS), routes)


def take_turn(model, kind, route):
    x = torch.randn(2, 4, requires_grad=True)
    with torch.set_grad_enabled(kind != "evaluate"):
        output = model(x, route)
        output = model(output.tanh(), route[::-1]) if kind == "two forwards" else output
    if kind == "retain":
        output.mean().backward(retain_graph=True)
    if kind == "no_sync":
        with if_sharded(sw.no_sync, model):
            output.tanh().mean().backward()
    elif kind != "evaluate":
        output.tanh().mean().backward()
    return output, x.grad


@st.composite
def jobs(draw, ranks):
    def step():
        if draw(st.booleans()):
            return True, [draw(st.lists(turns, max_size=3)) for _ in range(ranks)]
        kinds = draw(st.lists(st.sampled_from(KINDS), min_size=1, max_size=2))
        return False, [[(kind, draw(routes)) for kind in kinds] for _ in range(ranks)]

    return {
        "widths": draw(st.lists(st.integers(1, 7), min_size=1, max_size=4)),
        "frozen": draw(st.sets(st.integers(0, 12))),
        "tied": draw(st.booleans()),
        "hooked": draw(st.sets(st.integers(0, 12), max_size=2)),
        "units": draw(st.sampled_from(["auto", Layer, nn.Linear, ()])),
        "reshard": draw(st.booleans()),
        "steps": [step() for _ in range(3)],
    }


def run_job(job):
    def build():
        model = Model(job["widths"], job["frozen"], job["tied"])
        for index, parameter in enumerate(model.parameters()):
            if index in job["hooked"] and parameter.requires_grad:
                parameter.register_hook(lambda grad: None if grad is None else grad * 2)
        return model

    def program(model, rank, step):
        joined, programs = job["steps"][step]
        if not joined:
            return [take_turn(model, *turn) for turn in programs[rank]]
        with if_sharded(sw.join, model):
            return [take_turn(model, *turn) for turn in programs[rank]]

    check(build, program, units=job["units"], reshard_after_forward=job["reshard"])


@pytest.mark.ranks(2, 3, transports=("p2p", "collective", "strict"))
def test_generated_programs():
    # Every rank draws the same examples. Shrinking would take the ranks different ways.
    @settings(
        max_examples=25, derandomize=True, database=None, deadline=None, phases=[Phase.generate]
    )
    @given(jobs(torch.distributed.get_world_size()))
    def run(job):
        run_job(job)

    run()
