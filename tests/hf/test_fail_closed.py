"""Paths, optimizers and checkpoints with which a Hugging Face job would go wrong in silence."""

import os

import pytest
import torch
import transformers
from accelerate.utils import ProjectConfiguration

import shardwise as sw
from shardwise.hf import Accelerator, Trainer
from tests.harness import jobs
from tests.harness.commands import inside
from tests.harness.jobs import FSDP, arguments, assert_follows, launched, rows
from tests.harness.published import tiny
from tests.harness.runs import ONE_TRANSPORT, assert_equal, state
from tests.hf.test_trainer import resumable

pytestmark = pytest.mark.ranks(2, **ONE_TRANSPORT)


def test_a_url_that_became_a_path_is_refused_and_nothing_is_created(tmp_path):
    launched(**FSDP)
    url = os.path.normpath("s3://bucket/run")
    trainer = Trainer(tiny("llama"), arguments(tmp_path / "out"), train_dataset=rows(4))
    accelerator, model = trainer.accelerator, trainer.model
    accelerator.register_save_state_pre_hook(lambda *_: None)
    with inside(tmp_path):
        for call in (
            lambda: accelerator.save_state(url),
            lambda: accelerator.load_state(url),
            lambda: accelerator.save_model(model, url),
            lambda: accelerator.save_model(model, url, max_shard_size="1GB"),
            lambda: model.save_pretrained(url, max_shard_size="1GB"),
            lambda: trainer.save_model(url),
            lambda: trainer.train(url),
            lambda: Trainer(tiny("llama"), arguments(url)),
            lambda: Accelerator(project_config=ProjectConfiguration(url)),
        ):
            with pytest.raises(ValueError, match="made into a local path"):
                call()
    assert set(os.listdir(tmp_path)) <= {"out"}


@pytest.mark.cpu("bitsandbytes' kernels are its own")
def test_an_8_bit_optimizer_follows_ddp_and_resumes(tmp_path):
    def make(kind, name):
        launched(**FSDP if kind is Trainer else {})
        model = tiny("llama", hidden_size=64, intermediate_size=64, num_hidden_layers=1)
        saves = {"save_strategy": "steps", "save_steps": 2} if kind is Trainer else {}
        args = arguments(tmp_path / name, optim="adamw_bnb_8bit", **saves)
        return kind(model, args, train_dataset=rows(12))

    (stock := make(transformers.Trainer, "stock")).train()
    (ours := make(Trainer, "ours")).train()
    assert any(each["state1"].dtype == torch.uint8 for each in ours.optimizer.state.values())
    assert_follows(ours, stock, rtol=0.01, atol=0.002)
    (resumed := make(Trainer, "resumed")).train(str(tmp_path / "ours" / "checkpoint-2"))
    assert_equal(state(resumed.model), state(ours.model))
    assert jobs.figures(resumed) == jobs.figures(ours)


def test_a_checkpoint_of_only_the_model_is_not_resumed(tmp_path):
    launched(**FSDP)
    (first := resumable(tmp_path, max_steps=1, save_only_model=True)).train()
    second = resumable(tmp_path, max_steps=2)
    with pytest.raises(ValueError, match="has only the model"):
        second.train(resume_from_checkpoint=True)
    sw.load(tmp_path / "checkpoint-1", second.model)
    assert_equal(state(second.model), state(first.model))


def test_load_state_refuses_another_optimizers_state(tmp_path):
    for kind in (torch.optim.Adam, torch.optim.AdamW):
        launched(**FSDP)
        accelerator, model = Accelerator(), torch.nn.Linear(2, 2)
        accelerator.prepare(model, kind(model.parameters()))
        if kind is torch.optim.Adam:
            accelerator.save_state(tmp_path)
    with pytest.raises(OSError, match="another kind"):
        accelerator.load_state(tmp_path)
