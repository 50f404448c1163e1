"""The changes that `import shardwise.hf` makes to transformers, for the whole process."""

from typing import Any

from transformers import TrainingArguments
from transformers.modeling_utils import PreTrainedModel

from shardwise._hooks import patches
from shardwise.hf import _arguments, _loading, _vllm

_model: Any = PreTrainedModel
_training_arguments: Any = TrainingArguments


def install() -> None:
    # FSDP's settings are read as shardwise reads them everywhere else.
    parse = _training_arguments._process_fsdp_args
    _training_arguments._process_fsdp_args = _arguments.around_process(parse)

    # With RAM-efficient loading, `from_pretrained` leaves the weights in their files.
    load, finish = _model._load_pretrained_model, _model._finalize_model_loading
    _model._load_pretrained_model = staticmethod(_loading.around_load(load))
    _model._finalize_model_loading = staticmethod(_loading.around_finish(finish))
    patches.for_new_submodules(_loading.on_wrapping)

    # If TRL is imported, its sync to vLLM reads full tensors.
    _vllm.install()
