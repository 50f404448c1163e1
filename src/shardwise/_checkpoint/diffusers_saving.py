"""The files of a diffusers model: its config, and LoRA as its pipelines save and load it."""

import json
from pathlib import Path
from typing import Any

from shardwise._checkpoint import hf_saving, parts
from shardwise._files import checks, deferred, durable, sources, weight_files
from shardwise._files.sources import Source
from shardwise._files.stored import Stored

LORA_METADATA = "lora_adapter_metadata"
"""The key in a safetensors header that holds the `LoraConfig`, and so alpha."""


def _prefix(model: Any) -> str:
    """The model's name in a pipeline, which starts each key of a LoRA file."""
    return (
        "unet." if any("UNet" in each.__name__ for each in type(model).__mro__) else "transformer."
    )


def write_lora(
    folder: Path, model: Any, tensors: dict[str, Stored], dtype: Any, *, one_file: bool
) -> None:
    """Write a lone adapter or "default" at the top, and each other in a folder of its name."""
    from peft import get_peft_model_state_dict

    configs, prefix = model.peft_config, _prefix(model)
    if one_file and len(configs) > 1:
        raise ValueError(f"The model has {len(configs)} adapters. Pass a folder, not a file.")
    left_out = {parts.plain_name(k) for k, each in model.named_parameters() if each.requires_grad}
    for adapter, config in configs.items():
        if config.peft_type != "LORA":
            raise ValueError(
                f"The adapter {adapter!r} is not LoRA, which is all that export() writes for "
                "diffusers. Use shardwise.save."
            )
        state = hf_saving.as_deferred(tensors)
        saved = get_peft_model_state_dict(model, state, adapter, save_embedding_layers=False)
        found = {prefix + name: deferred.stored_of(each) for name, each in saved.items()}
        used = {id(leaf) for each in found.values() for leaf in deferred.origins_of(each)}
        left_out -= {name for name, each in tensors.items() if id(each) in used}
        buffers = {id(tensors[name]) for name in parts.buffer_names(model)}
        kept = {name for name, each in found.items() if id(each) in buffers}
        kept |= hf_saving.kept_in_fp32(model, dtype, found)
        settings = {prefix + key: value for key, value in config.to_dict().items()}
        metadata = {LORA_METADATA: json.dumps(settings, indent=2, sort_keys=True, default=sorted)}
        place = folder if len(configs) == 1 or adapter == "default" else folder / adapter
        durable.make_folder(place)
        found = weight_files.as_dtype(found, dtype, kept)
        weight_files.write(place, sources.LORA, found, one_file=True, metadata=metadata)
    if left_out:
        raise ValueError(
            f"{checks.some(sorted(left_out))} can train, and a LoRA file would leave that out. "
            "Use shardwise.save, or freeze it to export the adapter alone."
        )


def lora_in(model: Any, adapter: str, tensors: dict[str, Any], source: Source) -> dict[str, Any]:
    """Return a LoRA file's tensors without their prefix, if the model scales them as it says."""
    prefix = _prefix(model)
    with checks.parsing(source.label):
        saved = json.loads(source.metadata.get(LORA_METADATA, "{}"))
        saved = {key.removeprefix(prefix): value for key, value in saved.items()}
    hf_saving.check_scaling(model, adapter, saved, source.label)
    return {name.removeprefix(prefix): each for name, each in tensors.items()}
