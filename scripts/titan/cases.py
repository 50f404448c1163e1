"""What is compared: a model, and the degrees of torchtitan's parallelisms on four ranks."""

RANKS = 4
STEPS = 4
SAVED_AT = 2

_HYBRID = {"data_parallel_replicate_degree": 2}
_TENSOR = {"tensor_parallel_degree": 2}
_EXPERT = {"expert_parallel_degree": 2}

CASES = {
    "llama": ("llama", {}),
    "llama-hybrid": ("llama", _HYBRID),
    "llama-tensor": ("llama", _TENSOR),
    "llama-bf16": ("llama-bf16", _TENSOR),
    "moe": ("moe", {}),
    "moe-hybrid": ("moe", _HYBRID),
    "moe-tensor": ("moe", _TENSOR),
    "moe-expert": ("moe", _EXPERT),
    "moe-expert-hybrid": ("moe", _EXPERT | _HYBRID),
    "moe-expert-tensor": ("moe", _EXPERT | _TENSOR),
}
