"""Detecting the format of the weights at a path, and opening them. Only headers are read."""

import errno
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardwise._files import (
    checks,
    dcp,
    distributed_safetensors,
    manifest,
    safetensors,
    storage,
    torch_save,
    trees,
)
from shardwise._files.checks import BadFileError, MismatchError, RefusedError
from shardwise._files.folder import Folder, Window
from shardwise._files.manifest import Manifest
from shardwise._files.storage import Location
from shardwise._files.stored import Stored
from shardwise._files.urls import Url

INDEX = ".index.json"
TRANSFORMERS, DIFFUSERS, LORA = "model", "diffusion_pytorch_model", "pytorch_lora_weights"
"""The names of the libraries' weight files, without a suffix."""
ADAPTER = "adapter_model.safetensors"
STEP = re.compile(r"step-(\d{8}|[1-9]\d{8,})")
"""The folders that a `Checkpointer` saves in."""

_ADAPTER_CONFIG = "adapter_config.json"
_INDEX = re.compile(r"\.index(\.[^/]+)?\.json$", re.IGNORECASE)
_VARIANT = re.compile(r"(?:\w+_)?model(?:-\d+-of-\d+)?\.(\w+)(?:-\d+-of-\d+)?\.(?:safetensors|bin)")
_PART = re.compile(r"(.*)-(\d+)-of-(\d+)(\.safetensors|\.bin)")
_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module")


@dataclass
class Source:
    """An opened checkpoint or weight file. Ours have a `manifest`, and all others `contents`."""

    label: str
    format: str
    contents: dict[str, Any]
    """Another program's nested state dict, with a `Stored` for each tensor."""
    manifest: Manifest | None = None
    has_config: bool = False
    """Whether its folder has a config of transformers or diffusers."""
    adapter_config: dict[str, Any] = field(default_factory=dict)
    """PEFT's, if this is the adapter's file beside it."""
    is_named: bool = False
    """Whether the path named this file, and not only its folder."""
    export: "tuple[str, Source] | None" = None
    """The path and contents of an export in a checkpoint's folder. Set by `open_both`."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """From the header of a single safetensors file, or for `from_pretrained` from the index."""
    gone: dict[str, str] = field(default_factory=dict)
    """For each tensor that an index names and no file has, the error if it is needed."""

    def top(self) -> dict[str, Any]:
        """Return `contents` without a wrapper such as the {"app": ...} of torch's tutorials."""
        inner = next(iter(self.contents.values()), None) if len(self.contents) == 1 else None
        is_wrapper = isinstance(inner, dict) and isinstance(inner.get("model"), dict)
        return inner if is_wrapper else self.contents  # type: ignore[return-value]

    def weights(self, rank: int = 0) -> dict[str, Any]:
        """Return the model's state dict, as `rank` saved it."""
        if self.manifest is not None:
            return dict(self.manifest.state("model", rank))
        top = self.top()
        found = next((top[key] for key in _MODEL_KEYS if isinstance(top.get(key), dict)), top)
        if not any(isinstance(each, Stored) for each in found.values()):
            raise MismatchError(
                f"{self.label} has no state dict, at its top or under 'model'. Its keys: "
                f"{checks.some([str(key) for key in found]) or 'none'}."
            )
        return {str(key): resolved(each, self.label) for key, each in found.items()}


def resolved(value: Any, label: str, *, reads: bool = True) -> Any:
    """Check the size of a value from another program, and with `reads`, load its `Pickled`s."""
    visits = iter(range(checks.MAX_VALUES))

    def visit(value: Any, depth: int) -> Any:
        if depth > checks.MAX_DEPTH or next(visits, None) is None:
            raise BadFileError(f"{label} is nested more than {checks.MAX_DEPTH} deep, or endless.")
        if reads and isinstance(value, dcp.Pickled):
            value = value.read()
        return trees.mapped(value, lambda _, item: visit(item, depth + 1))

    return visit(value, 0)


def split_path(path: str | Location) -> tuple[Location, str | None]:
    """Return the folder, and the file's name if `path` names a weight file."""
    path = path if isinstance(path, Url) else Path(path).expanduser()
    if path.is_dir():
        return path, None
    if not path.exists():
        raise _not_found(f"There is no file or folder {path}")
    return path.parent, None if path.name == dcp.METADATA else path.name


def _not_found(text: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, f"{text}. Check the path.")


