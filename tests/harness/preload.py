"""Imports that take seconds, made once for all ranks."""

import torch._inductor.compile_fx
import torch.distributed.tensor.parallel  # noqa: F401
from transformers import LlamaForCausalLM  # noqa: F401
from trl import DPOTrainer, SFTTrainer  # noqa: F401
