"""`export`."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _private
from shardwise._api.gathered import gathered
from shardwise._api.stages import LocalStages
from shardwise._checkpoint import across_stages, diffusers_saving, hf_saving, parts
from shardwise._checkpoint.fetching import Fetcher
from shardwise._checkpoint.group import group_of, unwrapped
from shardwise._files import checks, deferred, sources, weight_files
from shardwise._files.storage import Location, read_path
from shardwise._files.stored import Stored
from shardwise._files.urls import Url
from shardwise._modules import module_state
from shardwise._quantized.saving import as_saved

_PHASE = "export()"


def export(
    path: str | os.PathLike[str] | Url,
    model: nn.Module | Sequence[nn.Module],
    *,
    dtype: torch.dtype | str | None = None,
) -> None:
    """Write the weights as ordinary safetensors. Every rank calls this, and the first one writes.

        shardwise.export("runs/model", model, dtype=torch.bfloat16)

    For a transformers, diffusers or PEFT model, the folder gets what `save_pretrained` would
    write. For a diffusers model with LoRA, it gets what a pipeline's `save_lora_weights` would. The
    weights pass through host memory a piece at a time, and take no memory on the device.

    Args:
        path: A folder, or a name that ends in `.safetensors` for that one file. It may be a URL.
        dtype: For floating-point parameters. Buffers keep theirs, and a value that is too large
            for it is an error. The default is the dtype of the shards.
    """
    model = unwrapped(model, _PHASE)
    # PEFT calls a prompt encoder to save it, and only the first rank saves.
    encoder = _private.children_of(model).get("prompt_encoder")
    is_called = (
        hf_saving.is_peft(model) and encoder is not None and module_state.units_under(encoder)
    )
    with gathered(encoder, writeback=False) if encoder and is_called else contextlib.nullcontext():
        _export(path, model, dtype)


def _export(path: Any, model: nn.Module, dtype: Any) -> None:
    group = group_of(model, _PHASE, writes=True, allows_gathered=True)
    across_stages.check_shared_buffers(group, model)
    with group.together():
        target, wanted = read_path(path, _PHASE), read_dtype(dtype)
        state = _tensors_of(model)
        buffers = parts.buffer_names(model)
        model = model.stages[0] if isinstance(model, LocalStages) else model
        is_split = len(group.leaders) > 1 or len(state) != len(model.state_dict())
        if is_split and (hf_saving.has_adapters(model) or hf_saving.has_lora(model)):
            raise ValueError(
                "The adapters of a pipeline cannot be exported from its stages. Call "
                "shardwise.save, load that into the entire model, and export that."
            )
    state, buffers = across_stages.merged_model(group, state, buffers)
    with group.together():
        own = (k for k, each in state.items() if not isinstance(each, across_stages.Elsewhere))
        shards = {name: parts.settled(state[name]) for name in own}
    fetcher = Fetcher(group, state | shards)
    with group.together(), contextlib.ExitStack() as stack:
        if not group.is_first:
            fetcher.serve()
        else:
            stack.callback(deferred.forget)
            stack.callback(fetcher.dismiss)
            known: dict[int, Stored] = {}
            for name, tensor in state.items():
                if id(tensor) not in known:
                    known[id(tensor)] = fetcher.stored(name)
            tensors = {name: known[id(each)] for name, each in state.items()}
            _write(target, model, tensors, wanted, buffers)


def read_dtype(dtype: Any) -> torch.dtype | None:
    names = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
    text = str(dtype).lower().removeprefix("torch.")
    if dtype is not None and names.get(text, text) not in names.values():
        raise ValueError(f"dtype={dtype!r} is not supported. Use {', '.join(names.values())}.")
    return None if dtype is None else checks.DTYPES[names.get(text, text)]


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    tensors = {}
    for name, value in parts.state_of(model).items():
        if not isinstance(value, Tensor):
            raise ValueError(
                f"{name} is a {type(value).__name__}, and safetensors holds only tensors. "
                "Use shardwise.save."
            )
        parts.check_values(value, name, _PHASE)
        tensors[parts.plain_name(name)] = value
    return tensors


def _write(
    path: Location, model: nn.Module, tensors: dict[str, Stored], dtype: Any, buffers: set[str]
) -> None:
    one_file, has_lora = weight_files.is_one_file(path), hf_saving.has_lora(model)
    stem = sources.TRANSFORMERS
    if hf_saving.is_diffusers(model):
        stem = sources.LORA if has_lora else sources.DIFFUSERS
    with weight_files.staged(path, stem, is_adapter=hf_saving.has_adapters(model)) as stage:
        if hf_saving.has_adapters(model):
            return hf_saving.write_adapters(stage, model, tensors, dtype, one_file=one_file)
        if has_lora:
            return diffusers_saving.write_lora(stage, model, tensors, dtype, one_file=one_file)
        saved = as_saved(model, tensors)
        buffers = buffers | {name for name, each in saved.items() if each is not tensors.get(name)}
        tensors = saved
        if hf_saving.is_transformers(model):
            hf_saving.write_configs(stage, model, dtype)
            tensors = hf_saving.as_published(model, tensors, dtype, buffers)
        else:
            kept = set(buffers)
            if hf_saving.is_diffusers(model):
                hf_saving.write_config(
                    stage / hf_saving.CONFIG, hf_saving.diffusers_config(model), None
                )
                kept |= hf_saving.kept_in_fp32(model, dtype, tensors)
            tensors = weight_files.as_dtype(tensors, dtype, kept)
        weight_files.write(stage, stem, tensors, one_file=one_file, target=path)