def open_any(folder: Folder, file: str | None) -> Source:
    if file is None and not folder.has(dcp.METADATA):
        _check_metadata_not_lost(folder)
    if file is not None or not folder.has(dcp.METADATA):
        source = open_files(folder, [file] if file else find_weights(folder))
        if source.gone:
            raise BadFileError(min(source.gone.values()))
        source.has_config, source.is_named = folder.has("config.json"), file is not None
        if source.label == folder.label(ADAPTER) and folder.has(_ADAPTER_CONFIG):
            source.adapter_config = folder.read_json(_ADAPTER_CONFIG)
        return source
    stamp = manifest.read_stamp(folder)
    if stamp is None:
        return Source(str(folder.path), "torch distributed checkpoint", dcp.read(folder))
    return Source(str(folder.path), "shardwise checkpoint", {}, Manifest(folder, stamp))


def _check_metadata_not_lost(folder: Folder) -> None:
    # A killed save leaves a `.tmp` file. Data files without one have lost their `.metadata`.
    names = folder.listing()
    own = [found for found in map(manifest.OWN_FILE.fullmatch, names) if found]
    ids = {each[1] for each in own} - {each[1] for each in own if each[2] == "tmp"}
    if ids or any(re.fullmatch(r"__\d+_\d+\.distcp", name) for name in names):
        raise BadFileError(
            f"{folder.label(dcp.METADATA)} is missing. Its name starts with a dot, so a copy of "
            "the checkpoint may have left it out: copy the folder itself."
        )


def is_index(name: str) -> bool:
    return bool(_INDEX.search(name))


def usual_names(
    stem: str, variant: str | None = None, use_safetensors: bool | None = None
) -> list[str]:
    """The names of a model's file or index, in the order in which its library looks for them."""
    tag, names = f".{variant}" if variant else "", []
    bin_stem = "pytorch_model" if stem == TRANSFORMERS else stem
    for base, suffix in ((stem, "safetensors"), (bin_stem, "bin")):
        if use_safetensors in (None, suffix == "safetensors"):
            single, index = f"{base}{tag}.{suffix}", f"{base}.{suffix}.index{tag}.json"
            older = [f"{base}.{suffix}{tag}{INDEX}"] if tag else []
            names += [single, index] if stem == TRANSFORMERS else [index, *older, single]
    return names


def find_weights(folder: Folder) -> list[str]:
    """Choose the files of a folder, whatever wrote it."""
    usual = [next(filter(folder.has, usual_names(e)), None) for e in (TRANSFORMERS, DIFFUSERS)]
    if all(usual):
        raise MismatchError(f"{folder.path} has both {usual[0]} and {usual[1]}. Name the file.")
    return distributed_files(folder) or [name for name in usual if name] or other_files(folder)


def distributed_files(folder: Folder) -> list[str]:
    """If ranks have written files of their own, transformers reads all safetensors beside them."""
    names = [name for name in folder.listing() if name.endswith(".safetensors")]
    return names if any(map(distributed_safetensors.FILE.fullmatch, names)) else []


def variants_in(folder: Folder) -> list[str]:
    return sorted({found[1] for found in map(_VARIANT.fullmatch, folder.listing()) if found})


def other_files(folder: Folder) -> list[str]:
    """Choose among files that do not have the usual names."""
    visible = [name for name in folder.listing() if not name.startswith(".")]
    for suffixes in ((INDEX,), (".safetensors",), (".bin", ".pt", ".pth")):
        found = [name for name in visible if name.lower().endswith(suffixes)]
        if found := [name for name in found if name != "training_args.bin"]:
            return _all_parts(folder, found)
    inside = sorted(name for name in storage.subfolders(folder.path) if not name.startswith("."))
    if steps := [name for name in inside if STEP.fullmatch(name)]:
        raise MismatchError(
            f"{folder.path} has a checkpoint for each saved step, up to {steps[-1]}. Pass one of "
            "those folders, or resume with shardwise.Checkpointer."
        )
    hint = f", only the folders {checks.some(inside)}" if inside else ""
    raise _not_found(f"{folder.path} has no checkpoint, safetensors or pytorch_model.bin{hint}")


