"""Saving and loading a list of optimizers."""

import pytest
import torch
from torch import nn, optim

import shardwise as sw
from tests.harness.models import Net
from tests.harness.oracle import built
from tests.harness.runs import ONE_TRANSPORT, assert_equal, state
from tests.meshes.test_pipelines import Job, Model
from tests.test_docs import run


def three(model, outside):
    by_dim = [[each for each in model.parameters() if each.dim() == dim] for dim in (1, 2)]
    return [
        sw.Muon(by_dim[1]),
        optim.AdamW([*by_dim[0][:2], outside[0]], lr=0.1),
        optim.AdamW([*by_dim[0][2:], outside[1]], lr=0.2),
    ]


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_list_resumes(tmp_path):
    model, outside = sw.shard(built(Net)), [nn.Parameter(torch.ones(n)) for n in (2, 3)]
    saved = three(model, outside)
    for each in outside:
        each.grad = each.detach().clone()
        each.requires_grad_(False)
    model(torch.randn(3, 6)).sum().backward()
    for each in saved:
        each.step()
    sw.save(tmp_path, model, saved)
    for other in (sw.shard(Net()), Net()):
        sw.load(tmp_path, other, loaded := three(other, outside))
        assert_equal([state(other, e) for e in loaded], [state(model, e) for e in saved])
    with pytest.raises(OSError, match=r"has no optimizers\.torch\.SGD"):
        sw.load(tmp_path, model, [optim.SGD(model.parameters())])
    with pytest.raises(OSError, match="Build the optimizer as it was"):
        sw.load(tmp_path, model, saved[:2])
    for bad in ([], [saved[0], model], [saved[0], saved[0]]):
        with pytest.raises(ValueError, match="in `extra`"):
            sw.save(tmp_path, model, bad)


def by_kind(stages):
    """Two for each stage. Only the last has an SGD."""
    found = []
    for stage in stages:
        inner = list(stage.layers.parameters())
        found.append(sw.Muon([each for each in inner if each.dim() == 2]))
        found.append(optim.AdamW([each for each in inner if each.dim() == 1]))
        if stage.head is not None:
            found.append(optim.SGD(stage.head.parameters(), momentum=0.5))
    return found


def by_name(stages, optimizers):
    names = {each: name for stage in stages for name, each in stage.named_parameters()}
    return {names[p]: dict(kept) for each in optimizers for p, kept in each.state.items()}


@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_in_a_pipeline(tmp_path):
    job = Job("interleaved")
    stages = job.modules
    for parameter in (each for stage in stages for each in stage.parameters()):
        parameter.grad = parameter.detach().clone()
    for each in (saved := by_kind(stages)):
        each.step()
    sw.save(tmp_path, stages, saved)
    sw.load(tmp_path, stages, loaded := by_kind(stages))
    sw.load(tmp_path, entire := Model(), together := by_kind([entire]))
    expected = by_name([entire], together)
    assert len(expected) == len(list(entire.parameters())) - 1
    for found in (by_name(stages, saved), by_name(stages, loaded)):
        assert_equal(found, {name: expected[name] for name in by_name(stages, saved)})


@pytest.mark.ranks(2, **ONE_TRANSPORT)
@pytest.mark.cpu("the page's own device is the CPU")
def test_the_reference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert all(each.state for each in run("reference/optimizers.md").optimizers)
