"""accelerate launch --config_file examples/hf/fsdp.yaml examples/hf/trainer.py [MODEL]"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer, TrainingArguments

import shardwise
from shardwise.hf import Trainer

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M"
args = TrainingArguments(
    "runs/trainer", max_steps=8, logging_steps=2, per_device_train_batch_size=2, learning_rate=1e-4
)
tokens = AutoTokenizer.from_pretrained(name)(topics["specialnames"], verbose=False).input_ids
rows = torch.tensor(tokens[:2048]).view(-1, 64)
data = [{"input_ids": row, "labels": row} for row in rows]

model = shardwise.from_pretrained(name, precision="bf16")
trainer = Trainer(model, args, train_dataset=data)
trainer.train()
trainer.save_model()