def _all_parts(folder: Folder, names: list[str]) -> list[str]:
    """Return `names`, after checking that no numbered file (`-00002-of-00003`) is missing."""
    for part in filter(None, map(_PART.fullmatch, names)):
        stem, number, count, suffix = part.groups()
        found = [each for each in map(_PART.fullmatch, names) if each and each[1] == stem]
        numbers = {int(each[2]) for each in found if each[3] == count}
        if len(numbers) < int(count):
            absent = min(set(range(1, len(numbers) + 2)) - numbers)
            folder.size(f"{stem}-{absent:0{len(number)}}-of-{count}{suffix}")
    return names


def files_in(folder: Folder, index: str) -> dict[str, list[str]]:
    """Map each file that an index names to the names of its tensors."""
    files: dict[str, list[str]] = {}
    weight_map = folder.read_json(index).get("weight_map")
    with checks.parsing(folder.label(index)):
        if not isinstance(weight_map, dict) or not weight_map:
            raise RefusedError('has no "weight_map" from the tensors to their files.')
        checks.count_tensors(len(weight_map))
        for name, file in weight_map.items():
            files.setdefault(checks.inside(file), []).append(name)
    return files


def open_files(folder: Folder, names: Sequence[str]) -> Source:
    files: dict[str, list[str]] = {}
    for name in names:
        files |= dict(sorted(files_in(folder, name).items())) if is_index(name) else {name: []}
    opened = {}
    for file, promised in files.items():
        folder.size(file, checks.some(promised))
        opened[file] = _open_file(folder, file)
    source = _assembled(folder, opened) or _merged(folder, opened, files)
    for file, promised in files.items():
        absent = [name for name in promised if name not in source.contents]
        source.gone |= dict.fromkeys(
            absent,
            f"{opened[file].label} lacks {checks.some(absent)}, which {names[0]} says it has. "
            "The two may be from different saves: copy or download the folder again.",
        )
    with checks.parsing(str(folder.path)):
        checks.count_tensors(len(source.contents))
    return source


def _merged(folder: Folder, opened: dict[str, Source], promised: dict[str, list[str]]) -> Source:
    first, *others = opened.values()
    if not others:
        return first
    weights = {file: each.weights() if each.contents else {} for file, each in opened.items()}
    chosen = {name: file for file in opened for name in promised[file] if name in weights[file]}
    contents: dict[str, Any] = {}
    for file, source in opened.items():
        for name, value in weights[file].items():
            if name in contents and name not in chosen:
                raise BadFileError(
                    f"{name} is both in {source.label} and in another file of that folder. If "
                    "they are two saves, pass the one file that you mean. If each has a rank's "
                    "part, merge them with the program that wrote them."
                )
            if chosen.get(name, file) == file:
                contents[name] = value
    return Source(str(folder.path), first.format, contents)


def _assembled(folder: Folder, opened: dict[str, Source]) -> Source | None:
    """Join the shards that torch's ranks wrote, or return `None` if the files have full tensors."""
    shards: dict[str, list[Any]] = {}
    plain = []
    for each in opened.values():
        found = dict(distributed_safetensors.shards_in(each.label, each.contents, each.metadata))
        plain += [] if found else [each.contents]
        for name, shard in found.items():
            shards.setdefault(name, []).append(shard)
    is_offset = any(any(starts) for own in shards.values() for starts, _ in own)
    if not is_offset and not (shards and any(map(distributed_safetensors.FILE.fullmatch, opened))):
        return None
    contents = {
        name: distributed_safetensors.assemble(
            folder, name, own, [each[name] for each in plain if name in each]
        )
        for name, own in shards.items()
    }
    return Source(str(folder.path), distributed_safetensors.FORMAT, contents)


def _open_file(folder: Folder, file: str) -> Source:
    label, size = folder.label(file), folder.size(file)
    start = bytes(folder.read(file, 0, min(size, 32)))
    if start.startswith(b"version https://git-lfs"):
        raise BadFileError(f"{label} is only a Git LFS pointer. Run `git lfs pull` there.")
    is_zip = start.startswith(torch_save.ZIP_START)
    if not is_zip and (start[8:9] == b"{" or file.lower().endswith(".safetensors")):
        tensors, metadata = safetensors.read_with_metadata(folder, file)
        return Source(label, "safetensors", dict(tensors), metadata=metadata)
    if not is_zip and not start.startswith(b"\x80"):
        raise BadFileError(f"{label} is damaged, or is neither safetensors nor from torch.save.")
    contents = torch_save.read(Window(folder, file, 0, size))
    if not isinstance(contents, dict):
        raise MismatchError(f"{label} holds no state dict. Save model.state_dict() instead.")
    return Source(label, "torch.save", contents)
