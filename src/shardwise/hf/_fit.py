"""Checking that the installed transformers and accelerate have the private parts that we use."""

import importlib.util
import inspect
from importlib import metadata

_NEEDED: dict[str, dict[str, tuple[str, ...]]] = {
    "accelerate:Accelerator": {
        "__init__": ("cpu", "fsdp_plugin", "parallelism_config", "dynamo_plugin"),
        "prepare_model": ("model", "device_placement", "evaluation_mode"),
        "prepare_optimizer": ("optimizer", "device_placement"),
        "_prepare_tp": (),
    },
    "accelerate.state:AcceleratorState": {"_reset_state": ("reset_partial_state",)},
    "transformers:TrainingArguments": {"_process_fsdp_args": ()},
    "transformers:PreTrainedModel": {
        "_load_pretrained_model": ("model", "state_dict", "checkpoint_files", "load_config"),
        "_finalize_model_loading": ("model",),
    },
    "transformers:Trainer": {
        "create_accelerator_and_postprocess": (),
        "_move_model_to_device": ("model", "device"),
        "_wrap_model": ("model", "training"),
        "save_model": ("output_dir", "_internal_call"),
        "_save": ("output_dir", "state_dict"),
        "_save_checkpoint": ("model", "trial"),
        "_save_optimizer_and_scheduler": ("output_dir",),
        "_save_rng_state": ("output_dir",),
        "_load_from_checkpoint": ("resume_from_checkpoint", "model"),
        "_load_optimizer_and_scheduler": ("checkpoint",),
        "_load_best_model": (),
    },
}
"""For each class, the methods and their parameters that shardwise.hf relies on."""
_TESTED = {"transformers": "5.6 and 5.27", "accelerate": "1.11 and 1.16"}


def check() -> None:
    for name in _TESTED:
        if importlib.util.find_spec(name) is None:
            raise ImportError(f"shardwise.hf needs {name}. Install shardwise[hf].")
    for place, methods in _NEEDED.items():
        module, name = place.split(":")
        owner = getattr(importlib.import_module(module), name, None)
        for method, wanted in methods.items():
            function = getattr(owner, method, None)
            if not callable(function):
                raise _misfit(module, f"has no {name}.{method}")
            if absent := set(wanted) - inspect.signature(function).parameters.keys():
                raise _misfit(module, f"has no argument {min(absent)} in {name}.{method}")


def _misfit(module: str, problem: str) -> ImportError:
    package = module.partition(".")[0]
    return ImportError(
        f"{package} {metadata.version(package)} {problem}, which shardwise.hf needs. It has been "
        f"tested with {package} {_TESTED[package]}: install one of those, or a newer shardwise."
    )
