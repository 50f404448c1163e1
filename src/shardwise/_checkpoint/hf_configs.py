"""Reading a published model's configs, and choosing its class and its weight files."""

import contextlib
import copy
import inspect
import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from shardwise._checkpoint import diffusers_loading, hf_private, hf_quantized
from shardwise._checkpoint.hf_options import HfOptions
from shardwise._checkpoint.hf_saving import CONFIG, GENERATION_CONFIG
from shardwise._files import checks, dcp, sources
from shardwise._files.checks import BadFileError
from shardwise._files.folder import Folder
from shardwise._files.sources import Source
from shardwise._quantized import packing

_ADAPTER_CONFIG = "adapter_config.json"


@dataclass
class Published:
    """The class, configs and weights that a model's folder holds."""

    kind: Any
    config: Any
    """For diffusers, a dict."""
    source: Source
    keywords: dict[str, Any]
    """The user's keywords that are left for the class."""
    generation: Any = None
    is_own_class: bool = True
    """Whether the weights were saved from this class, or from one that it extends."""


def _is_diffusers(options: HfOptions, raw: dict[str, Any]) -> bool:
    if options.kind is not None:
        return diffusers_loading.is_model_class(options.kind)
    return diffusers_loading.is_config(raw)


def files_for(options: HfOptions, raw: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The possible names of the weights, best first, and the other files that matter."""
    if _is_diffusers(options, raw):
        return sources.usual_names(sources.DIFFUSERS, options.variant, options.use_safetensors), []
    names = sources.usual_names(sources.TRANSFORMERS, options.variant, options.use_safetensors)
    named, further = hf_private.files_named_by(options.config or raw)
    if named and not options.variant and options.use_safetensors is not False:
        names = [checks.inside(named)]
    return names, [GENERATION_CONFIG, _ADAPTER_CONFIG, *further]


def read_folder(folder: Folder, options: HfOptions, code: dict[str, Any] | None) -> Published:
    """`code` says where to find the model's own code, if the user trusts it."""
    label, kind, config = folder.label(CONFIG), options.kind, copy.deepcopy(options.config)
    if config is None and not folder.has(CONFIG):
        raise FileNotFoundError(f"{label} is missing. {_instead(folder)}")
    files = {e: folder.read_json(e) for e in (CONFIG, GENERATION_CONFIG) if folder.has(e)}
    raw = files.get(CONFIG, {})
    code = code if "auto_map" in raw or hasattr(config, "auto_map") else None
    if _is_diffusers(options, raw):
        _refuse_quantized(folder, raw.get("quantization_config"))
        kind = kind or diffusers_loading.class_of(raw, label, code)
        return Published(kind, raw, _open_weights(folder, options, raw), options.for_diffusers())

    keywords = options.settings
    if config is None:
        config, keywords = read_configs(files, label, kind, options.settings, code)
    hf_quantized.check_config(getattr(config, "quantization_config", None), str(folder.path))
    if folder.has(_ADAPTER_CONFIG):
        raise ValueError(
            f"{folder.path} has an adapter beside its weights, which transformers would put on "
            "top. Move the adapter to a folder of its own, and use PeftModel.from_pretrained."
        )
    source, saved_from = _open_weights(folder, options, raw), config.architectures or ()
    # As in transformers, a concrete class passes its settings on to the generation config.
    is_concrete = kind is not None and issubclass(kind, nn.Module)
    generation = options.generation_config or _read_generation(
        files, config, options.settings if is_concrete else {}
    )
    kind, config = concrete(kind, config, label, code)
    _check_keywords(kind, config, keywords)
    config.dtype = config.dtype or source.metadata.get("dtype")
    is_own_class = any(each.__name__ in saved_from for each in kind.__mro__)
    return Published(kind, config, source, keywords | options.loading, generation, is_own_class)


def _instead(folder: Folder) -> str:
    if folder.has(dcp.METADATA):
        return "This is a checkpoint: use shardwise.load, or convert it with `shardwise export`."
    if folder.has(_ADAPTER_CONFIG):
        return "This is an adapter: load its base model, then use PeftModel.from_pretrained."
    if folder.has("model_index.json"):
        models = ", ".join(sorted(each.parent.name for each in folder.path.glob(f"*/{CONFIG}")))
        return f"This is a pipeline: pass one of its models as subfolder ({models})."
    return "Pass a transformers or diffusers model's folder. For other weights, use shardwise.load."


def _refuse_quantized(folder: Folder, quantization: Any) -> None:
    if quantization:
        raise ValueError(
            f"{folder.path} is quantized with {packing.method_of(quantization)}. Load it with "
            "diffusers and pass it to shardwise.shard, or use its unquantized weights."
        )


def _open_weights(folder: Folder, options: HfOptions, raw: dict[str, Any]) -> Source:
    with checks.parsing(folder.label(CONFIG)):
        candidates, further = files_for(options, raw)
    names = [name for name in [next(filter(folder.has, candidates), None)] if name]
    if not options.variant and options.use_safetensors is not False:
        names = sources.distributed_files(folder) or names
    variants = [] if names else sources.variants_in(folder)
    if not names and not (variants or options.variant) and len(candidates) > 1:
        names = sources.other_files(folder)
        names = [e for e in names if options.use_safetensors in (None, ".safetensors" in e)]
    if not names:
        cure = f"Its variants are: {', '.join(variants) or 'none'}."
        raise FileNotFoundError(
            f"{folder.path} has no {' or '.join(candidates)}. Check variant and use_safetensors. "
            + cure
        )
    further = [e for e in further if e not in (GENERATION_CONFIG, *names) and folder.has(e)]
    source = sources.open_files(folder, [*names, *further])
    index = folder.read_json(names[0]) if sources.is_index(names[0]) else {}
    with checks.parsing(folder.label(names[0])):
        source.metadata = dict(index.get("metadata") or {})
    return source


def _check_keywords(kind: Any, config: Any, keywords: dict[str, Any]) -> None:
    """A constructor's `**kwargs` would swallow a misspelt one."""
    bases = [each for each in kind.__mro__ if issubclass(each, nn.Module)]
    known = {name for each in bases for name in inspect.signature(each.__init__).parameters}
    if unknown := sorted(keywords.keys() - known):
        raise ValueError(
            f"from_pretrained() has no option {unknown[0]!r}: it is neither one of shard()'s, "
            f"nor of {kind.__name__}(), nor a setting of {type(config).__name__}. Check its "
            "spelling. If you pass a config, put the settings in that."
        )


@contextlib.contextmanager
def _on_disk(files: dict[str, Any]) -> Iterator[str]:
    """Put the configs in a temporary folder, since this rank may not have the files."""
    with tempfile.TemporaryDirectory() as folder:
        for name, value in files.items():
            Path(folder, name).write_text(json.dumps(value))
        yield folder


def read_configs(
    files: dict[str, Any], label: str, kind: Any, settings: dict[str, Any], code: Any
) -> tuple[Any, dict[str, Any]]:
    """Return the model's config, and those of the `settings` that it has no place for."""
    with _on_disk(files) as folder:
        where = code or {"pretrained_model_name_or_path": folder}
        try:
            return read_config(where, kind, settings, trusts=bool(code))
        except Exception as error:
            # On one line, since the command escapes line breaks.
            text = re.sub(r"\s*\n\s*", " ", str(error)).replace(folder, str(Path(label).parent))
            raise BadFileError(f"transformers cannot use {label}: {text}") from error


def read_config(
    where: dict[str, Any], kind: Any, settings: dict[str, Any], *, trusts: bool
) -> tuple[Any, dict[str, Any]]:
    from transformers import AutoConfig

    reader: Any = getattr(kind, "config_class", None) or AutoConfig
    options = {"trust_remote_code": trusts} if reader is AutoConfig else {}
    config, unused = reader.from_pretrained(
        **where, **options, **settings, return_unused_kwargs=True
    )
    return config, {key: value for key, value in settings.items() if key in unused}


def _read_generation(files: dict[str, Any], config: Any, settings: dict[str, Any]) -> Any:
    from transformers import GenerationConfig

    with _on_disk(files) as folder:
        if GENERATION_CONFIG in files:
            return GenerationConfig.from_pretrained(folder, **settings)
    # Older models keep those settings in their config.
    return GenerationConfig.from_model_config(dict(files.get(CONFIG, {})) or config)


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
    return hf_private.with_generation(kind)
