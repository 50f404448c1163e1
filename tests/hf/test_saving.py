"""`save_model`, `save_state` and `load_state`, with the arguments and hooks that DDP jobs use."""

import inspect
import os
from pathlib import Path

import accelerate
import peft
import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.hf import Accelerator
from tests.harness.jobs import FSDP, launched, weights_in
from tests.harness.oracle import assert_same, built, rank
from tests.harness.published import tiny
from tests.harness.runs import ONE_TRANSPORT, assert_equal, first_rank_only, state
from tests.hf.test_accelerator import Counter, Job

pytestmark = pytest.mark.ranks(2, **ONE_TRANSPORT)
INDEX = "model.safetensors.index.json"
LORA = {"r": 2, "init_lora_weights": False, "target_modules": ["q_proj"]}


def tied():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    return model


def with_adapter():
    (model := tiny("llama")).add_adapter(peft.LoraConfig(**LORA))
    return model


MODELS = {
    "plain": tied,
    "tied": lambda: tiny("bert"),
    "fused": lambda: tiny("mixtral"),
    "renamed": lambda: tiny("vit"),
    "peft": lambda: peft.get_peft_model(tiny("llama"), peft.LoraConfig(**LORA)),
    "add_adapter": with_adapter,
}


def zeroed(build):
    model = build()
    for each in model.parameters():
        nn.init.zeros_(each)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_save_model_writes_what_accelerate_reads(name, tmp_path):
    build, ours = MODELS[name], tmp_path / "ours"
    plain = built(build)
    launched()
    accelerate.Accelerator().save_model(plain, tmp_path / "stock")
    launched(**FSDP)
    accelerator = Accelerator()
    model = accelerator.prepare(built(build))
    for options in ({"max_shard_size": 300}, {}, {"max_shard_size": "1KB"}, {}):
        accelerator.save_model(model, ours, **options)  # Each replaces the last.
        accelerate.load_checkpoint_in_model(loaded := zeroed(build), ours)
        assert_equal(state(loaded), state(plain))
        assert (ours / "model.safetensors").exists() != (ours / INDEX).exists()
        assert not list(ours.glob(".*/"))
    expected = weights_in(tmp_path / "stock")["model.safetensors"]
    assert_equal(weights_in(ours)["model.safetensors"], expected)
    sw.load(ours, loaded := sw.shard(zeroed(build)))
    assert_equal(state(loaded), state(plain))
    if name in ("peft", "add_adapter"):
        loaded = peft.PeftModel.from_pretrained(tiny("llama"), ours)
        assert_equal(
            *([v for k, v in m.named_parameters() if "lora" in k] for m in (loaded, plain))
        )
    elif name != "plain":
        assert_equal(state(type(plain).from_pretrained(ours)), state(plain))
        assert_equal(state(sw.from_pretrained(ours)), state(plain))


def test_save_model_as_bin_and_where_it_must_not(tmp_path):
    launched(**FSDP)
    accelerator = Accelerator()
    model, adapted = accelerator.prepare(tiny("mixtral"), MODELS["peft"]())
    accelerator.save_model(model, tmp_path / "bin", safe_serialization=False)
    accelerate.load_checkpoint_in_model(loaded := zeroed(MODELS["fused"]), tmp_path / "bin")
    assert_equal(state(loaded), state(model))
    with pytest.raises(NotADirectoryError, match="is a file"):
        accelerator.save_model(model, tmp_path / "bin" / "pytorch_model.bin")
    accelerator.save_model(model, tmp_path / "base")
    with pytest.raises(FileExistsError, match="Export to another folder"):
        accelerator.save_model(adapted, tmp_path / "base")
    assert_equal(state(type(model).from_pretrained(tmp_path / "base")), state(model))


def with_hooks(job, popped, dtype=torch.float32):
    """As in diffusers' scripts, the first `popped` models get files of the hooks' own."""
    accelerator, seen = job.accelerator, {}

    def save(models, weights, folder):
        states = [state(each)["model"] for each in models]
        assert_equal([dict(each) for each in weights], states)
        seen["folder"] = folder
        if accelerator.is_main_process:
            for index in range(popped):
                rounded = {name: each.to(dtype) for name, each in states[index].items()}
                torch.save(rounded, os.path.join(folder, f"own-{index}.pt"))
                weights.pop(0)

    def load(models, folder):
        assert models == list(map(accelerator.unwrap_model, job.models)) and type(folder) is str
        for index in range(popped):
            models.pop(0).load_state_dict(torch.load(f"{folder}/own-{index}.pt"))

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    job.seen = seen
    return job


