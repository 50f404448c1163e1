"""`shardwise export`: convert a checkpoint to safetensors in one process."""

import argparse
import contextlib
import json
import re
import sys
from typing import Any

import torch

from shardwise import _text as text
from shardwise._checkpoint import diffusers_loading, hf_configs, hf_saving, parts
from shardwise._checkpoint.diffusers_saving import LORA_METADATA
from shardwise._checkpoint.hf_saving import CONFIG, GENERATION_CONFIG
from shardwise._checkpoint.restore import matched_names
from shardwise._files import checks, distributed_safetensors, rereading, sources, weight_files
from shardwise._files.folder import Folder
from shardwise._files.sources import Source
from shardwise._files.storage import Location, read_path
from shardwise._files.store_folder import open_folder
from shardwise._files.stored import Stored

_PARAMETER = re.compile(r"(^|\.)(in_proj_)?(weight|bias)(_[a-z0-9_]+)?$")
"""The names that torch's own layers give their parameters."""


def _skeleton(config: Any, label: str, base: str | None = None) -> Any:
    """Build the model on meta. Call this only where needed: importing transformers is slow."""
    if diffusers_loading.is_config(config):
        with torch.device("meta"):
            return diffusers_loading.class_of(config, label).from_config(config)
    config, _ = hf_configs.read_configs({CONFIG: config}, label, None, {}, None)
    config.architectures = [*(config.architectures or ()), *([base] if base else [])]
    kind, config = hf_configs.concrete(None, config, label)
    with torch.device("meta"):
        return kind(config)


def _not_to_cast(source: Source, tensors: dict[str, Stored], config: Any, dtype: Any) -> set[str]:
    """Return the names that are or may be buffers. Not every format tells them from parameters."""
    if dtype is None:
        return set()
    if source.manifest is not None and source.manifest.buffers is not None:
        return set(matched_names(dict.fromkeys(source.manifest.buffers), list(tensors)))
    if (
        any(each.shard_dims is not None for each in tensors.values())
        and source.manifest is not None
    ):
        return {name for name, each in tensors.items() if each.shard_dims is None}
    if config is not None:
        with contextlib.suppress(OSError, ValueError, ImportError):  # It may need its own code.
            model = _skeleton(config, source.label)
            # Published files may have other prefixes than the model.
            ends = {name.rpartition(".")[2] for name in parts.buffer_names(model)}
            buffers = {name for name in tensors if name.rpartition(".")[2] in ends}
            return buffers | hf_saving.kept_in_fp32(model, dtype, tensors)
    unknown = {name for name in tensors if not _PARAMETER.search(name)}
    if floats := sorted(name for name in unknown if tensors[name].dtype.is_floating_point):
        _warn(
            f"{checks.some(floats)} may be buffers, and keep their dtype. shardwise.export has "
            "the model, and casts all of its parameters."
        )
    return unknown


def _as_published(
    tensors: dict[str, Stored], described: dict[str, Any], dtype: Any, kept: set[str], label: str
) -> dict[str, Stored]:
    with checks.parsing(label):
        dropped = set(described["not_saved"])
        kept = kept | set(described["kept_in_fp32"].get(dtype and checks.dtype_name(dtype), ()))
    tensors = {name: each for name, each in tensors.items() if name not in dropped}
    tensors = weight_files.as_dtype(tensors, dtype, kept)
    if not described["converts"]:
        return tensors
    model = _skeleton(described["files"][CONFIG], label, str(described.get("base")))
    return hf_saving.reverted(model, tensors)


def _from_ranks(tensors: dict[str, Stored], config: Any, label: str) -> dict[str, Stored]:
    """Check the tensors of distributed safetensors, and give them their published layout."""
    if config is None or "auto_map" in config:
        _warn(f"these files do not say how many ranks wrote them. {distributed_safetensors.CURE}")
        return tensors
    model = _skeleton(config, label)
    for name, each in model.state_dict().items():
        if name in tensors and tensors[name].shape != each.shape:
            raise ValueError(
                f"{label} has {name} with shape {list(tensors[name].shape)}, and its config says "
                f"{list(each.shape)}. {distributed_safetensors.CURE}"
            )
    return hf_saving.reverted(model, tensors) if hf_saving.is_transformers(model) else tensors


def _warn(warning: str) -> None:
    print(f"shardwise export: {warning}", file=sys.stderr)


def _convert(folder: Folder, source: Source, out: Location, dtype: Any) -> dict[str, Stored]:
    tensors = matched_names(source.weights(), [])
    if others := [name for name, each in tensors.items() if not isinstance(each, Stored)]:
        raise ValueError(
            f"{source.label} has {checks.some(others)}, and safetensors holds only tensors."
        )
    described = source.manifest and source.manifest.transformers
    names = (CONFIG, GENERATION_CONFIG)
    if described:
        files = {name: described["files"][name] for name in names if name in described["files"]}
    else:
        files = {n: folder.read_json(n) for n in names if source.has_config and folder.has(n)}
    kept = _not_to_cast(source, tensors, files.get(CONFIG), dtype)
    if described:
        tensors = _as_published(tensors, described, dtype, kept, source.label)
    else:
        tensors = weight_files.as_dtype(tensors, dtype, kept)
    if source.format == distributed_safetensors.FORMAT:
        tensors = _from_ranks(tensors, files.get(CONFIG), source.label)
    if "auto_map" in files.get(CONFIG, ()):
        _warn("this model has code of its own. Copy its .py files beside the result.")
    lora = {key: value for key, value in source.metadata.items() if key == LORA_METADATA}
    if any(name.startswith("base_model.model.") or ".base_layer." in name for name in tensors):
        _warn("this is a PEFT model, written as plain tensors. shardwise.export writes an adapter.")
    is_diffusers = diffusers_loading.is_config(files.get(CONFIG, {}))
    stem = sources.LORA if lora else sources.DIFFUSERS if is_diffusers else sources.TRANSFORMERS
    with weight_files.staged(out, stem) as stage:
        for name, value in files.items():
            hf_saving.write_config(stage / name, value, None if is_diffusers else dtype)
        one_file = weight_files.is_one_file(out)
        weight_files.write(stage, stem, tensors, one_file=one_file, metadata=lora, target=out)
    return tensors


def run(arguments: argparse.Namespace) -> int:
    given, out = read_path(arguments.path, "export"), read_path(arguments.out, "export")

    def convert() -> dict[str, Stored]:
        path, file = sources.split_path(given)
        with contextlib.closing(open_folder(path)) as folder:
            return _convert(folder, sources.open_any(folder, file), out, arguments.dtype)

    tensors = rereading.until_whole(given, convert)
    count, nbytes = len(tensors), sum(each.nbytes for each in tensors.values())
    if arguments.json:
        print(json.dumps({"ok": True, "path": str(out), "tensors": count, "bytes": nbytes}))
    else:
        print(f"Wrote {count:,} tensors with {text.size(nbytes)} to {text.printable(str(out))}")
    return 0
