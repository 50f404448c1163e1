"""A Trainer job in which only the last rank has no memory for a large batch, at several places."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, set_seed


def train(where, batch):
    def need(tensor):
        if args.process_index == args.world_size - 1 and len(tensor) > 2:
            if "cpu" in where:
                torch.empty(2**60, dtype=torch.uint8)
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    def place(name, tensor):
        if where.startswith(f"{name} forward"):
            need(tensor)
        elif where.startswith(f"{name} backward"):
            tensor.register_hook(need)

    def loss(outputs, labels, num_items_in_batch):
        place("loss", logits := outputs.logits * 1)
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    set_seed(0)
    options = {"max_steps": 2, "per_device_train_batch_size": batch, "learning_rate": 0.01}
    args = TrainingArguments("out", auto_find_batch_size=True, save_strategy="no", **options)
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
    model.model.layers[0].mlp.register_forward_hook(lambda m, x, output: place("block", output))
    data = [{"input_ids": row, "labels": row} for row in torch.arange(96).view(16, 6) % 50]
    trainer = Trainer(model, args, train_dataset=data, compute_loss_func=loss)
    return [trainer.train().training_loss, trainer.state.train_batch_size]


places = ["block backward", "block backward cpu", "block forward", "loss backward", "loss forward"]
found = {"nowhere": train("nowhere", 2), **{where: train(where, 4) for where in places}}
Path(f"found-{torch.distributed.get_rank()}.json").write_text(json.dumps(found))
