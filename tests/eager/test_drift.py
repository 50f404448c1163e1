"""Ranks that change the weights differently get an error by the next agreement."""

import numpy
import pytest
import torch

import shardwise as sw
from tests.harness.models import Net, runtime_of
from tests.harness.oracle import assert_same, built, check, plain_step, rank

pytestmark = pytest.mark.ranks(2, 3, transports=("p2p",))


def _plateau(model, optimizer):
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for loss in (1.0, 0.5 + rank()):
        scheduler.step(loss)
    optimizer.step()


def _stale_gradients(model, optimizer):
    rank() or optimizer.zero_grad()
    plain_step(model, 0, 0)
    optimizer.step()


def _own_clip(model, optimizer):
    rank() or torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)
    optimizer.step()


def _own_state(model, optimizer):
    rank() or optimizer.state.clear()
    optimizer.step()


DRIFTS = {
    "a learning rate": _plateau,
    "zero_grad": _stale_gradients,
    "a clip": _own_clip,
    "the optimizer's state": _own_state,
    "other files": lambda model, _: model.load_state_dict(
        {"head.bias": torch.ones(5) * rank()}, False
    ),
    "a NumPy factor": lambda model, _: model.head.weight.data.mul_(numpy.float32(1 + rank())),
    "a factor": lambda model, _: model.head.weight.data.mul_(1 + rank()),
    "a row": lambda model, _: model.head.weight.data.__setitem__(rank(), 0),
}


@pytest.mark.parametrize("drift", DRIFTS)
def test_drift_is_refused_until_a_checkpoint_is_loaded(drift, tmp_path):
    model, x = sw.shard(built(Net)), torch.ones(6)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    plain_step(model, 0, 0)
    optimizer.step()
    expected = model(x)
    sw.save(tmp_path, model)
    DRIFTS[drift](model, optimizer)
    for work in (lambda: model(x), lambda: model(x), lambda: sw.save(tmp_path, model)):
        with pytest.raises(RuntimeError, match=r"drifted apart: rank \d has changed \w+\.\w+"):
            work()
    check(Net, steps=1)  # Other models go on.
    sw.load(tmp_path, model)
    assert_same(model(x), expected)


ALONE = {
    "a skipped step": lambda model, optimizer: rank() or optimizer.step(),
    "load_state_dict": lambda model, _: rank() or model.load_state_dict(Net().state_dict()),
    "assign": lambda model, _: rank() or model.load_state_dict(Net().state_dict(), assign=True),
    "an edit": lambda model, _: rank() or model.head.weight.data.zero_(),
    "data =": lambda model, _: rank() or setattr(model.head.bias, "data", torch.ones(5)),
}


@pytest.mark.parametrize("change", ALONE)
def test_a_change_on_one_rank_is_refused_before_it_is_made(change):
    model, x = sw.shard(built(Net)), torch.ones(6)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    plain_step(model, 0, 0)
    expected = model(x)
    with pytest.raises(RuntimeError, match="Only some ranks change the weights: rank 0"):
        ALONE[change](model, optimizer)
        model(x)
    assert_same(model(x), expected)


def test_clipping_to_different_norms():
    model = sw.shard(Net())
    plain_step(model, 0, 0)
    with pytest.raises(RuntimeError, match="different parameters, max_norm"):
        sw.clip_grad_norm_(model, 1.0 + rank())


@pytest.mark.parametrize("fused", [False, True])
def test_scalers_with_different_scales(fused):
    model = sw.shard(Net())
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(torch.get_default_device().type, init_scale=2.0 + rank())
    with pytest.raises(RuntimeError, match=r"different scales|drifted apart"):
        scaler.scale(model(torch.ones(6)).sum()).backward()
        scaler.step(optimizer)
        model(torch.ones(6))


def test_a_plain_tensor_in_the_models_optimizer():
    model = sw.shard(Net())
    optimizer = torch.optim.SGD([*model.parameters(), torch.zeros(1, requires_grad=True)])
    with pytest.raises(RuntimeError, match=r"plain tensor of shape \[1\].*nn\.Parameter"):
        optimizer.step()


def test_a_save_is_the_next_agreement(tmp_path):
    model = sw.shard(Net())
    model.head.weight.data.fill_(rank())
    with pytest.raises(RuntimeError, match="drifted apart"):
        sw.save(tmp_path / "run", model)
    assert not (tmp_path / "run").exists()


def test_a_load_mends_drift_that_nobody_has_heard_of(tmp_path):
    model = sw.shard(built(Net))
    sw.save(tmp_path, model)
    model.head.weight.data.fill_(rank())
    sw.load(tmp_path, model)
    assert_same(model(torch.ones(6)), built(Net)(torch.ones(6)))


def test_what_only_reads_or_is_a_ranks_own_is_no_drift():
    def program(model, rank, step):
        if rank == 0:
            model.state_dict(), model.head.weight.detach() * 3, model.head.weight.grad
            model.zero_grad()
        plain_step(model, rank, step)

    check(Net, program)


def test_a_steady_step_has_six_agreements():
    model = sw.shard(Net())
    optimizer, link, rounds = torch.optim.SGD(model.parameters()), runtime_of(model).comm, []
    for step in range(3):
        if step == 2:
            link.agree = lambda *args: (rounds.append(args), type(link).agree(link, *args))[1]
        plain_step(model, 0, 0)
        optimizer.step()
        optimizer.zero_grad()
    del link.agree
    assert len(rounds) == 6
