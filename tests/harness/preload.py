"""Imports that take seconds, made once for all ranks."""

from transformers import LlamaForCausalLM  # noqa: F401
