"""Imports that take seconds, made once for all ranks."""

import importlib.util

import torch._inductor.compile_fx
import torch.distributed.tensor.parallel  # noqa: F401
from transformers import LlamaForCausalLM  # noqa: F401

if importlib.util.find_spec("trl"):
    from trl import DPOTrainer, SFTTrainer  # noqa: F401
