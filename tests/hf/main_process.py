"""Jobs as people write them for DDP, in which only the main process saves. Each is run twice."""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, TrainingArguments, set_seed

BASE = sys.argv[1]
OPTIONS = {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.1, "optim": "sgd"}
OPTIONS |= {"disable_tqdm": True}


def diffusion():
    from diffusers import UNet2DModel
    from diffusers.training_utils import EMAModel

    def build():
        set_seed(0)
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        return UNet2DModel(block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks)

    def save(models, weights, folder):
        if accelerator.is_main_process:
            ema.save_pretrained(os.path.join(folder, "unet_ema"))
            for each in models:
                each.save_pretrained(os.path.join(folder, "unet"))
                weights.pop()

    def load(models, folder):
        saved = EMAModel.from_pretrained(os.path.join(folder, "unet_ema"), UNet2DModel)
        ema.load_state_dict(saved.state_dict())
        ema.to(accelerator.device)
        while models:
            saved = UNet2DModel.from_pretrained(folder, subfolder="unet")
            models.pop().load_state_dict(saved.state_dict())

    def step(seed):
        set_seed(seed * 10 + accelerator.process_index)
        noise = torch.randn(2, 3, 4, 4).to(accelerator.device)
        accelerator.backward((unet(noise, 3).sample - noise).square().mean())
        accelerator.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad(), ema.step(unet.parameters())

    accelerator, unet = Accelerator(), build()
    ema = EMAModel(unet.parameters(), model_cls=UNet2DModel, model_config=unet.config)
    accelerator.register_save_state_pre_hook(save), accelerator.register_load_state_pre_hook(load)
    unet, optimizer = accelerator.prepare(unet, torch.optim.SGD(unet.parameters(), 0.1, 0.9))
    ema.to(accelerator.device)
    step(0), step(1)
    if accelerator.is_main_process:
        accelerator.save_state("diffusion/checkpoint")
    step(2)
    accelerator.wait_for_everyone()
    accelerator.load_state("diffusion/checkpoint")
    step(3)
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        ema.save_pretrained("diffusion/ema")
        accelerator.unwrap_model(unet).save_pretrained("diffusion/unet")
        accelerator.save_model(unet, "diffusion/model")
        for name, state in (("a", accelerator.get_state_dict(unet)), ("b", unet.state_dict())):
            state = {key.removeprefix("module."): each for key, each in state.items()}
            accelerator.save(state, f"diffusion/{name}.safetensors", safe_serialization=True)


def embeddings():
    from datasets import Dataset
    from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
    from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    set_seed(0)
    model = SentenceTransformer(BASE)
    model.tokenizer.pad_token_id = 0
    words = ["the object is", "is the", "object", "the the is"] * 4
    data = Dataset.from_dict({"anchor": words, "positive": [f"{e} the" for e in words]})
    args = Arguments("embeddings", save_steps=1, **OPTIONS)
    loss = MultipleNegativesRankingLoss(model)
    trainer = SentenceTransformerTrainer(model, args, train_dataset=data, loss=loss)
    trainer.train()
    trainer.save_model("embeddings/final")
    if trainer.is_world_process_zero():
        model.save_pretrained("embeddings/alone")


def uploads(trainer_class, name, wrap=lambda model: model):
    """The service is a mock, whose artifacts are folders."""

    @contextlib.contextmanager
    def new_file(file, mode):
        Path(name, "upload").mkdir(exist_ok=True, parents=True)
        with open(Path(name, "upload", file), mode) as opened:
            yield opened

    wandb = mock.MagicMock(summary={})
    wandb.Artifact.return_value.new_file = new_file
    modules = dict.fromkeys(("wandb", "wandb.sdk.lib.config_util"), wandb)
    sys.modules.update(modules)
    os.environ["WANDB_LOG_MODEL"] = "end"
    integrations = transformers.integrations.integration_utils
    with mock.patch.object(integrations, "is_wandb_available", lambda: True):
        callback = integrations.WandbCallback()
    set_seed(0)
    args = TrainingArguments(name, save_strategy="no", **OPTIONS)
    data = [{"input_ids": row, "labels": row} for row in torch.arange(96).view(16, 6) % 50]
    model = wrap(AutoModelForCausalLM.from_pretrained(BASE))
    trainer = trainer_class(model, args, train_dataset=data, callbacks=[callback])
    trainer.train()
    trainer.save_model(f"{name}/final")
    if trainer.is_world_process_zero():
        model.save_pretrained(f"{name}/alone")


def with_lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))


if sys.argv[2:] == ["imported"]:
    import shardwise.hf

    uploads(shardwise.hf.Trainer, "full")
else:
    diffusion()
    embeddings()
    uploads(transformers.Trainer, "lora", with_lora)
    uploads(transformers.Trainer, "full")  # The others have ended while this one saves.
