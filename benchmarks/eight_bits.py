"""The loss with 8-bit weights on the wire, beside the exact one. Run this under torchrun.

A small Llama learns the bytes of Python's own reference manual, twice from the same start.
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers
from machine import has_bf16_products, multiply_bf16_in_fp32

import shardwise as sw

TOKENS, ROWS = 64, 4


def losses(gather_dtype, steps):
    text = torch.tensor(list("".join(topics.values()).encode()))
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(**sizes, vocab_size=256, num_attention_heads=4)
    torch.manual_seed(0)
    precision = sw.Precision(torch.bfloat16, torch.float32, gather_dtype=gather_dtype)
    model = sw.shard(transformers.LlamaForCausalLM(config), precision=precision)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(steps):
        places = torch.randint(len(text) - TOKENS, (ROWS, 1)) + torch.arange(TOKENS)
        tokens = text[places].to(model.device)
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        yield total.item() / dist.get_world_size()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--json", type=Path, help="write the curves to this file, for chart.py")
    settings = parser.parse_args()
    _kernels = None if has_bf16_products() else multiply_bf16_in_fp32()
    dtypes = {"exact": None, "8 bits": torch.int8}
    curves = {name: list(losses(dtype, settings.steps)) for name, dtype in dtypes.items()}
    if dist.get_rank() == 0:
        for name, curve in curves.items():
            last = curve[-50:]
            print(f"{name}: from {curve[0]:.4f} to {sum(last) / len(last):.4f} in the last steps")
        if settings.json:
            settings.json.parent.mkdir(parents=True, exist_ok=True)
            settings.json.write_text(json.dumps(curves))


if __name__ == "__main__":
    main()
