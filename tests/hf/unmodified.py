"""A script that knows nothing of shardwise, and writes down what it finds."""

import json
import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, Seq2SeqTrainer, Seq2SeqTrainingArguments


class Own(Seq2SeqTrainer):
    pass


def kinds(model):
    return sorted({type(each).__name__ for each in model.parameters()})


model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
found = {"arguments": sys.argv[2:], "loaded": kinds(model)}
data = [{"input_ids": row, "labels": row} for row in torch.arange(48).view(8, 6)]
batch = 4 // int(os.environ.get("WORLD_SIZE", 1))
args = Seq2SeqTrainingArguments("out", max_steps=2, per_device_train_batch_size=batch, optim="sgd")
trainer = Own(model, args, train_dataset=data)
found |= {"loss": trainer.train().training_loss, "trained": kinds(model)}
found["prepared"] = kinds(Accelerator().prepare(torch.nn.Linear(2, 2)))
Path(f"found-{args.process_index}.json").write_text(json.dumps(found))
