"""`Accelerator.save_model`: Accelerate's files, written a piece at a time by `export`.

Accelerate keeps the names of the state dict. `export` alone would write those of the model's
library, or only the adapter, and `load_checkpoint_in_model` skips names that it does not know.
"""

import contextlib
import secrets
import shutil
import tempfile
from pathlib import Path
from typing import Any

from accelerate.utils import convert_file_size_to_int
from torch import nn

from shardwise import _private
from shardwise._checkpoint import hf_saving, parts
from shardwise._checkpoint.export import export
from shardwise._checkpoint.group import CheckpointGroup, group_of, unwrapped
from shardwise._files import sources, weight_files
from shardwise._files.storage import read_path
from shardwise._files.urls import Url
from shardwise._patching import attributes
from shardwise.hf import _local_copies

_PHASE = "save_model()"


class _Weights(nn.Module):
    """A model as a module of no library, with only the first name of each tied weight."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        _private.children_of(self)["model"] = model  # Registering would make this a new root.

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        first: dict[int, tuple[str, object]] = {}
        for name, each in parts.state_of(self.get_submodule("model")).items():
            first.setdefault(id(each), (name, each))
        return dict(first.values())


def save_model(model: nn.Module, path: Any, max_shard_size: int | str) -> None:
    model = unwrapped(model, _PHASE)
    group = group_of(model, _PHASE, writes=True, allows_gathered=True)
    with group.together():
        folder, limit = read_path(path, _PHASE), convert_file_size_to_int(max_shard_size)
        if group.is_first and isinstance(folder, Path):
            folder.mkdir(parents=True, exist_ok=True)
    if isinstance(folder, Url):
        return _save_in_store(group, model, folder, limit)
    scratch = folder / f".shardwise-{secrets.token_hex(4)}"  # Only the first rank's is used.
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        with attributes(weight_files, MAX_FILE_BYTES=limit):
            export(scratch / "weights", _Weights(model))
        if hf_saving.has_adapters(model):
            export(scratch / "adapter", model)
        with group.together():
            if group.is_first:
                _publish(model, scratch, folder)
                stack.close()  # Before the other ranks return, and list the folder.


def _save_in_store(group: CheckpointGroup, model: nn.Module, url: Url, limit: int) -> None:
    with attributes(weight_files, MAX_FILE_BYTES=limit):
        export(url, _Weights(model))
    with tempfile.TemporaryDirectory(prefix="shardwise-") as stage:
        if hf_saving.has_adapters(model):
            export(stage, model)
        with group.together():
            if (
                group.is_first
                and hf_saving.is_transformers(model)
                and not hf_saving.has_adapters(model)
            ):
                hf_saving.write_configs(Path(stage), model, None)
            _local_copies.upload(Path(stage), url, replaces=False)


def _publish(model: nn.Module, scratch: Path, folder: Path) -> None:
    """Move the exports in `scratch` to `folder`, in place of an earlier save."""
    has_adapters = hf_saving.has_adapters(model)
    # Beside a config, transformers would take our weights for the adapter's base model.
    is_beside_config = has_adapters and (folder / hf_saving.CONFIG).exists()
    if has_adapters and not is_beside_config:
        (folder / "adapter_config.json").unlink(missing_ok=True)
    with weight_files.staged(folder, sources.TRANSFORMERS, is_adapter=is_beside_config) as stage:
        if hf_saving.is_transformers(model) and not has_adapters:
            hf_saving.write_configs(stage, model, None)
        for each in list(scratch.glob("*/*")):
            if each.name != "README.md" or not (folder / each.name).exists():
                each.replace(stage / each.name)
