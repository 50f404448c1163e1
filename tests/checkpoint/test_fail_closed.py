"""Files that would give other weights or other state than those that were meant."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn, optim

import shardwise as sw
from shardwise._checkpoint import quantized_state
from shardwise._cli.main import main
from shardwise._files.storage import read_path
from tests.harness import published
from tests.harness.models import Net
from tests.harness.oracle import assert_same, built, check, full
from tests.harness.runs import (
    ONE_TRANSPORT,
    assert_equal,
    first_rank_only,
    start,
    state,
    train,
    unsharded,
)

two_ranks = pytest.mark.ranks(2, **ONE_TRANSPORT)

# Optimizers

KINDS = [optim.Adam, optim.AdamW, optim.RAdam, optim.NAdam, optim.Adamax, optim.SGD]
KINDS += [optim.RMSprop, optim.Adagrad, optim.Adadelta]


@pytest.mark.parametrize("file", ["ours", "torch.save"])
def test_no_optimizer_takes_anothers_state(file, tmp_path):
    model = nn.Linear(6, 2)
    for saved in KINDS:
        train(model, optimizer := saved(model.parameters()), 1)
        if file == "ours":
            sw.save(path := tmp_path, model, optimizer)
        else:
            contents = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(contents, path := tmp_path / "run.pt")
        for kind in KINDS:
            loaded = kind(model.parameters())
            if kind is saved:
                sw.load(path, model, loaded)
                continue
            for strict in (True, False):
                with pytest.raises(OSError, match="another kind"):
                    sw.load(path, model, loaded, strict=strict)
            assert not loaded.state or kind is optim.Adagrad


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_adam_is_no_adamw_in_extra_or_in_older_files(tmp_path):
    model = nn.Linear(6, 2)
    train(model, adam := optim.Adam(model.parameters()), 1)
    adamw = optim.AdamW(model.parameters())
    sw.save(tmp_path / "ours", model, extra={"second": adam})
    with pytest.raises(OSError, match=r"from torch\.Adam\."):
        sw.load(tmp_path / "ours", model, extra={"second": adamw})
    contents = {"model": model.state_dict(), "optimizer": adam.state_dict()}
    dcp.save(contents, checkpoint_id=tmp_path / "torch", no_dist=True)
    del contents["optimizer"]["param_groups"][0]["decoupled_weight_decay"]
    torch.save(contents, tmp_path / "old.pt")
    for name in ("torch", "old.pt"):
        with pytest.raises(OSError, match="as Adam has"):
            sw.load(tmp_path / name, model, adamw)
    assert adamw.param_groups[0]["weight_decay"] == 0.01


def test_another_librarys_adam_is_not_its_adamw(tmp_path):
    from bitsandbytes.optim import Adam8bit, AdamW8bit

    model = nn.Linear(6, 2)
    adam = Adam8bit(model.parameters())
    torch.save({"model": model.state_dict(), "optimizer": adam.state_dict()}, tmp_path / "run.pt")
    sw.save(tmp_path / "ours", model, adam)
    for name in ("run.pt", "ours"):
        with pytest.raises(OSError, match="another kind"):
            sw.load(tmp_path / name, model, AdamW8bit(model.parameters()), strict=False)


def test_a_subclass_takes_the_state_only_when_asked(tmp_path):
    model = nn.Linear(6, 2)
    train(model, optimizer := optim.AdamW(model.parameters()), 1)
    sw.save(tmp_path, model, optimizer)
    logged = type("Logged", (optim.AdamW,), {})(model.parameters())
    with pytest.raises(OSError, match="strict=False"):
        sw.load(tmp_path, model, logged)
    sw.load(tmp_path, model, logged, strict=False)
    assert_equal(state(model, logged), state(model, optimizer))


def wide():
    """On two ranks, both shards of one weight are large enough to quantize, and one of another."""
    return nn.Sequential(nn.Linear(6, 256), nn.Linear(256, 64), nn.Linear(64, 127))


def quantized(optimizer):
    return [[*map(quantized_state.is_quantized, e.values())] for e in optimizer.state.values()]


@two_ranks
@pytest.mark.cpu("torchao's kernels are its own")
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit"])
def test_torchaos_state_stays_quantized(name, tmp_path):
    import torchao.optim

    def make(model):
        return getattr(torchao.optim, name)(model.parameters())

    with torch.compiler.set_stance("force_eager"):
        unbroken, resumed = (start(seed, build=wide, optimizer=make) for seed in (0, 1))
        train(*unbroken)
        sw.save(tmp_path, *unbroken)
        saved = full(unbroken[0][1].weight.detach())
        moment = unbroken[1].state[unbroken[0][1].weight]["exp_avg"].to_local().dequantize()
        train(*unbroken)
        for _ in range(2):  # The second time it has state already.
            sw.load(tmp_path, *resumed)
            assert quantized(resumed[1]) == quantized(unbroken[1])
            train(*resumed)
            assert_equal(state(resumed[0]), state(unbroken[0]))
        model, optimizer = start(shard=unsharded, build=wide, optimizer=make)
        sw.load(tmp_path, model, optimizer)
    assert_equal(model[1].weight.detach(), saved)
    whole = optimizer.state[model[1].weight]["exp_avg"].dequantize()
    own = whole.chunk(2)[torch.distributed.get_rank()]
    assert_same(own, moment, rtol=0, atol=0.15 * moment.abs().max().item())


@two_ranks
@pytest.mark.cpu("bitsandbytes' kernels are its own")
def test_bitsandbytes_trains_and_resumes(tmp_path):
    import bitsandbytes

    check(wide, optimizer=bitsandbytes.optim.AdamW8bit, steps=2)
    options = {"build": wide, "optimizer": lambda m: bitsandbytes.optim.AdamW8bit(m.parameters())}
    unbroken, resumed = (start(seed, **options) for seed in (0, 1))
    train(*unbroken)
    sw.save(tmp_path, *unbroken)
    train(*unbroken)
    sw.load(tmp_path, *resumed)
    train(*resumed)
    assert_equal(state(resumed[0]), state(unbroken[0]))


# An export's dtype


def with_statistics(weight=1.0):
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4))
    model[1].running_var.fill_(70_001.5)
    model[0].weight.data[3] = torch.tensor([float("-inf"), weight])
    return model


def assert_only_parameters_are_cast(folder):
    found = load_file(folder / "model.safetensors")
    assert found["1.running_var"].tolist() == [70_001.5] * 4
    assert found["0.weight"].dtype == found["1.bias"].dtype == torch.float16
    assert found["0.weight"][3].tolist() == [float("-inf"), 1.0]


@two_ranks
def test_export_keeps_buffers_and_refuses_to_overflow(tmp_path):
    sw.export(tmp_path, sw.shard(with_statistics()), dtype=torch.float16)
    with pytest.raises(ValueError, match=r"0\.weight has the value 70000"):
        sw.export(tmp_path, sw.shard(with_statistics(70_000.0)), dtype=torch.float16)
    assert_only_parameters_are_cast(tmp_path)


@pytest.mark.parametrize("source", ["run", "model.safetensors"])
def test_the_command_does_the_same(source, tmp_path, capsys):
    for weight, code in ((1.0, 0), (70_000.0, 1)):
        sw.save(tmp_path / "run", with_statistics(weight))
        save_file(with_statistics(weight).state_dict(), tmp_path / "model.safetensors")
        assert (
            main(["export", str(tmp_path / source), str(tmp_path / "out"), "--dtype=fp16"]) == code
        )
    assert "would be infinite" in capsys.readouterr().err
    assert_only_parameters_are_cast(tmp_path / "out")


def test_the_command_keeps_what_transformers_keeps_in_a_published_folder(tmp_path):
    published.tiny("t5").save_pretrained(tmp_path / "in")
    assert main(["export", str(tmp_path / "in"), str(tmp_path), "--dtype=fp16"]) == 0
    for name, each in load_file(tmp_path / "model.safetensors").items():
        assert each.dtype == (torch.float32 if ".wo." in name else torch.float16), name


# A checkpoint and an export in one folder


@two_ranks
@pytest.mark.parametrize("family", [None, "mixtral"])
def test_a_checkpoint_beside_an_export(family, tmp_path):
    build = Net if family is None else lambda: published.tiny(family)
    model, loaded = sw.shard(built(build)), sw.shard(build())
    sw.save(tmp_path, model, extra={"step": 1})
    older = state(model)
    for dtype in (None, torch.bfloat16):
        sw.export(tmp_path, model, dtype=dtype)
        sw.load(tmp_path, loaded)
        assert_equal(state(loaded), older)
    with torch.no_grad():
        list(model.parameters())[-1].add_(0.01)
    sw.export(tmp_path, model)
    with pytest.raises(OSError, match="both a checkpoint and an export"):
        sw.load(tmp_path, loaded)
    for path, options, expected in (
        ("model.safetensors", {}, state(model)),
        ("", {"extra": {"step": 0}}, older),
        (".metadata", {}, older),
    ):
        sw.load(tmp_path / path, loaded, **options)
        assert_equal(state(loaded), expected)
    with first_rank_only() as is_first:
        if is_first:
            with pytest.raises(OSError, match="both a checkpoint and an export"):
                sw.load(tmp_path, build())


# URLs


def test_a_url_that_became_a_path_is_refused_and_nothing_is_created(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sw.save("run", model := Net())
    mangled = Path("s3://bucket") / "x"
    for path in (mangled, mangled.absolute(), os.path.normpath("gs://bucket")):
        for function in (sw.save, sw.load, sw.export):
            with pytest.raises(ValueError, match="made into a local path"):
                function(path, model)
        for command in (["inspect", path], ["export", path, "out"], ["export", "run", path]):
            assert main(list(map(str, command))) == 1
            assert "made into a local path" in capsys.readouterr().err
    assert os.listdir() == ["run"]
    for path in ("runs/2026-01-01T12:30:00/last", "lr:0.1/last", "C:/runs"):
        assert read_path(path, "save()") == Path(path)
