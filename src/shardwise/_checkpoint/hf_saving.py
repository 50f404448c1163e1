"""What the `save_pretrained` of transformers, diffusers and PEFT would write.

No library is imported here unless the model is its own.
"""

import contextlib
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise import _hf_conventions, _quantized
from shardwise._checkpoint import diffusers_private, hf_private, parts
from shardwise._files import checks, deferred, durable, weight_files
from shardwise._files.deferred import Deferred
from shardwise._files.stored import Stored
from shardwise._quantized.saving import without_quantizer

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
_PACKAGE = "transformers."
_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")


def _is_a(model: nn.Module, module: str, name: str) -> bool:
    return isinstance(model, getattr(sys.modules.get(module), name, ()))


def is_transformers(model: nn.Module) -> bool:
    return _is_a(model, "transformers.modeling_utils", "PreTrainedModel")


def is_diffusers(model: nn.Module) -> bool:
    """Containers such as `MultiControlNetModel` have no config, and count as plain modules."""
    has_config = _is_a(model, "diffusers.configuration_utils", "ConfigMixin")
    return has_config and _is_a(model, "diffusers.models.modeling_utils", "ModelMixin")


def is_peft(model: nn.Module) -> bool:
    return _is_a(model, "peft.peft_model", "PeftModel")


def has_adapters(model: nn.Module) -> bool:
    return is_peft(model) or (is_transformers(model) and _hf_conventions.has_own_adapters(model))


def has_lora(model: nn.Module) -> bool:
    """Whether it is a diffusers model with adapters. A `peft_config` may outlive its layers."""
    layers = (_is_a(each, "peft.tuners.tuners_utils", "BaseTunerLayer") for each in model.modules())
    return is_diffusers(model) and bool(vars(model).get("peft_config")) and any(layers)


def check_scaling(model: Any, adapter: str, saved: dict[str, Any], label: str) -> None:
    """A LoRA's weights mean something else under other settings than the `saved` ones."""
    for key in _SCALING:
        own = getattr(model.peft_config[adapter], key, None)
        if key in saved and (saved[key] or None) != (own or None):
            raise checks.MismatchError(
                f"{label} has {key}={saved[key]!r:.80}, and the adapter {adapter!r} has "
                f"{own!r:.80}. Add the adapter as it was when saved."
            )


def as_deferred(tensors: dict[str, Stored]) -> dict[str, Any]:
    return {name: Deferred(each) for name, each in tensors.items()}


def kept_in_fp32(model: Any, dtype: Any, names: Iterable[str]) -> set[str]:
    """Return those of `names` that the model's library keeps in fp32 when it loads in `dtype`."""
    pattern = (diffusers_private if is_diffusers(model) else hf_private).kept_in_fp32(model, dtype)
    return {name for name in names if pattern and re.search(pattern, name)}


def as_published(
    model: Any, tensors: dict[str, Stored], dtype: Any, buffers: set[str]
) -> dict[str, Stored]:
    """Drop tied copies, cast, and convert to the names and layout of the model's original files."""
    dropped = hf_private.not_saved(model, {name: id(each) for name, each in tensors.items()})
    tensors = {name: each for name, each in tensors.items() if name not in dropped}
    kept = buffers | kept_in_fp32(model, dtype, tensors)
    return reverted(model, weight_files.as_dtype(tensors, dtype, kept))


def reverted(model: Any, tensors: dict[str, Stored]) -> dict[str, Stored]:
    with torch.no_grad():
        converted = hf_private.revert_conversions(model, as_deferred(tensors))
    return {name: deferred.stored_of(each) for name, each in converted.items()}


def _with_dtype(config: Any, dtype: torch.dtype) -> Any:
    """Return a config's JSON with `dtype` set in it and in its sub-configs."""
    if not isinstance(config, dict):
        return config
    name = checks.dtype_name(dtype)
    keys = ("dtype", "torch_dtype")
    return {k: name if k in keys and v else _with_dtype(v, dtype) for k, v in config.items()}


