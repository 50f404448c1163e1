"""Reading a transformers model's config, and choosing its class."""

import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from shardwise._checkpoint import hf_private
from shardwise._checkpoint.hf_saving import CONFIG, GENERATION_CONFIG
from shardwise._files import checks, dcp, sources
from shardwise._files.checks import BadFileError
from shardwise._files.folder import Folder
from shardwise._files.sources import Source

LOADING_OPTIONS = ("attn_implementation", "experts_implementation", "key_mapping")


@dataclass
class Published:
    """The class, configs and weights that a model's folder holds."""

    kind: Any
    config: Any
    generation: Any
    source: Source
    is_own_class: bool
    """Whether the weights were saved from this class, or from one that it extends."""


def read_folder(
    folder: Folder, kind: Any, settings: dict[str, Any], code: dict[str, Any] | None
) -> Published:
    """`code` says where to find the model's own code, if the user trusts it."""
    if not folder.has(CONFIG):
        raise FileNotFoundError(f"{folder.label(CONFIG)} is missing. {_instead(folder)}")
    files = {
        name: folder.read_json(name) for name in (CONFIG, GENERATION_CONFIG) if folder.has(name)
    }
    code = code if "auto_map" in files[CONFIG] else None
    config, generation = read_configs(files, folder.label(CONFIG), kind, settings, code)
    if getattr(config, "quantization_config", None):
        raise ValueError(
            f"{folder.path} is quantized, and quantized weights cannot be sharded. "
            "Use the model's unquantized weights."
        )
    named, further = hf_private.files_named_by(files[CONFIG])
    with checks.parsing(folder.label(CONFIG)):
        names = [checks.inside(named)] if named else sources.find_weights(folder)
    source = sources.open_files(folder, [*names, *(e for e in further if folder.has(e))])
    saved_from = config.architectures or ()
    kind, config = concrete(kind, config, folder.label(CONFIG), code)
    is_own_class = any(each.__name__ in saved_from for each in kind.__mro__)
    return Published(kind, config, generation, source, is_own_class)


def _instead(folder: Folder) -> str:
    if folder.has(dcp.METADATA):
        return "This is a checkpoint: use shardwise.load, or convert it with `shardwise export`."
    if folder.has("adapter_config.json"):
        return "This is an adapter: load its base model, then use PeftModel.from_pretrained."
    return "Pass a transformers model's folder. For other weights, use shardwise.load."


def read_configs(
    files: dict[str, Any], label: str, kind: Any, settings: dict[str, Any], code: Any
) -> tuple[Any, Any]:
    """Parse the configs from a temporary folder, since this rank may not have the files on disk."""
    from transformers import AutoConfig, GenerationConfig

    with tempfile.TemporaryDirectory() as folder:
        for name, value in files.items():
            Path(folder, name).write_text(json.dumps(value))
        reader: Any = getattr(kind, "config_class", None) or AutoConfig
        options = {"trust_remote_code": bool(code)} if reader is AutoConfig else {}
        where = {"pretrained_model_name_or_path": folder, **(code or {})}
        try:
            config, unused = reader.from_pretrained(
                **where, **options, **settings, return_unused_kwargs=True
            )
        except Exception as error:
            # On one line, since the command escapes line breaks.
            text = re.sub(r"\s*\n\s*", " ", str(error)).replace(folder, str(Path(label).parent))
            raise BadFileError(f"transformers cannot use {label}: {text}") from error
        if unknown := sorted(settings.keys() & unused.keys()):
            raise ValueError(
                f"from_pretrained() has no option {unknown[0]!r}: it is neither one of shard()'s "
                f"nor a setting of {type(config).__name__}. Check its spelling."
            )
        if GENERATION_CONFIG in files:
            return config, GenerationConfig.from_pretrained(folder)
        # Older models keep those settings in their config.
        return config, GenerationConfig.from_pretrained(folder, CONFIG, _from_model_config=True)


def concrete(kind: Any, config: Any, label: str, code: Any = None) -> tuple[Any, Any]:
    """Return the class to build and its config. `kind` is an `Auto` class, a model's or `None`."""
    kind = kind or _named_class(config, label, code)
    if issubclass(kind, nn.Module):
        return kind, config
    if code and (reference := getattr(config, "auto_map", {}).get(kind.__name__)):
        return _own_code(reference, kind.__name__, code), config
    return hf_private.chosen_by(kind, config)


def _named_class(config: Any, label: str, code: Any) -> Any:
    import transformers

    names = config.architectures or []
    if not isinstance(names, list) or not all(isinstance(each, str) for each in names):
        raise BadFileError(f'"architectures" in {label} is not a list of the names of classes.')
    for auto, reference in getattr(config, "auto_map", {}).items() if code else ():
        if isinstance(reference, str) and reference.rpartition(".")[2] in names:
            return _own_code(reference, auto, code)
    for name in names:
        kind = getattr(transformers, name, None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    if not names or any("LMHead" in name or "CausalLM" in name for name in names):
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        if not names:
            return transformers.AutoModel
    raise ValueError(
        f"{label} names the class {names[0]}, which transformers {transformers.__version__} does "
        "not have. Pass model_class, such as AutoModelForCausalLM."
    )


def _own_code(reference: str, auto: str, code: Any) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    kind: Any = get_class_from_dynamic_module(reference, **code)
    kind.register_for_auto_class(auto)
    return kind
