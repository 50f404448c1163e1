"""Each contender, set up as its documentation advises. Each returns a function for one step.

All compute in bf16, sum gradients in fp32, and step fp32 weights with fused AdamW.
"""

import contextlib
import functools
from dataclasses import dataclass

import torch
import torch.distributed as dist

import shardwise

RATE = 1e-4


@dataclass(frozen=True)
class Options:
    replicate: int = 1
    tensor: int = 1
    recompute: bool = False
    compile: bool = False
    eight_bits: bool = False


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=RATE, fused=True)


def trainable(model):
    return [each for each in model.parameters() if each.requires_grad]


def stepping(model, optimizer, no_sync=contextlib.nullcontext):
    def step(batches):
        for number, tokens in enumerate(batches, 1):
            with no_sync() if number < len(batches) else contextlib.nullcontext():
                loss = model(input_ids=tokens, labels=tokens).loss
                (loss / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def with_frozen_in_bf16(model):
    """Frozen weights need no fp32 copy."""
    for each in model.parameters():
        if not each.requires_grad:
            each.data = each.data.bfloat16()
    return model


def with_shardwise(model, device, options):
    wire = torch.int8 if options.eight_bits else None
    shardwise.shard(
        with_frozen_in_bf16(model),
        mesh=shardwise.mesh(options.replicate, tensor=options.tensor),
        precision=shardwise.Precision(torch.bfloat16, torch.float32, gather_dtype=wire),
        tensor_plan="auto" if options.tensor > 1 else None,
        recompute=options.recompute,
        compile=options.compile,
    )
    return stepping(model, adamw(trainable(model)))


def with_fsdp2(model, device, options, *, only_layers=False):
    """With `only_layers`, the root has the embedding and the head, as in torch's tutorial."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    mesh, layers = shardwise.mesh(options.replicate, tensor=options.tensor), model.model.layers
    if options.tensor > 1:
        plan = {  # The model's own, which shardwise reads.
            "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
            "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
            "model.layers.*.self_attn.o_proj": RowwiseParallel(),
            "model.layers.*.mlp.[gu]*_proj": ColwiseParallel(),
            "model.layers.*.mlp.down_proj": RowwiseParallel(),
            "lm_head": ColwiseParallel(output_layouts=Replicate()),
        }
        parallelize_module(model, mesh["tensor"], plan)
    for index, layer in enumerate(layers):
        if options.compile:
            layer.compile()
        layers[index] = checkpoint_wrapper(layer) if options.recompute else layer
    data = mesh["replicate", "shard"] if options.replicate > 1 else mesh["shard"]
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    with_frozen_in_bf16(model)
    units = layers if only_layers else (model.model.embed_tokens, *layers, model.lm_head)
    for module in (*units, model):
        fully_shard(module, mesh=data, mp_policy=policy)
    # Torch cannot fuse a step over parameters on different meshes, as the norms are.
    meshes = dict.fromkeys(each.device_mesh for each in trainable(model))
    groups = [{"params": [p for p in trainable(model) if p.device_mesh == m]} for m in meshes]
    return stepping(model, adamw(groups))


def with_fsdp1(model, device, options):
    from torch.distributed import fsdp

    # Its units hold one dtype, so adapters get their own, as in PEFT's policy.
    def is_unit(module):
        is_adapter = is_mixed and type(module) is torch.nn.Linear and module.weight.requires_grad
        return is_adapter or module in units

    units = {model.model.embed_tokens, *model.model.layers, model.lm_head}
    is_mixed = len(trainable(model)) < len(list(model.parameters()))
    wrapped = fsdp.FullyShardedDataParallel(
        with_frozen_in_bf16(model),
        auto_wrap_policy=fsdp.wrap.CustomPolicy(is_unit),
        mixed_precision=fsdp.MixedPrecision(
            torch.bfloat16, torch.float32, cast_forward_inputs=is_mixed
        ),
        device_id=device,
    )
    return stepping(wrapped, adamw(trainable(wrapped)))


def with_zero3(model, device, options):
    import deepspeed

    hidden = model.config.hidden_size
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": True},
        "communication_data_type": "fp32",
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_optimization": {  # The sizes that transformers' "auto" gives.
            "stage": 3,
            "overlap_comm": True,
            "reduce_bucket_size": hidden**2,
            "stage3_prefetch_bucket_size": int(0.9 * hidden**2),
            "stage3_param_persistence_threshold": 10 * hidden,
        },
    }
    deepspeed.init_distributed(dist.get_backend())
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(trainable(model)), config=config)

    def step(batches):
        for number, tokens in enumerate(batches, 1):
            engine.set_gradient_accumulation_boundary(number == len(batches))
            loss = engine(input_ids=tokens, labels=tokens).loss
            engine.backward(loss / len(batches))
            engine.step()
        return loss

    return step


def with_ddp(model, device, options):
    wrapped = torch.nn.parallel.DistributedDataParallel(
        with_frozen_in_bf16(model).to(device), gradient_as_bucket_view=True
    )
    cast = torch.autocast(device.type, torch.bfloat16)(wrapped)
    return stepping(cast, adamw(trainable(model)), wrapped.no_sync)


class FloorOptimizer:
    """Steps an fp32 copy of one rank's rows, as a sharded optimizer would."""

    def __init__(self, model):
        self.weights = trainable(model)
        self.shards = [self.rows(each).float() for each in self.weights]
        for shard in self.shards:
            shard.grad = torch.zeros_like(shard)
        self.optimizer = adamw(self.shards)

    def rows(self, tensor):
        return tensor.detach().chunk(dist.get_world_size())[dist.get_rank()]

    def step(self):
        for weight, shard in zip(self.weights, self.shards, strict=True):
            shard.grad.copy_(self.rows(weight.grad))
        self.optimizer.step()
        for weight, shard in zip(self.weights, self.shards, strict=True):
            self.rows(weight).copy_(shard)

    def zero_grad(self):
        for weight in self.weights:
            weight.grad = None


def with_floor(model, device, options):
    for weight in model.to(device).parameters():
        weight.data = weight.data.bfloat16()
    return stepping(model, FloorOptimizer(model))


def with_wire(model, device, options):
    """No maths: only the bytes of two gathers and a reduce for each microbatch, all in bf16."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    numel = 2 * model.num_parameters() + model.num_parameters(only_trainable=True)
    whole, rest = divmod(numel // ranks * (ranks - 1), 1 << 21)
    outbox, inbox = torch.zeros(2, 1 << 21, dtype=torch.bfloat16, device=device)

    def step(batches):
        for size in [*[len(outbox)] * whole, rest] * len(batches):
            receive = dist.P2POp(dist.irecv, inbox[:size], (rank - 1) % ranks)
            send = dist.P2POp(dist.isend, outbox[:size], (rank + 1) % ranks)
            for work in dist.batch_isend_irecv([receive, send]):
                work.wait()
        return torch.zeros(())

    return step


PEERS = {
    "FSDP2": with_fsdp2,
    "FSDP2, by layer": functools.partial(with_fsdp2, only_layers=True),
    "FSDP1": with_fsdp1,
    "ZeRO-3": with_zero3,
    "shardwise, p2p": with_shardwise,
    "shardwise, collective": with_shardwise,
    "shardwise, all-to-all": with_shardwise,
    "DDP": with_ddp,
    "floor": with_floor,
    "wire": with_wire,
}