def diffusers_config(model: Any) -> dict[str, Any]:
    config = json.loads(model.to_json_string())
    config["_class_name"] = config["_class_name"].removeprefix("FSDP")  # From `fully_shard`.
    return config


def write_config(path: Path, config: Any, dtype: torch.dtype | None) -> None:
    config = _with_dtype(config, dtype) if dtype else config
    durable.write(path, [(json.dumps(config, indent=2, sort_keys=True) + "\n").encode()])


@contextlib.contextmanager
def _saving(model: Any) -> Iterator[None]:
    """Let a transformers model's `save_pretrained` run here, and undo its edits to the config."""
    before = dict(vars(model.config))
    try:
        with hf_private.saving_here(model), without_quantizer(model):
            yield
    finally:
        vars(model.config).update(before)


def write_configs(folder: Path, model: Any, dtype: torch.dtype | None) -> None:
    with durable.naming(folder / CONFIG), hf_private.quiet(), _saving(model):
        type(model).save_pretrained(model, folder, state_dict={})
    if dtype is not None:
        write_config(folder / CONFIG, json.loads((folder / CONFIG).read_bytes()), dtype)


def write_adapters(
    folder: Path, model: Any, tensors: dict[str, Stored], dtype: Any, *, one_file: bool
) -> None:
    """Read the adapters' full tensors, which are small, and let `save_pretrained` write them."""
    from peft import get_peft_model_state_dict

    if one_file:
        raise ValueError("An adapter is exported with its config. Pass a folder, not a file.")
    state, needed = as_deferred(tensors), set[int]()
    for adapter in model.peft_config:
        for each in get_peft_model_state_dict(model, dict(state), adapter).values():
            needed.update(map(id, deferred.origins_of(deferred.stored_of(each))))
    tensors = {name: each for name, each in tensors.items() if id(each) in needed}
    for name, stored in weight_files.as_dtype(tensors, dtype, parts.buffer_names(model)).items():
        state[name] = stored.get()
    with _saving(model) if is_transformers(model) else contextlib.nullcontext():
        # PEFT adds to a model card that exists.
        card = folder.parent / "README.md"
        if is_peft(model) and card.is_file():
            (folder / card.name).write_bytes(card.read_bytes())
        type(model).save_pretrained(model, str(folder), state_dict=state)


def describe(model: Any) -> dict[str, Any] | None:
    """Return what the `shardwise export` command needs to turn a checkpoint into a model folder."""
    if (
        not (is_transformers(model) or is_diffusers(model))
        or has_adapters(model)
        or has_lora(model)
        or _quantized.has_quantized(model)
    ):
        return None
    try:
        files = {CONFIG: diffusers_config(model)} if is_diffusers(model) else _configs_of(model)
    except (TypeError, AttributeError):  # A config that is no JSON must not cost a checkpoint.
        return None
    identities = {name: id(each) for name, each in model.state_dict(keep_vars=True).items()}
    kept = {
        checks.dtype_name(dtype): sorted(kept_in_fp32(model, dtype, identities))
        for dtype in (torch.float16, torch.bfloat16)
    }
    described: dict[str, Any] = {
        "files": files,
        "not_saved": [],
        "kept_in_fp32": kept,
        "converts": False,
    }
    if is_diffusers(model):
        return described
    return described | {
        "not_saved": sorted(hf_private.not_saved(model, identities)),
        "converts": hf_private.converts(model),
        "base": next(e.__name__ for e in type(model).__mro__ if e.__module__.startswith(_PACKAGE)),
    }


def _configs_of(model: Any) -> dict[str, Any]:
    config = json.loads(model.config.to_json_string())
    config |= {"architectures": [type(model).__name__], "dtype": checks.dtype_name(model.dtype)}
    if not model.can_generate():
        return {CONFIG: config}
    generation = json.loads(model.generation_config.to_json_string(ignore_metadata=False))
    return {CONFIG: config, GENERATION_CONFIG: generation}
