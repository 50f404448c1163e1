"""The checkpoints of Accelerate, Trainer and Lightning, in S3."""

import json
import os
import warnings
from pathlib import Path

import pytest
import torch

import shardwise as sw
from shardwise._files import storage
from tests.harness.commands import inside
from tests.harness.oracle import rank
from tests.harness.runs import ONE_TRANSPORT, assert_equal, first_rank_only, state

pytestmark = [pytest.mark.needs("s3fs", "moto"), pytest.mark.ranks(2, **ONE_TRANSPORT)]


def names(url):
    return storage.names_in(storage.read_path(url, "test"))


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_trainer(lora, store, bucket, tmp_path):
    from tests.harness.jobs import FSDP, launched
    from tests.hf.test_trainer import resumable

    s3, url = store.connect(), f"{bucket}/run"
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    best |= {"metric_for_best_model": "loss", "greater_is_better": True, "max_steps": 8}

    torch.set_default_device(None)  # As users do, these tests build on the host.

    def trainer():
        launched(**FSDP)
        return resumable(url, lora=lora, save_total_limit=3, **best)

    with inside(tmp_path):
        (unbroken := trainer()).train()
        assert names(url) == ["checkpoint-2", "checkpoint-6", "checkpoint-8"]
        with first_rank_only() as is_first:
            is_first and s3.rm_file(f"{url}/checkpoint-8/trainer_state.json")
        with pytest.warns(UserWarning, match="checkpoint-8 was not saved to its end"):
            (resumed := trainer()).train(resume_from_checkpoint=True)
        assert resumed.state.best_model_checkpoint == f"{url}/checkpoint-2"
        losses = [
            [e["eval_loss"] for e in t.state.log_history if "eval_loss" in e]
            for t in (resumed, unbroken)
        ]
        assert losses[0] == losses[1]
        assert_equal(state(resumed.model), state(unbroken.model))
        resumed.save_model()
        resumed.save_state()
        for split in ("train", "eval"):
            resumed.save_metrics(split, {split: 1})
    with first_rank_only():
        assert not os.listdir(tmp_path) and resumed.args.output_dir == url
    assert json.loads(s3.cat_file(f"{url}/all_results.json")) == {"train": 1, "eval": 1}
    weights = "adapter_model.safetensors" if lora else "model.safetensors"
    assert {weights, "trainer_state.json", "training_args.bin"} < set(names(url))


def test_the_files_of_callbacks_and_a_failed_upload(store, bucket, tmp_path):
    from transformers import TrainerCallback

    from tests.harness.jobs import FSDP, launched
    from tests.hf.test_trainer import resumable

    def write(folder, name):
        if rank() == 0:
            os.makedirs(folder, exist_ok=True)
            Path(folder, name).write_text(name)

    class Writer(TrainerCallback):
        def on_save(self, args, state, control, **_):
            write(f"{args.output_dir}/checkpoint-{state.global_step}", "own")

        def on_train_end(self, args, state, control, **_):
            assert rank() or "own" in names(f"{bucket}/checkpoint-1")
            write(args.output_dir, "last")

    store.connect()
    torch.set_default_device(None)
    launched(**FSDP)
    with inside(tmp_path):
        write(bucket, "stale")
        trainer = resumable(bucket, max_steps=1)
        trainer.add_callback(Writer())
        trainer.train()
        assert names(bucket) == ["checkpoint-1", "last"]
        with first_rank_only() as is_first:
            is_first and store.fail(r"PUT .*/[abc]/.*(\.bin|config\.json)", 403)
        for save in (
            lambda: trainer.accelerator.save_model(trainer.model, f"{bucket}/a", "1GB", False),
            lambda: trainer.model.save_pretrained(f"{bucket}/b", max_shard_size="1GB"),
        ):
            with pytest.raises((OSError, RuntimeError), match="Cannot write"):
                save()
        with first_rank_only() as is_first:
            is_first and store.fail("PUT .*training_args", 403)
        with pytest.raises((OSError, RuntimeError), match=r"Cannot write .*training_args"):
            trainer.save_model(f"{bucket}/c")


def test_accelerator(store, bucket, tmp_path):
    from accelerate.utils import ProjectConfiguration

    from shardwise.hf import Accelerator
    from tests.harness.jobs import FSDP, launched
    from tests.harness.published import tiny

    store.connect()
    torch.set_default_device(None)
    launched(**FSDP)
    project = ProjectConfiguration(bucket, automatic_checkpoint_naming=True, total_limit=1)
    accelerator, read = Accelerator(project_config=project), []
    model = accelerator.prepare(tiny("llama"))
    name = f"own-{rank()}"
    accelerator.register_save_state_pre_hook(lambda _, __, at: Path(at, name).write_text(name))
    accelerator.register_load_state_pre_hook(lambda _, at: read.append(Path(at, name).read_text()))
    expected = state(model)
    with inside(tmp_path):
        accelerator.save_state()
        assert accelerator.save_state() == f"{bucket}/checkpoints/checkpoint_1"
        accelerator.save_model(model, f"{bucket}/a")
        model.save_pretrained(f"{bucket}/b")
        model.save_pretrained(f"{bucket}/c", max_shard_size="1GB")
        torch.nn.init.zeros_(model.lm_head.weight)
        accelerator.load_state()
    assert names(f"{bucket}/checkpoints") == ["checkpoint_1"] and read == [name]
    assert not os.listdir(tmp_path)
    for each in (model, *(sw.from_pretrained(f"{bucket}/{each}") for each in "abc")):
        assert_equal(state(each), expected)


@pytest.mark.needs("lightning")
@pytest.mark.cpu("Lightning's own tests cover the device")
def test_lightning(store, bucket, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.lightning import runs

    s3 = store.connect()

    def fit(epochs, resumes, expected=None):
        saver = ModelCheckpoint(f"{bucket}/run", save_last=True)
        trainer = runs.trainer("shardwise", max_epochs=epochs, callbacks=[saver])
        trainer.fit(task := runs.Task(), runs.loader(), ckpt_path=resumes)
        assert trainer.ckpt_path == expected
        return runs.weights(task)

    with inside(tmp_path):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*found no last checkpoint")
            fit(2, "last")
        with first_rank_only() as is_first:
            if is_first:
                assert names(f"{bucket}/run") == ["epoch=1-step=6.ckpt", "last.ckpt"]
                s3.pipe_file(f"{bucket}/run/last-v9.ckpt/unfinished", b"")
        resumed = fit(3, "last", expected=f"{bucket}/run/last.ckpt")
        runs.trainer("shardwise", max_epochs=3).fit(unbroken := runs.Task(), runs.loader())
        assert_equal(resumed, runs.weights(unbroken))

        fabric = runs.fabric("shardwise")
        model = fabric.setup(runs.network())
        fabric.save(f"{bucket}/fabric", {"model": model, "step": 3})
        assert fabric.load(f"{bucket}/fabric", {"model": model}) == {"step": 3}
    assert not os.listdir(tmp_path)
