"""Optimizers whose state is quantized, or projected."""

import contextlib
import functools
import importlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

import shardwise as sw
from shardwise._optim import bnb_steps
from tests.harness.oracle import assert_same, check, full, mesh
from tests.harness.runs import ONE_TRANSPORT, assert_equal, start, state, train, unsharded

pytestmark = [pytest.mark.cpu("their kernels are their own"), pytest.mark.needs("bitsandbytes")]
two_ranks = pytest.mark.ranks(2, **ONE_TRANSPORT)


def library(name):
    """Importing bitsandbytes would look for kernels on the hub."""
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        return importlib.import_module(name)


def aligned():
    """On two or four ranks, the shards of the middle weight are made of whole blocks."""
    return nn.Sequential(nn.Linear(6, 256), nn.Linear(256, 64), nn.Linear(64, 1))


def ragged():
    return nn.Sequential(nn.Linear(6, 90), nn.Linear(90, 100), nn.Linear(100, 67), nn.Linear(67, 1))


def bnb(name, **settings):
    bitsandbytes = library("bitsandbytes")
    return lambda model: getattr(bitsandbytes.optim, name)(model.parameters(), lr=1e-3, **settings)


def moments(model, optimizer):
    """The values of each whole weight's 8-bit moments, in an optimizer without shards."""
    found = []
    for each in (optimizer.state[parameter] for parameter in model.parameters()):
        for i in (1, 2) if "absmax2" in each else ():
            codes, scales = each[f"state{i}"], each[f"absmax{i}"].repeat_interleave(256)
            found.append(each[f"qmap{i}"][codes.flatten().long()] * scales[: codes.numel()])
    return found


@contextlib.contextmanager
def nothing_gathered():
    with mock.patch.object(DTensor, "redistribute", side_effect=AssertionError("It gathers.")):
        yield


@two_ranks
@pytest.mark.parametrize("name", ["AdamW8bit", "PagedLion8bit", "AdEMAMix8bit", "AdamW32bit"])
def test_bitsandbytes_steps_on_shards_as_in_one_process(name, tmp_path):
    bitsandbytes = library("bitsandbytes")
    make = functools.partial(getattr(bitsandbytes.optim, name), lr=1e-4)
    check(aligned, optimizer=make, steps=2)
    unbroken, resumed = (start(seed, build=ragged, optimizer=bnb(name)) for seed in (0, 1))
    with nothing_gathered():
        train(*unbroken)
    weight = unbroken[0][1].weight
    sharded = [each for each in unbroken[1].state[weight].values() if isinstance(each, DTensor)]
    assert sharded
    assert all(2 * each.to_local().numel() == each.numel() for each in sharded)
    sw.save(tmp_path, *unbroken)
    train(*unbroken)
    sw.load(tmp_path, *resumed)
    train(*resumed)
    assert_equal(state(resumed[0]), state(unbroken[0]))


@pytest.mark.ranks(4, **ONE_TRANSPORT)
@pytest.mark.parametrize("build", [aligned, ragged])
def test_bitsandbytes_resumes_on_other_meshes(build, tmp_path):
    options = {"build": build, "optimizer": bnb("AdamW8bit")}
    plain = start(shard=unsharded, **options)
    torch.manual_seed(0)
    train(*plain)
    expected = moments(*plain)
    split = {"mesh": mesh(1, 2, 2), "tensor_plan": {"1": "colwise", "2": "rowwise"}}
    run = start(**options)
    run[1].load_state_dict(plain[1].state_dict())
    for layout in ({"mesh": mesh(2, 2), "offload": True}, split):
        sw.save(tmp_path, *run)
        sw.load(tmp_path, *(run := start(**options, **layout)))
    sw.save(tmp_path, *run)
    sw.load(tmp_path, *plain)
    assert expected
    for found, each in zip(moments(*plain), expected, strict=True):
        tolerance = 0 if build is aligned else 0.04 * each.abs().max().item()
        assert_same(found, each, rtol=0, atol=tolerance)
    torch.manual_seed(0)
    train(*run, steps=1)


