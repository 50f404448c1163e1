"""Where settings come from: the launcher's file and variables, a plugin, Trainer's arguments."""

import argparse
import functools
import json
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import psutil
import yaml

from shardwise.hf import _keys
from shardwise.hf._keys import ParsedKey

MAX_BYTES = 1 << 20

_BLOCKS = {"fsdp_config": "fsdp_", "parallelism_config": "parallelism_config_"}
_LAUNCHERS_DEFAULTS = {
    **dict.fromkeys(("offload_params", "activation_checkpointing", "forward_prefetch"), "false"),
    **dict.fromkeys(("reshard_after_forward", "use_orig_params", "sync_module_states"), "true"),
    **dict.fromkeys(("dp_replicate_size", "dp_shard_size", "tp_size", "cp_size", "sp_size"), "1"),
    "activation_checkpointing_offload": "false",
    "ep_size": "1",
    "sharding_strategy": "full_shard",
    "min_num_params": "100000000",
}
"""The launcher sets every variable, so these values do not mean that the user chose them."""


# Files


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value and not str(key).startswith(("_", "#", "//")):
            raise ValueError(f"it has {key} twice, with different values")
    return found


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        scalars = (pair for pair in node.value if all(isinstance(e.value, str) for e in pair))
        _without_repeats((key.value, self.construct_object(value)) for key, value in scalars)
        return super().construct_mapping(node, deep)


def read_file(path: Path, what: str) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise OSError(error.errno, f"{what} cannot be read: {error.strerror}", str(path)) from None
    try:
        if len(data) > MAX_BYTES:
            raise ValueError(f"it has more than {MAX_BYTES:,} bytes")
        if not data.strip():
            raise ValueError("it is empty")
        if path.suffix.lower() == ".json":
            found = json.loads(data, object_pairs_hook=_without_repeats)
        else:
            found = yaml.load(data, _Loader)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{what} {path} cannot be read: {error}") from None
    return _mapping(found, f"{what} {path}")


