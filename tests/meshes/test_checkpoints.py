"""Weights and optimizer state move between any two meshes."""

import pytest
import torch

import shardwise as sw
from tests.harness import published
from tests.harness.models import language_step
from tests.harness.oracle import assert_same, full, mesh, rank
from tests.harness.runs import assert_equal

pytestmark = pytest.mark.ranks(4, transports=("p2p",), exact=True)
LAYOUTS = [
    {"on": (1, 2, 2), "tensor_plan": "auto"},
    {"on": (2, 2, 1), "offload": True},
    {"on": (2, 1, 2), "tensor_plan": "auto", "recompute": True},
    {"on": (1, 4, 1)},
]


def start(folder, on, **options):
    model = sw.from_pretrained(folder, mesh=mesh(*on), **options).train()
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def step(model, optimizer):
    torch.manual_seed(1)  # One batch for all, so that the mesh makes no difference.
    optimizer.zero_grad()
    language_step(model, 0, 0)
    optimizer.step()


def state_of(model, optimizer):
    return full([model.state_dict(), optimizer.state_dict()["state"]])


def test_loading_resuming_and_exporting(tmp_path):
    plain = published.tiny("llama", intermediate_size=23, num_hidden_layers=1, attention_bias=True)
    folder = published.publish(plain, tmp_path / "model")
    earlier = None
    for layout in (*LAYOUTS, LAYOUTS[0]):
        run = start(folder, **layout)
        assert_equal(run[0].state_dict(), plain.state_dict())
        if earlier is not None:
            run[0].load_state_dict(earlier[0].state_dict())
            assert_equal(run[0].state_dict(), full(earlier[0].state_dict()))
            run[0].load_state_dict(plain.state_dict())
            sw.load(tmp_path / "run", *run)
            assert_equal(state_of(*run), state_of(*earlier))
        step(*run)
        sw.save(tmp_path / "run", *run)
        sw.export(tmp_path / "out", run[0])
        exported = type(plain).from_pretrained(tmp_path / "out")
        assert_equal(run[0].state_dict(), exported.state_dict())
        earlier = run
    run[0].load_state_dict(run[0].state_dict())
    if rank() == 0:
        sw.load(tmp_path / "run", plain)
        assert_same(plain.state_dict(), exported.state_dict(), rtol=0, atol=0)


def test_the_same_mesh_goes_on_bit_for_bit(tmp_path):
    folder = published.publish(published.tiny("llama", attention_dropout=0.3), tmp_path / "model")
    runs = [start(folder, **LAYOUTS[0]) for _ in range(2)]
    step(*runs[0])
    sw.save(tmp_path / "run", *runs[0])
    for model, optimizer in runs:
        if model is runs[1][0]:
            sw.load(tmp_path / "run", model, optimizer)
        optimizer.zero_grad()
        language_step(model, 0, 0)
        optimizer.step()
    assert_equal(state_of(*runs[1]), state_of(*runs[0]))
