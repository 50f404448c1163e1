"""`shardwise export`."""

import argparse
import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import torch

from shardwise import _text as text
from shardwise._checkpoint import hf_configs, hf_saving
from shardwise._checkpoint.hf_saving import CONFIG, GENERATION_CONFIG
from shardwise._checkpoint.restore import matched_names
from shardwise._checkpoint.team import read_path
from shardwise._files import checks, sources, weight_files
from shardwise._files.folder import Folder
from shardwise._files.sources import Source
from shardwise._files.stored import Stored


def _as_published(
    tensors: dict[str, Stored], described: dict[str, Any], dtype: Any, label: str
) -> dict[str, Stored]:
    with checks.parsing(label):
        dropped = set(described["not_saved"])
        kept = set(described["kept_in_fp32"].get(dtype and checks.dtype_name(dtype), ()))
    tensors = {
        name: weight_files.as_dtype(each, None if name in kept else dtype)
        for name, each in tensors.items()
        if name not in dropped
    }
    if not described["converts"]:
        return tensors
    # Only transformers knows how, and importing it takes seconds.
    config, _ = hf_configs.read_configs({CONFIG: described["files"][CONFIG]}, label, None, {}, None)
    config.architectures = [*(config.architectures or ()), str(described.get("base"))]
    kind, config = hf_configs.concrete(None, config, label)
    with torch.device("meta"):
        model = kind(config)
    return hf_saving.reverted(model, tensors)


def _say(warning: str) -> None:
    print(f"shardwise export: {warning}", file=sys.stderr)


def _convert(folder: Folder, source: Source, out: Path, dtype: Any) -> dict[str, Stored]:
    tensors = matched_names(source.weights(), [])
    if others := [name for name, each in tensors.items() if not isinstance(each, Stored)]:
        raise ValueError(
            f"{source.label} has {checks.some(others)}, and safetensors holds only tensors."
        )
    described = source.manifest and source.manifest.transformers
    names = (CONFIG, GENERATION_CONFIG)
    if described:
        files = {name: described["files"][name] for name in names if name in described["files"]}
        tensors = _as_published(tensors, described, dtype, source.label)
    else:
        files = {
            name: folder.read_json(name) for name in names if source.has_config and folder.has(name)
        }
        tensors = {name: weight_files.as_dtype(each, dtype) for name, each in tensors.items()}
    if "auto_map" in files.get(CONFIG, ()):
        _say("this model has code of its own. Copy its .py files beside the result.")
    if any(name.startswith("base_model.model.") for name in tensors):
        _say("this is a PEFT model, written as plain tensors. shardwise.export writes an adapter.")
    with weight_files.staged(out) as stage:
        for name, value in files.items():
            hf_saving.write_json(
                stage / name, hf_saving.with_dtype(value, dtype) if dtype else value
            )
        weight_files.write(stage, tensors, one_file=weight_files.is_one_file(out))
    return tensors


def run(arguments: argparse.Namespace) -> int:
    path, file = sources.split_path(read_path(arguments.path, "export"))
    out = read_path(arguments.out, "export")
    with contextlib.closing(Folder(path)) as folder:
        tensors = _convert(folder, sources.open_any(folder, file), out, arguments.dtype)
    count, nbytes = len(tensors), sum(each.nbytes for each in tensors.values())
    if arguments.json:
        print(json.dumps({"ok": True, "path": str(out), "tensors": count, "bytes": nbytes}))
    else:
        print(f"Wrote {count:,} tensors with {text.size(nbytes)} to {text.printable(str(out))}")
    return 0
