"""Fine-tune a pretrained language model on a text, sharded over all ranks.

torchrun --nproc-per-node 2 --max-restarts 3 examples/finetune.py --text book.txt

After Ctrl-C or SIGTERM it saves and stops. The next run goes on from the last checkpoint.
"""

import argparse
import resource
import shutil
import sys
import time
import zlib
from pathlib import Path

import corpus
import torch
import torch.distributed as dist
import transformers
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import shardwise as sw

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
ON_GPU = ACCELERATOR is not None and ACCELERATOR.type != "mps"  # On a Mac, the ranks use the CPU.
HELD_OUT = 7
"""The most sequences to hold out. The number need not be a multiple of the ranks."""


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def read_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", metavar="FILE", help="default: Python's language reference")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=positive, default=50 if ON_GPU else 20)
    parser.add_argument("--batch", type=positive, default=2 if ON_GPU else 1, help="for each rank")
    parser.add_argument("--length", type=positive, default=192, help="tokens in a sequence")
    parser.add_argument("--out", type=Path, default="runs/demo", help="for checkpoints and model")
    parser.add_argument("--save-every", type=positive, default=10, metavar="STEPS")
    arguments = parser.parse_args()
    try:
        given = arguments.text is not None
        arguments.text = corpus.read_text(arguments.text) if given else corpus.language_reference()
    except ValueError as error:
        parser.error(f"--text: {error}.")
    return arguments


def load(name, text):
    """The sharded model, its tokenizer, the text's tokens, and a learning rate that suits it."""
    precision = "bf16" if ON_GPU else None  # Most CPUs are much slower in bf16 than in fp32.
    try:
        model = sw.from_pretrained(name, AutoModelForCausalLM, torch.float32, precision=precision)
    except OSError as error:
        if Path(name).exists():
            raise
        say(f"Could not download {name}: {str(error).splitlines()[0]}")
        say("Training a small model from a config instead, on the text's bytes.")
        sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4}
        config = LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes)
        model = sw.shard(AutoModelForCausalLM.from_config(config), precision=precision)
        return model, None, list(text.encode()), 2e-3
    tokenizer, tokens = None, [None]
    if dist.get_rank() == 0:
        tokenizer = AutoTokenizer.from_pretrained(name)
        tokens = [tokenizer(text, verbose=False).input_ids]
    dist.broadcast_object_list(tokens)
    return model, tokenizer, tokens[0], 5e-5


def split(tokens, length):
    """Return shuffled training sequences, and held-out ones."""
    count = len(tokens) // length
    if count < 2 or length < 2:
        sys.exit(
            f"The text has {len(tokens)} tokens, and needs two sequences of --length {length}, "
            "each of two tokens or more. Pass a longer text, or another --length."
        )
    sequences = torch.tensor(tokens[: count * length]).view(count, length)
    sequences = sequences[torch.randperm(count, generator=torch.Generator().manual_seed(0))]
    held = min(HELD_OUT, max(count // 5, 1))
    return sequences[held:], sequences[:held]


def held_out_loss(model, sequences):
    total = torch.zeros((), device=model.device)
    with sw.join(model.eval()), torch.no_grad():
        for tokens in sequences[dist.get_rank() :: dist.get_world_size(), None].to(model.device):
            total += model(input_ids=tokens, labels=tokens, use_cache=False).loss
    dist.all_reduce(total)
    return total.item() / len(sequences)


def train(model, optimizer, sequences, arguments, checkpoint):
    rank, ranks, batch = dist.get_rank(), dist.get_world_size(), arguments.batch
    run = sw.Checkpointer(checkpoint, model, optimizer, every=arguments.save_every, keep=1)
    model.train()
    steps, start = run.steps(arguments.steps), time.perf_counter()
    progress = tqdm(total=arguments.steps, disable=rank > 0)
    for done, step in enumerate(steps, 1):
        if done == 1 and step > 0:
            say(f"Resumed after step {step}")
            progress.n = step
        rows = (torch.arange(batch) + (step * ranks + rank) * batch) % len(sequences)
        tokens = sequences[rows].to(model.device)
        optimizer.zero_grad()
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        sw.clip_grad_norm_(model, 1.0)
        optimizer.step()
        speed = done * ranks * tokens.numel() / (time.perf_counter() - start)
        progress.set_postfix_str(f"loss {loss.item():.3f}, {speed:.0f} tokens/s", refresh=False)
        progress.update()
    progress.close()
    say(sw.stats(model))


def report_memory(model, optimizer):
    held = [*model.parameters(), *(e.grad for e in model.parameters() if e.grad is not None)]
    held += [each for state in optimizer.state.values() for each in state.values() if each.dim()]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    peak = torch.accelerator.max_memory_allocated() if ON_GPU else peak
    line = (
        f"rank {dist.get_rank()}: {sum(each.to_local().nbytes for each in held) >> 20} MiB of "
        f"weights, gradients and optimizer state, against {sum(e.nbytes for e in held) >> 20} MiB "
        f"unsharded; {'GPU' if ON_GPU else 'process'} peak {peak >> 20} MiB"
    )
    lines = [None] * dist.get_world_size()
    dist.all_gather_object(lines, line)
    say("\n".join(lines))


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def main():
    arguments = read_arguments()
    transformers.logging.set_verbosity_error()
    mesh = sw.mesh()
    torch.manual_seed(0)
    model, tokenizer, tokens, rate = load(arguments.model, arguments.text)
    sequences, held_out = split(tokens, arguments.length)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    # Only a run with the same model and text is resumed.
    run = zlib.crc32(repr((model.name_or_path, arguments.text, arguments.length)).encode())
    checkpoint = arguments.out / f"checkpoint-{run:08x}"

    ranks = f"{mesh.size()} {mesh.device_type} ranks"
    say(f"{model.num_parameters() / 1e6:.0f}M parameters on {ranks}, {len(tokens):,} tokens")
    before = held_out_loss(model, held_out)
    train(model, optimizer, sequences, arguments, checkpoint)
    say(f"held-out loss: {before:.3f} before, {held_out_loss(model, held_out):.3f} after")
    report_memory(model, optimizer)

    sw.export(arguments.out / "model", model)
    if dist.get_rank() == 0:
        shutil.rmtree(checkpoint, ignore_errors=True)
        if tokenizer is not None:
            tokenizer.save_pretrained(arguments.out / "model")
    say(f"The model is in {arguments.out / 'model'}, for transformers' from_pretrained.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
