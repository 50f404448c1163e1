"""`generate` against one process, and a GRPO step against DDP. Run it under torchrun."""

import argparse
import copy
import statistics
import time

import torch
import torch.distributed as dist
import transformers
from machine import clock

import shardwise


def build(settings):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=8192,
        hidden_size=settings.hidden,
        intermediate_size=settings.hidden * 8 // 3,
        num_hidden_layers=settings.layers,
        num_attention_heads=8,
        num_key_value_heads=4,
    )
    return transformers.LlamaForCausalLM(config)


def generate(model, prompt, tokens, **options):
    length = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return model.eval().generate(prompt, pad_token_id=0, **length, **options)


def grpo_step(model, prompt, tokens):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    policy, start = getattr(model, "module", model), prompt.shape[1]

    def step():
        sequences = generate(policy, prompt, tokens, do_sample=True, num_return_sequences=4)
        answers = sequences[:, start:]
        rewards = (answers % 2).float().mean(1)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        logits = model.train()(sequences, use_cache=False).logits[:, start - 1 : -1]
        log_probs = logits.log_softmax(-1).gather(-1, answers[..., None]).mean((1, 2))
        (-advantages * log_probs).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def compare(title, runs, rounds, device):
    """The runs take turns, after a round to warm up. The first is the baseline."""
    times, busy = ({name: [] for name in runs} for _ in range(2))
    for _ in range(1 + rounds):
        for name, run in runs.items():
            dist.barrier()
            start, used = clock(device), time.process_time()
            run()
            dist.barrier()
            times[name].append(clock(device) - start)
            busy[name].append(time.process_time() - used)
    medians = {name: statistics.median(each[1:]) for name, each in times.items()}
    baseline = next(iter(medians.values()))
    for name, seconds in medians.items() if dist.get_rank() == 0 else ():
        cpu = f"CPU time {statistics.median(busy[name][1:]) * 1e3:.0f} ms"
        print(
            f"{title}, {name}: {seconds * 1e3:.0f} ms, {seconds / baseline:.2f} ({cpu})", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"hidden": 256, "layers": 12, "tokens": 64, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    settings = parser.parse_args()
    plain, tokens = build(settings), settings.tokens
    sharded = shardwise.shard(copy.deepcopy(plain))
    device = sharded.device
    plain.to(device)
    torch.manual_seed(dist.get_rank())
    prompt = torch.randint(3, 8192, (1, 16), device=device)
    runs = {
        "unsharded": lambda: generate(plain, prompt, tokens),
        "shardwise": lambda: generate(sharded, prompt, tokens),
    }
    compare("generate", runs, settings.rounds, device)
    models = {"DDP": torch.nn.parallel.DistributedDataParallel(plain), "shardwise": sharded}
    runs = {name: grpo_step(model, prompt, tokens) for name, model in models.items()}
    compare("GRPO step", runs, settings.rounds, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
