"""What the training benchmarks train."""

from dataclasses import dataclass

import torch
import transformers

VOCABULARY = 8192


@dataclass(frozen=True)
class Workload:
    hidden: int = 768
    layers: int = 12
    tokens: int = 128
    """For each rank, in each microbatch."""
    ranks: int = 2
    tensor: int = 1
    """How many of the ranks split each layer by tensor parallelism."""
    microbatches: int = 1
    experts: int = 0
    lora: int = 0
    """The adapters' rank."""


WORKLOADS = {
    "small batch": Workload(),
    "large batch": Workload(tokens=1024),
    "many layers": Workload(hidden=64, layers=96, tokens=16),
    "LoRA": Workload(lora=16),
    "accumulation": Workload(microbatches=4),
    "experts": Workload(hidden=384, experts=8),
    "4 ranks": Workload(ranks=4),
    "2 x 2": Workload(ranks=4, tensor=2),
    "a tenth of the parameters": Workload(hidden=192),
}


def model_of(workload):
    heads = max(workload.hidden // 64, 3 if workload.hidden % 3 == 0 else 4)
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": workload.hidden,
        "intermediate_size": workload.hidden * 8 // 3,
        "num_hidden_layers": workload.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // (3 if heads % 3 == 0 else 2),
        "use_cache": False,
    }
    torch.manual_seed(0)
    if workload.experts:
        config = transformers.MixtralConfig(**sizes, num_local_experts=workload.experts)
        return transformers.MixtralForCausalLM(config)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    if workload.lora:
        import peft

        peft.inject_adapter_in_model(
            peft.LoraConfig(r=workload.lora, target_modules="all-linear"), model
        )
    return model


def batches_of(workload, data_rank, device):
    torch.manual_seed(1 + data_rank)
    return torch.randint(VOCABULARY, (workload.microbatches, 1, workload.tokens)).to(device)
