"""Hugging Face jobs inside the shared ranks, with the variables that the launcher would set."""

import os
from pathlib import Path

import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.harness.devices import BACKEND, DEVICE
from tests.harness.oracle import assert_same, is_sharded, rank, ranks
from tests.harness.published import contents, tiny
from tests.harness.runs import first_rank_only


def launched(**variables):
    """Starts a new job. The variables of an earlier one in the same test are gone."""
    for name in [
        each for each in os.environ if each.startswith(("FSDP_", "PARALLELISM_", "ACCEL"))
    ]:
        del os.environ[name]
    own = {"RANK": rank(), "LOCAL_RANK": rank(), "WORLD_SIZE": ranks(), "OMP_NUM_THREADS": 1}
    own |= {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": ranks()}
    if DEVICE != "cpu" and BACKEND == "gloo":  # Accelerate takes the card of LOCAL_RANK.
        own |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    own |= {"ACCELERATE_USE_CPU": DEVICE == "cpu", **variables}
    os.environ.update({name: str(value) for name, value in own.items()})
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    transformers.set_seed(0)


FSDP = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": 2, "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}


def tokenizer():
    letters = ["<pad>", "<s>", "</s>", "<unk>", *"abcdefghijklmnopqrstuvwxyz "]
    inner = Tokenizer(models.WordLevel({k: i for i, k in enumerate(letters)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def save_tiny(folder, family="llama", dtype=torch.float32, **changes):
    tiny(family, **changes).to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def shared_tiny(folder, *args, **kwargs):
    with first_rank_only() as is_first:
        if is_first:
            save_tiny(folder, *args, **kwargs)
    return folder


def rows(count, length=7):
    tokens = torch.randint(4, 30, (count, length), generator=torch.Generator().manual_seed(count))
    masked = [row.masked_fill(torch.arange(length) < i % 4, -100) for i, row in enumerate(tokens)]
    return [{"input_ids": a, "labels": b} for a, b in zip(tokens, masked, strict=True)]


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    usual = {"max_steps": 3, "per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    usual |= {"learning_rate": 0.01, "logging_steps": 1, "save_strategy": "no", "bf16": False}
    usual |= {"use_cpu": DEVICE == "cpu", "disable_tqdm": True}
    usual |= {"adam_epsilon": 1e-4, "weight_decay": 0.1}
    return kind(str(folder), **usual | changes)


def figures(trainer):
    keys = ("loss", "grad_norm", "eval_loss")
    return [float(line[key]) for line in trainer.state.log_history for key in keys if key in line]


def weights_in(folder):
    torch.distributed.barrier()
    found = {k: v for k, v in contents(folder, ".safetensors").items() if "/" not in k}
    assert found
    return found


def assert_follows(ours, stock, **tolerance):
    """Both trainers have trained. They save here."""
    assert is_sharded(ours.model) and not is_sharded(stock.model) and figures(stock)
    assert_same(figures(ours), figures(stock), "the log", **tolerance)
    folders = [Path(each.args.output_dir) for each in (ours, stock)]
    for each in (ours, stock):
        each.save_model()
    assert_same(*map(weights_in, folders), "the saved weights", **tolerance)
    names = [{each.name for each in folder.iterdir() if each.is_file()} for folder in folders]
    assert names[0] == names[1]