def _mapping(value: Any, what: str) -> dict[Any, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ValueError(f"{what} must have keys and values, and is a {type(value).__name__}.")
    return dict(value or {})


# The launcher


@functools.cache
def _launch() -> tuple[Path | None, frozenset[str]]:
    """The file of the `accelerate launch` above this process, and the flags that it was given.

    The launcher drops the keys that it does not know, and does not tell the ranks its file.
    """
    for process in psutil.Process().parents():
        try:
            words, folder = process.cmdline(), process.cwd()
        except psutil.Error:
            continue
        if (arguments := _launchers_arguments(words)) is not None:
            return _read_arguments(arguments, Path(folder))
    return None, frozenset()


def _launchers_arguments(words: list[str]) -> list[str] | None:
    for index, word in enumerate(words[:6]):
        name, rest = Path(word).name, words[index + 1 :]
        if name in ("accelerate-launch", "accelerate.commands.launch"):
            return rest
        if name in ("accelerate", "accelerate.commands.accelerate_cli") and rest[:1] == ["launch"]:
            return rest[1:]
    return None


def _read_arguments(arguments: list[str], folder: Path) -> tuple[Path | None, frozenset[str]]:
    from accelerate.commands.config import default_config_file
    from accelerate.commands.launch import launch_command_parser

    given: argparse.Namespace = launch_command_parser().parse_known_args(arguments)[0]
    flags = frozenset(getattr(given, "nondefault", ()))
    if given.config_file is None:
        default = Path(default_config_file)
        return default if default.is_file() and not given.cpu else None, flags
    return folder / given.config_file, flags


def of_launcher() -> list[ParsedKey]:
    path, flags = _launch()
    # A pipe, as in `--config_file <(...)`, can be read only once.
    return of_file_and_variables(path if path and path.is_file() else None, flags)


def of_file_and_variables(path: Path | None, flags: Iterable[str] = ()) -> list[ParsedKey]:
    """Merge both. A variable that differs from the file is from a flag or the script, and wins."""
    config = {} if path is None else read_file(path, "Accelerate's config")
    said = []
    for block, prefix in _BLOCKS.items():
        where = f"{block} of {path}"
        flagged = {_keys.name_of(each, prefix) for each in flags if each.startswith(prefix)}
        written = _keys.read(_mapping(config.get(block), where), where, prefix)
        written = [each for each in written if each.key not in flagged]
        _keys.agreed(written)
        for each in _of_variables(prefix, flagged):
            if not any((each.key, each.facts) == (old.key, old.facts) for old in written):
                written = [*(old for old in written if old.key != each.key), each]
        said += written
    return said


def _of_variables(prefix: str, flagged: set[str | None]) -> list[ParsedKey]:
    given = {}
    for key, value in os.environ.items():
        if not key.startswith(prefix.upper()):
            continue
        name = _keys.name_of(key, prefix)
        if name is None and (meant := _keys.suggestion(key, prefix, 0.85)):
            raise ValueError(f"The variable {key} is unknown. Did you mean {meant.upper()}?")
        is_default = value.lower().removesuffix(".0") == _LAUNCHERS_DEFAULTS.get(name or "")
        if name is not None and (name in flagged or not is_default):
            given[key] = value
    # Transformers writes this one itself, so it says nothing against the others.
    said = _keys.read(given, "the environment", prefix)
    return [each for each in said if each.key != "cpu_ram_efficient_loading"]


# Objects


_PLUGINS_FIELDS = {
    "sharding_strategy": "FSDP_SHARDING_STRATEGY",
    "reshard_after_forward": "FSDP_RESHARD_AFTER_FORWARD",
    "auto_wrap_policy": "FSDP_AUTO_WRAP_POLICY",
    "transformer_cls_names_to_wrap": "FSDP_TRANSFORMER_CLS_TO_WRAP",
    "min_num_params": "FSDP_MIN_NUM_PARAMS",
    "cpu_offload": "FSDP_OFFLOAD_PARAMS",
    "activation_checkpointing": "FSDP_ACTIVATION_CHECKPOINTING",
    "activation_checkpointing_offload": "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD",
    "ignored_modules": "FSDP_IGNORED_MODULES",
}
"""Maps each field of Accelerate's FSDP plugin to the variable that it defaults to."""
_POLICIES = {
    "transformer_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "size_based_auto_wrap_policy": "SIZE_BASED_WRAP",
}


def of_plugin(plugin: Any) -> list[ParsedKey]:
    """Parse a plugin's fields, except those that it took from the environment or its defaults."""
    given = {name: getattr(plugin, name, None) for name in _PLUGINS_FIELDS}
    policy, offload = given["auto_wrap_policy"], given["cpu_offload"]
    given["auto_wrap_policy"] = _POLICIES.get(getattr(policy, "__name__", ""), policy)
    if not isinstance(offload, (bool, int, type(None))):
        given["cpu_offload"] = getattr(offload, "offload_params", hasattr(offload, "pin_memory"))
    said = []
    for field, variable in _PLUGINS_FIELDS.items():
        default = _LAUNCHERS_DEFAULTS.get(_keys.name_of(field, "fsdp_") or "")
        inherited = _keys.read({variable: os.environ.get(variable, default)}, "the environment")
        for each in _keys.read({field: given[field]}, type(plugin).__name__):
            if not inherited or inherited[0].facts != each.facts:
                said.append(each)
    return said


def of_parallelism(config: Any) -> list[ParsedKey]:
    sizes = {key: getattr(config, key, 1) for key in _keys.PARALLELISM if key.endswith("_size")}
    given = {key: size for key, size in sizes.items() if size != 1}
    if getattr(getattr(config, "tp_handler", None), "enable_async_tp", False):
        warnings.warn("shardwise has no asynchronous tensor parallelism.", stacklevel=2)
    return _keys.read(given, type(config).__name__, "parallelism_config_")


def loaded(config: Any) -> dict[Any, Any]:
    """Load `TrainingArguments.fsdp_config`, which is a dict, its JSON, or the path of a file."""
    if isinstance(config, str) and config.lstrip().startswith("{"):
        try:
            config = json.loads(config, object_pairs_hook=_without_repeats)
        except ValueError as error:
            raise ValueError(f"fsdp_config cannot be read: {error}") from None
    elif config and isinstance(config, (str, os.PathLike)):
        config = read_file(Path(config).expanduser(), "fsdp_config")
    return _mapping(config or None, "fsdp_config")


def of_arguments(options: Any, config: Mapping[Any, Any]) -> list[ParsedKey]:
    said = _keys.read_options(options, "fsdp") + _keys.read(config, "fsdp_config")
    _keys.agreed(said)
    return said
