"""A mixture of experts under shardwise, FSDP2, and transformers' own expert parallelism.

The model is a Qwen3 mixture with 4 layers of 32 experts, in fp32, on 4 CPU ranks with 256 tokens
each. All contenders start from the same files. Bytes are those that Linux counts on the ranks'
sockets, and memory is the resident peak over what a rank had before it loaded the model.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import socket
import stat
import statistics
import struct
import sys
import tempfile
import time
from pathlib import Path

from launching import FREES_AT_ONCE, free_port

RANKS, TOKENS, VOCABULARY = 4, 256, 256
CONTENDERS = ("FSDP2", "transformers", "shardwise")
COLUMNS = {"wire": "wire MiB", "peak": "peak MiB", "seconds": "step s", "cpu": "CPU s"}
# Ranks are forked from a process that has imported these, so that they start at once.
PRELOADED = ["transformers.models.qwen3_moe.modeling_qwen3_moe", "torch.distributed.fsdp"]
_BYTES_RECEIVED = struct.Struct("128xQ")  # In Linux's tcp_info.


def publish(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_experts=32,
        moe_intermediate_size=256,
        num_experts_per_tok=2,
        use_cache=False,
    )
    transformers.logging.disable_progress_bar()
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder)


def sharded(contender, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers import Qwen3MoeForCausalLM
    from transformers.distributed import DistributedConfig

    import shardwise

    if contender == "shardwise":
        return shardwise.from_pretrained(folder, expert_parallel=RANKS)
    if contender == "transformers":
        config = DistributedConfig(fsdp_size=RANKS, ep_size=RANKS)
        return Qwen3MoeForCausalLM.from_pretrained(folder, distributed_config=config)
    model, mesh = Qwen3MoeForCausalLM.from_pretrained(folder), init_device_mesh("cpu", (RANKS,))
    for module in (model.model.embed_tokens, *model.model.layers, model.lm_head, model):
        fully_shard(module, mesh=mesh)
    return model


def bytes_received():
    total = 0
    for descriptor in (int(each.name) for each in Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):  # It is closed by now, or is not TCP.
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as own:
                    info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
                total += _BYTES_RECEIVED.unpack(info)[0]
    return total


def one_rank(rank, port, contender, steps, folder):
    import torch
    import torch.distributed as dist
    import transformers
    from machine import peak_bytes, reset_peak, timed_step

    import shardwise  # noqa: F401  So that every contender's baseline has it.

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_PORT=str(port))
    transformers.logging.disable_progress_bar()
    device, generator = torch.device("cpu"), torch.Generator().manual_seed(rank)
    dist.init_process_group("gloo")
    reset_peak(device)
    empty = peak_bytes(device)
    model = sharded(contender, folder).train()
    # A fused step takes parameters of only one mesh, so each mesh has a group.
    meshes = dict.fromkeys(each.device_mesh for each in model.parameters())
    groups = [{"params": [e for e in model.parameters() if e.device_mesh == m]} for m in meshes]
    optimizer = torch.optim.AdamW(groups, lr=1e-4, fused=True)

    def step():
        tokens = torch.randint(VOCABULARY, (1, TOKENS), generator=generator)
        return timed_step(model, optimizer, tokens)

    for _ in range(2):  # The optimizer's state and the order of collectives settle.
        step()
    reset_peak(device)
    before = bytes_received()
    seconds, cpu, losses = zip(*(step() for _ in range(steps)), strict=True)
    own = {
        "wire": (bytes_received() - before) / steps / 2**20,
        "peak": (peak_bytes(device) - empty) / 2**20,
        "seconds": statistics.median(seconds),
        "cpu": statistics.median(cpu),
        "loss": losses[-1],
    }
    Path(folder, f"{contender}-{rank}.result").write_text(json.dumps(own))
    dist.barrier()
    dist.destroy_process_group()


def run(context, function, arguments):
    processes = [context.Process(target=function, args=each) for each in arguments]
    try:
        for each in processes:
            each.start()
        while None in (codes := [each.exitcode for each in processes]) and not any(codes):
            time.sleep(0.1)
    finally:
        for each in filter(lambda each: each.is_alive(), processes):
            each.kill()
    if any(codes):
        sys.exit(f"{function.__name__}{arguments[0]} failed.")


def measure(context, contender, steps, folder):
    """The mean of the ranks' figures, and the highest of their peaks."""
    port = free_port()
    run(context, one_rank, [(rank, port, contender, steps, folder) for rank in range(RANKS)])
    ranks = [json.loads(each.read_text()) for each in Path(folder).glob(f"{contender}-*.result")]
    means = {key: statistics.mean(each[key] for each in ranks) for key in ranks[0]}
    return means | {"peak": max(each["peak"] for each in ranks)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=7, help="that are measured")
    steps = parser.parse_args().steps
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        WORLD_SIZE=str(RANKS),
        OMP_NUM_THREADS="1",
        CUDA_VISIBLE_DEVICES="",
        **FREES_AT_ONCE,
    )
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*PRELOADED, "shardwise"])
    with tempfile.TemporaryDirectory() as folder:
        run(context, publish, [(folder,)])
        figures = {each: measure(context, each, steps, folder) for each in CONTENDERS}
    base = figures["FSDP2"]
    print(f"For each of {RANKS} CPU ranks, in a step. Times are medians of {steps} steps.")
    titles = "".join(f"{each:>10}{'of FSDP2':>10}" for each in COLUMNS.values())
    print(f"{'':14}{titles}{'loss':>10}")
    for contender, own in figures.items():
        cells = "".join(f"{own[key]:10.2f}{own[key] / base[key]:10.3f}" for key in COLUMNS)
        print(f"{contender:14}{cells}{own['loss']:10.4f}")
    if not all(abs(each["loss"] - base["loss"]) <= 1e-3 for each in figures.values()):
        sys.exit("The losses disagree.")


if __name__ == "__main__":
    main()
