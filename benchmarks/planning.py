"""The planned peak against the measured one, for shardwise and for torch's tracker on FSDP2.

On CPU the measure is resident memory, less what the process had after a step of the same model with
one layer. On a GPU it is the allocator's peak.
"""

import argparse
import ctypes
import gc
import multiprocessing
import os
import sys
import tempfile
import warnings

import diffusers
import torch
import torch.distributed as dist
import transformers
from machine import has_bf16_products, multiply_bf16_in_fp32, peak_bytes, reset_peak
from peers import adamw
from torch._subclasses import FakeTensorMode
from torch.distributed import fsdp
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardwise


def text(kind, batch, length, **sizes):
    def build(tiny):
        own = {**sizes, "num_hidden_layers": 1} if tiny else sizes
        tokens = torch.ones(batch, 8 if tiny else length, dtype=torch.long, device="cpu")
        return kind(kind.config_class(use_cache=False, **own)), {
            "input_ids": tokens,
            "labels": tokens,
        }

    return build


def llama(
    batch, length, hidden, layers, vocabulary=2048, kind=transformers.LlamaForCausalLM, **more
):
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "vocab_size": vocabulary}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    return text(kind, batch, length, intermediate_size=3 * hidden, **sizes, **heads, **more)


def vit(tiny):
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    config = transformers.ViTConfig(num_hidden_layers=1 if tiny else 8, **sizes)
    batch = 1 if tiny else 8
    inputs = {"pixel_values": torch.zeros(batch, 3, 224, 224), "labels": torch.zeros(batch).long()}
    return transformers.ViTForImageClassification(config), inputs


def diffusion(tiny):
    sizes = {"attention_head_dim": 64, "num_attention_heads": 8, "caption_projection_dim": 512}
    sizes |= {"joint_attention_dim": 512, "pooled_projection_dim": 256, "pos_embed_max_size": 32}
    model = diffusers.SD3Transformer2DModel(num_layers=2 if tiny else 10, sample_size=32, **sizes)
    shapes = {"hidden_states": (16, 32, 32), "encoder_hidden_states": (64, 512)}
    shapes |= {"pooled_projections": (256,), "timestep": ()}
    return model, {name: torch.ones(1, *shape) for name, shape in shapes.items()}


BF16 = {"precision": "bf16"}
TIED = {"tie_word_embeddings": True}
HYBRID = {**BF16, "mesh": (2, 2), "microbatches": 2}
SPLIT = {**BF16, "mesh": (1, 2, 2), "tensor_plan": "auto"}
GPT2 = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 6, "vocab_size": 8000}
T5 = {"num_hidden_layers": 4, "vocab_size": 8000, "decoder_start_token_id": 0}
MIXTRAL = {"kind": transformers.MixtralForCausalLM, "num_local_experts": 4}
CASES = {
    "Llama, weights dominate": (2, llama(1, 32, 768, 10), BF16),
    "Llama, activations dominate": (2, llama(4, 512, 256, 12), BF16),
    "Llama, large tied vocabulary": (2, llama(1, 512, 384, 4, 50000, **TIED), BF16),
    "Llama, recompute": (2, llama(4, 512, 512, 8), {**BF16, "recompute": True}),
    "Llama, fp32, not resharded": (3, llama(1, 128, 640, 10), {"reshard_after_forward": False}),
    "Llama, hybrid, 2 microbatches": (4, llama(1, 256, 512, 8), HYBRID),
    "Llama, tensor axis": (4, llama(2, 512, 512, 10), SPLIT),
    "Llama, fused loss": (2, llama(1, 2048, 256, 4, 32768), {**BF16, "fused_loss": True}),
    "Llama, offloaded inputs": (2, llama(4, 512, 512, 8), {**BF16, "recompute": "offload"}),
    "Llama, context axis": (4, llama(1, 4096, 256, 8), {**BF16, "mesh": (1, 1, 1, 4)}),
    "Mixtral": (2, llama(1, 256, 384, 6, **MIXTRAL), BF16),
    "GPT-2": (3, text(transformers.GPT2LMHeadModel, 2, 384, **GPT2), BF16),
    "T5": (2, text(transformers.T5ForConditionalGeneration, 2, 256, **T5), BF16),
    "ViT": (4, vit, BF16),
    "Diffusion transformer": (2, diffusion, BF16),
}  # fmt: skip


def step(model, optimizer, inputs, microbatches=1):
    for _ in range(microbatches):
        output = model(**inputs)
        loss = output.loss if "labels" in inputs else output.sample.float().square().mean()
        del output
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def blocks_of(model):
    lists = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    return list(max(lists, key=len))