@pytest.mark.parametrize("popped", [0, 1, 2])
@pytest.mark.parametrize("saver", [Accelerator, accelerate.Accelerator])
def test_hooks_get_the_models_and_weights_and_may_pop_them(saver, popped, tmp_path):
    launched()
    first = with_hooks(
        Job(saver), popped, torch.bfloat16 if saver is Accelerator else torch.float32
    )
    first.epoch()
    first.accelerator.save_state(given := str(tmp_path) if popped else tmp_path)
    assert first.seen["folder"] == given
    saved, expected = first.state(), first.epoch()
    launched(**FSDP)
    second = with_hooks(Job(Accelerator), popped)
    second.accelerator.load_state(tmp_path)
    assert_equal(second.state(), saved)
    (assert_equal if saver is Accelerator else assert_same)(second.epoch(), expected)
    assert len(second.accelerator._models) == 2


def test_what_one_ranks_hook_does_reaches_all(tmp_path):
    launched()
    Job(accelerate.Accelerator).accelerator.save_state(tmp_path / "stock")
    launched(**FSDP)
    accelerator = Job(Accelerator).accelerator
    with (
        accelerator.register_save_state_pre_hook(lambda *_: 1 / rank()),
        pytest.raises(ZeroDivisionError),
    ):
        accelerator.save_state(tmp_path / "ours")
    with accelerator.register_save_state_pre_hook(lambda models, *_: rank() or models.clear()):
        accelerator.save_state(tmp_path / "ours")
    with (
        accelerator.register_load_state_pre_hook(lambda *_: 1 / rank()),
        pytest.raises(ZeroDivisionError),
    ):
        accelerator.load_state(tmp_path / "ours")
    with accelerator.register_load_state_pre_hook(lambda models, _: rank() or models.pop()):
        accelerator.load_state(tmp_path / "ours")
        with pytest.raises(RuntimeError, match="popped different models"):
            accelerator.load_state(tmp_path / "stock")


@pytest.mark.parametrize("saver", [Accelerator, accelerate.Accelerator])
def test_the_stock_arguments(saver, tmp_path):
    launched()
    first = Job(saver)
    first.epoch()
    if saver is Accelerator:
        with pytest.warns(UserWarning, match="exclude_frozen_parameters, safe_serialization has"):
            found = first.accelerator.save_state(tmp_path, False, exclude_frozen_parameters=True)
        assert found == Path(tmp_path)
    else:
        first.accelerator.save_state(tmp_path, False)
    saved = first.state()
    with first_rank_only():
        launched(**FSDP)
    second = Job(Accelerator)
    load = second.accelerator.load_state
    load(tmp_path, {"weights_only": False}, map_location="on_device", strict=True, assign=False)
    assert_equal(second.state(), saved)
    for options in ({"assign": True}, {"load_kwargs": {"pickle_module": os}}):
        with pytest.raises(ValueError, match=r"cannot honour (assign|pickle_module)"):
            load(tmp_path, **options)
    for options in ({"map_location": "disk"}, {"stritc": False}):
        with pytest.raises(TypeError, match=next(iter(options))):
            load(tmp_path, **options)
    for objects in ([], [Counter(), Counter()]):
        second.accelerator._custom_objects = objects
        with pytest.raises(RuntimeError, match=f"1 custom objects, and {len(objects)} are"):
            load(tmp_path)


def test_every_override_takes_the_stock_parameters():
    for name, ours in vars(Accelerator).items():
        if inspect.isfunction(ours) and not name.startswith("_"):
            methods = (getattr(accelerate.Accelerator, name), ours)
            stock, own = (inspect.signature(each).parameters.values() for each in methods)
            named = [(e.name, e.default) for e in stock if e.kind is e.POSITIONAL_OR_KEYWORD]
            assert named == [(e.name, e.default) for e in own][: len(named)], name
