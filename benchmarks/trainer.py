"""A step in shardwise.hf.Trainer, against the same step in a plain loop. Run it under torchrun."""

import argparse
import itertools
import statistics
import tempfile

import torch
import transformers
from machine import clock, has_bf16_products, multiply_bf16_in_fp32
from peers import adamw

import shardwise
from shardwise.hf import Trainer

WARM_UP_STEPS = 2


def build(settings):
    config = transformers.LlamaConfig(
        vocab_size=8192,
        hidden_size=settings.hidden,
        intermediate_size=settings.hidden * 8 // 3,
        num_hidden_layers=settings.layers,
        num_attention_heads=12,
        num_key_value_heads=4,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def in_a_loop(settings, rows, args):
    model = shardwise.shard(build(settings), precision="bf16")
    optimizer, times = adamw(model.parameters()), []
    for row in rows[: args.max_steps, None].to(args.device):
        model(input_ids=row, labels=row).loss.backward()
        shardwise.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(clock(args.device))
    return times


def in_trainer(settings, rows, args):
    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            times.append(clock(args.device))

    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(build(settings), args, train_dataset=data, callbacks=[Clock()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return times


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {
        "hidden": 768,
        "layers": 12,
        "tokens": 128,
        "steps": 5,
        "rounds": 3,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    settings = parser.parse_args()
    args = transformers.TrainingArguments(
        folder,
        max_steps=WARM_UP_STEPS + settings.steps,
        per_device_train_batch_size=1,
        optim="adamw_torch_fused",
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        disable_tqdm=True,
    )
    _kernels = None if has_bf16_products() else multiply_bf16_in_fp32()
    rows = torch.randint(8192, (args.max_steps * args.world_size, settings.tokens))
    steps = {in_a_loop: [], in_trainer: []}
    for _, (run, seconds) in itertools.product(range(settings.rounds), steps.items()):
        times = run(settings, rows, args)[WARM_UP_STEPS - 1 :]
        seconds += [later - earlier for earlier, later in itertools.pairwise(times)]
    for name, pick in {"best": min, "median": statistics.median}.items():
        loop, trainer = (pick(each) * 1e3 for each in steps.values())
        if args.process_index == 0:
            print(
                f"{name} step: loop {loop:.0f} ms, Trainer {trainer:.0f} ms, {trainer / loop:.2f}"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