@two_ranks
def test_bitsandbytes_own_state_dict_and_norms(tmp_path):
    bitsandbytes = library("bitsandbytes")
    check(aligned, optimizer=bitsandbytes.optim.LAMB, steps=2)
    unbroken, resumed = (start(build=ragged, optimizer=bnb("AdamW8bit")) for _ in range(2))
    train(*unbroken)
    resumed[0].load_state_dict(unbroken[0].state_dict())
    resumed[1].load_state_dict(full(unbroken[1].state_dict()))
    for run in (unbroken, resumed):
        torch.manual_seed(0)
        train(*run)
    assert_equal(state(resumed[0]), state(unbroken[0]))


@two_ranks
def test_checkpoints_with_the_scales_of_whole_weights(tmp_path):
    """As they were written when a step gathered each weight."""
    old, new = (start(seed, build=aligned, optimizer=bnb("AdamW8bit")) for seed in (0, 1))
    with mock.patch.object(bnb_steps, "is_elementwise", return_value=False):
        train(*old)
        sw.save(tmp_path / "kept", *old)
        train(*old)
        for each in old[1].state.values():
            each["state1"].zero_()
            each["state2"].zero_()
        sw.save(tmp_path / "lost", *old)
    sw.load(tmp_path / "kept", *new)
    train(*new)
    assert_same(state(new[0]), state(old[0]))
    with pytest.warns(UserWarning, match="start afresh"):
        sw.load(tmp_path / "lost", *new)
    train(*new, steps=1)
    assert {each["step"] for each in new[1].state.values()} == {1}


@two_ranks
def test_moments_that_are_truly_zero_keep_their_steps(tmp_path):
    saved, loaded = (start(build=aligned, optimizer=bnb("AdamW32bit")) for _ in range(2))
    saved[0](torch.ones(3, 6)).sum().mul(0).backward()
    saved[1].step()
    sw.save(tmp_path, *saved)
    sw.load(tmp_path, *loaded)
    assert {each.get("step") for each in loaded[1].state.values()} == {1}


@two_ranks
@pytest.mark.needs("torchao")
def test_torchao_steps_on_shards():
    import torchao.optim

    with torch.compiler.set_stance("force_eager"):
        run = start(build=aligned, optimizer=lambda m: torchao.optim.AdamW8bit(m.parameters()))
        with nothing_gathered():
            train(*run)
        check(aligned, optimizer=torchao.optim.AdamW8bit, steps=2)


@two_ranks
@pytest.mark.needs("galore_torch")
@pytest.mark.parametrize("projection", ["std", "full"])
def test_galore_resumes(projection, tmp_path):
    galore_torch = library("galore_torch")

    def make(model):
        low = {"rank": 1, "update_proj_gap": 3, "scale": 0.25, "proj_type": projection}
        groups = [{"params": [model[1].weight], **low}, {"params": model[0].parameters()}]
        return galore_torch.GaLoreAdamW(groups, no_deprecation_warning=True)

    unbroken, resumed = (start(seed, build=ragged, optimizer=make) for seed in (0, 1))
    train(*unbroken)
    sw.save(tmp_path, *unbroken)
    basis = full(unbroken[1].state[unbroken[0][1].weight]["projector"].ortho_matrix)
    train(*unbroken)
    sw.load(tmp_path, *resumed)
    train(*resumed)
    assert_same(state(resumed[0]), state(unbroken[0]))
    sw.save(tmp_path / "again", *resumed)
    model, optimizer = start(shard=unsharded, build=ragged, optimizer=make)
    sw.load(tmp_path, model, optimizer)
    assert_equal(optimizer.state[model[1].weight]["projector"].ortho_matrix, basis)
    train(model, optimizer, 1)
    with (
        mock.patch.object(galore_torch.galore_projector, "GaLoreProjector", print),
        pytest.raises(OSError, match="is no projector"),
    ):
        sw.load(tmp_path, model, optimizer)


@two_ranks
@pytest.mark.needs("galore_torch")
def test_galore_in_eight_bits_is_refused_before_it_changes_a_weight():
    def make(model):
        low = {"rank": 1, "update_proj_gap": 3, "scale": 0.25, "proj_type": "std"}
        return library("galore_torch").GaLoreAdamW8bit([{"params": [model[1].weight], **low}])

    model, optimizer = start(build=ragged, optimizer=make)
    before = state(model)
    with pytest.raises(ValueError, match="GaLore in 8 bits"):
        train(model, optimizer)
    assert_equal(state(model), before)
