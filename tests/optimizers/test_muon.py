"""`sw.Muon` against torch's in one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from shardwise import _private
from shardwise._optim import whole_matrices
from tests.harness.oracle import assert_same, built, check, full, mesh, ranks
from tests.harness.runs import ONE_TRANSPORT

BF16 = {"rtol": 0.02, "atol": 3e-3}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_experts = 5
        self.weight = nn.Parameter(torch.randn(5, 6, 9))

    def forward(self, hidden, top_k_index, top_k_weights):
        outputs = torch.einsum("th,tkho->tko", hidden, self.weight[top_k_index])
        return (outputs * top_k_weights[..., None]).sum(1)


class Shapes(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 20, bias=False), nn.Linear(20, 6, bias=False)
        self.experts = sw.mark_experts(Experts())
        self.few = nn.Parameter(torch.randn(1, 1001, 6))
        self.one_row = nn.Parameter(torch.randn(1, 6))
        self.odd = nn.Parameter(torch.randn(7, 5))


def follows_torch(settings, **options):
    """Both get the same gradients, so only the optimizers can differ."""
    model, plain = sw.shard(built(Shapes), **options), built(Shapes)
    stacks = [list(each.data) if each.dim() == 3 else [each.data] for each in plain.parameters()]
    theirs = torch.optim.Muon([each for stack in stacks for each in stack], **settings)
    ours = sw.Muon(model.parameters(), **settings)
    for step in range(3):
        for index, (shard, stack) in enumerate(zip(model.parameters(), stacks, strict=True)):
            grad = torch.randn(shard.shape) if (step, index) != (1, 0) else None
            shard.grad = None if grad is None else torch.zeros_like(shard).copy_(grad)
            for layer, each in enumerate(stack):
                each.grad = None if grad is None else grad.view(-1, *each.shape)[layer]
        theirs.step()
        with mock.patch.object(_private, "orthogonalised", wraps=_private.orthogonalised) as calls:
            ours.step()
    for (name, shard), expected in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert_same(shard.detach(), expected.detach(), name, rtol=0, atol=1e-6)
        assert ours.state[shard]["momentum_buffer"].placements == shard.placements
    dist.all_gather_object(counts := [None] * ranks(), calls.call_count)
    assert sum(counts) == sum(map(len, stacks))
    assert min(counts) > 0


@pytest.mark.ranks(2, 3, **ONE_TRANSPORT)
def test_each_matrix_is_orthogonalised_once():
    follows_torch({"lr": 0.1})
    follows_torch({"lr": 0.1, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}, offload=True)
    with mock.patch.object(whole_matrices, "ROUND_BYTES", 200):
        follows_torch({"lr": 0.1, "ns_steps": 3})


@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_on_other_meshes():
    follows_torch({"lr": 0.1}, mesh=mesh(2, 2))
    follows_torch({"lr": 0.1}, expert_parallel=2)
    plan = {"up": "colwise", "down": "rowwise"}
    follows_torch({"lr": 0.1}, mesh=mesh(1, 2, 2), tensor_plan=plan)


def layers():
    return nn.Sequential(nn.Linear(6, 16, bias=False), nn.Tanh(), nn.Linear(16, 3, bias=False))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_trains_with_two_messages_for_a_step():
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as calls:
        check(layers, optimizer=lambda each: sw.Muon(each, lr=0.02), steps=2, tolerance=BF16)
    assert calls.call_count == 4


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_torchs_takes_its_checkpoint(tmp_path):
    model = sw.shard(built(layers))
    model(torch.randn(3, 6)).sum().backward()
    (ours := sw.Muon(model.parameters())).step()
    sw.save(tmp_path, model, ours)
    sw.load(tmp_path, model, theirs := torch.optim.Muon(model.parameters()))
    assert_same(theirs.state_dict()["state"], full(ours.state_dict()["state"]), rtol=0, atol=0)


def test_bad_arguments(monkeypatch):
    matrix = nn.Parameter(torch.ones(2, 2))
    assert sw.Muon([matrix]).defaults.items() <= torch.optim.Muon([matrix]).defaults.items()
    with pytest.raises(ValueError, match=r"parameter 1 is .* \[2\]"):
        sw.Muon(nn.Linear(2, 2).parameters())
    for settings in ({"lr": -1}, {"ns_steps": 100}, {"adjust_lr_fn": "other"}):
        with pytest.raises(ValueError, match=r"rate|ns_steps"):
            sw.Muon([{"params": [matrix], **settings}])
    monkeypatch.delattr(torch.optim, "Muon")
    with pytest.raises(RuntimeError, match="Upgrade torch"):
        sw.Muon([matrix])