def with_shardwise(model, device, mesh=None, microbatches=None, **options):
    return shardwise.shard(model, mesh=mesh and shardwise.mesh(*mesh), **options)


def with_fsdp2(model, device, precision, mesh=None):
    mesh = mesh or init_device_mesh(device.type, (dist.get_world_size(),))
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*blocks_of(model), model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def with_fsdp1(model, device, precision):
    return fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({type(blocks_of(model)[0])}),
        mixed_precision=fsdp.MixedPrecision(torch.bfloat16, torch.float32),
        device_id=device,
    )


def one_rank(rank, ranks, folder, name, shard, results):
    _, build, options = CASES[name]
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
    backend = "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    _kernels = None if has_bf16_products() else multiply_bf16_in_fp32()

    def prepared(tiny, shard):
        model, inputs = build(tiny)
        model = shard(model.train())
        return model, adamw(model.parameters()), {k: v.to(device) for k, v in inputs.items()}

    step(*prepared(True, lambda model: shard(model, device, **options)))
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    reset_peak(device)
    before = peak_bytes(device)
    job = prepared(False, lambda model: shard(model, device, **options))
    for number in range(3):
        if number == 2:
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
            reset_peak(device)
        step(*job, options.get("microbatches", 1))
    results.put(peak_bytes(device) - before)
    dist.barrier()


def in_processes(count, function):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    processes = [context.Process(target=function, args=(i, results)) for i in range(count)]
    for each in processes:
        each.start()
    for each in processes:
        each.join()
    if any(each.exitcode for each in processes):
        sys.exit("A process has failed.")
    return max(results.get() for _ in processes)


def measured(name, shard):
    ranks = min(CASES[name][0], torch.cuda.device_count() or 4)
    with tempfile.TemporaryDirectory() as folder:
        return in_processes(ranks, lambda i, out: one_rank(i, ranks, folder, name, shard, out))


def planned(name, _, results):
    ranks, build, options = CASES[name]
    with torch.device("meta"):
        model, inputs = build(False)
    ranks = min(ranks, torch.cuda.device_count() or 4)
    results.put(shardwise.plan(model, ranks=ranks, inputs=inputs, **options).peak_bytes)


def tracked(name, _, results):
    """As the tracker's documentation has it: fake tensors, on a fake process group."""
    ranks, build, options = CASES[name]
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    mesh = init_device_mesh(device.type, (ranks,))
    with FakeTensorMode(allow_non_fake_inputs=True) as fakes:
        model, inputs = build(False)
        inputs = {key: fakes.from_tensor(each).to(device) for key, each in inputs.items()}
        optimizer = adamw(with_fsdp2(model.train(), device, mesh=mesh, **options).parameters())
        step(model, optimizer, inputs)  # In a first step it counts DTensor's own fake tensors.
        tracker = FSDPMemTracker(model, optimizer)
        tracker.track_inputs(tuple(inputs.values()))
        with tracker:
            step(model, optimizer, inputs)
    results.put(max(each["Total"] for each in tracker.get_tracker_snapshot("peak").values()))


def compared(name, predict, shard):
    guess, truth = in_processes(1, lambda *given: predict(name, *given)), measured(name, shard)
    ranks = CASES[name][0]
    print(
        f"{name:32}{ranks:6}{guess / 2**20:12.0f}{truth / 2**20:12.0f}{guess / truth - 1:+8.1%}",
        flush=True,
    )
    return truth


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    parser.add_argument("--no-peers", action="store_true")
    settings = parser.parse_args()
    names = [name for name in CASES if settings.only.lower() in name.lower()]
    if torch.cuda.device_count():
        names = [
            name for name in names if "mesh" not in CASES[name][2] or torch.cuda.device_count() > 3
        ]
    print(f"{'shardwise.plan':32}{'ranks':>6}{'planned':>12}{'measured':>12}{'error':>8}")
    ours = {name: compared(name, planned, with_shardwise) for name in names}
    names = [n for n in names if n.startswith(("Llama", "Diffusion")) and CASES[n][2] == BF16]
    if names and not settings.no_peers:
        print("\nTorch's FSDPMemTracker, on FSDP2")
        theirs = {name: compared(name, tracked, with_fsdp2) for name in names}
        for name in (each for each in names if each.startswith("Diffusion")):
            peaks = {"shardwise": ours[name], "FSDP2": theirs[name]}
            peaks["FSDP1"] = measured(name, with_fsdp1)
            print(f"\n{name}, MiB:", ", ".join(f"{k} {v / 2**20:.0f}" for k, v in peaks.items()))


if __name__ == "__main__":
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:  # So that what is freed leaves the process.
        variables = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
        variables["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # So that the ranks can be forked.
        os.execve(sys.executable, [sys.executable, *sys.argv], variables)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    main()
