"""RAM-efficient loading: transformers' `from_pretrained` leaves the weights in their files.

Transformers' own form of it has every rank load the whole model, and leaves all but one rank of a
host with zeros for buffers. Here each rank gets a right model, and `prepare` reads only its part.
"""

import dataclasses
import functools
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _private
from shardwise._checkpoint import hf_loading, hf_quantized, hf_saving
from shardwise._files import sources, unread
from shardwise._files.deferred import Deferred
from shardwise._files.folder import Folder
from shardwise._files.stored import InMemoryTensor, Stored
from shardwise._patching import variables
from shardwise._quantized import files as quantized_files
from shardwise._quantized import packing
from shardwise.hf import _keys

SWITCH = "FSDP_CPU_RAM_EFFICIENT_LOADING"
_LATER = "_shardwise_loads_later"


class _Files(Folder):
    """They stay open while any weight is unread, so it does no harm if they are removed."""

    def __del__(self) -> None:
        self.close()


def _is_on() -> bool:
    said = _keys.read({SWITCH: os.environ.get(SWITCH)}, "the environment")
    return any(each.facts["unread"] for each in said)


def _is_plain(config: Any) -> bool:
    """Whether the weights would only be copied to host memory."""
    places = (config.device_map or {}).values()
    is_elsewhere = any(str(each) != "cpu" for each in (*places, torch.get_default_device()))
    return not is_elsewhere and config.hf_quantizer is None and config.device_mesh is None


def _is_four_bit(config: Any) -> bool:
    """Whether bitsandbytes would quantize the weights onto one device."""
    quantizer, places = config.hf_quantizer, set((config.device_map or {}).values())
    is_local = len(places) < 2 and config.device_mesh is None and not places & {"disk", "meta"}
    return is_local and quantizer is not None and packing.is_four_bit(quantizer.quantization_config)


def _unquantized(config: Any) -> Any:
    """The settings for loading plain matrices into the quantizer's layers."""
    mapping = [
        each
        for each in config.weight_mapping or ()
        if not any(hasattr(step, "hf_quantizer") for step in getattr(each, "operations", ()))
    ]
    return dataclasses.replace(config, hf_quantizer=None, device_map=None, weight_mapping=mapping)


def _tensors_in(files: list[str], *, is_quantized: bool = False) -> dict[str, Any] | None:
    paths = [Path(each).absolute() for each in files]
    if len({each.parent for each in paths}) != 1:
        return None
    try:
        found = sources.open_files(_Files(paths[0].parent), [each.name for each in paths]).weights()
    except (OSError, ValueError):
        return None  # Transformers may read them, or else it says what is wrong.
    is_plain = all(isinstance(each, Stored) for each in found.values())
    found = quantized_files.as_matrices(found) if is_plain and is_quantized else found
    return hf_saving.as_deferred(found) if is_plain else None


def _in_place_of(old: Deferred) -> Tensor:
    if not isinstance(old, nn.Parameter):
        new = old.stored.get()
    elif isinstance(old.stored, InMemoryTensor) or not old.is_floating_point():
        new = nn.Parameter(old.stored.get(), old.requires_grad)
    else:
        new = unread.parameter(old.stored, requires_grad=old.requires_grad)
    own = ("stored", "_as_view", _private.IS_PARAMETER)
    vars(new).update({key: value for key, value in vars(old).items() if key not in own})
    return new


def on_wrapping(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
    """DDP hands the weights to C++, which does not ask for their values."""
    if isinstance(wrapper, nn.parallel.DistributedDataParallel) and model is not None:
        for parameter in model.parameters():
            unread.materialize(parameter)
        if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
            warnings.warn(
                f"This {type(model).__name__} is not sharded, but wrapped in DDP. Use the "
                "Accelerator, Trainer or TrainerMixin of shardwise.hf in place of the stock class.",
                stacklevel=2,
            )


def around_load(load: Any) -> Any:
    @functools.wraps(load)
    def load_later(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kw: Any
    ) -> Any:
        is_adapter = any(each is not None for each in (*args, *kw.values()))
        if state_dict is None and not is_adapter and _is_on() and _is_plain(load_config):
            state_dict = _tensors_in(checkpoint_files or [])
            vars(model).update({} if state_dict is None else {_LATER: True})
        elif state_dict is None and not is_adapter and _is_on() and _is_four_bit(load_config):
            is_saved = load_config.hf_quantizer.pre_quantized
            state_dict = _tensors_in(checkpoint_files or [], is_quantized=is_saved)
            if state_dict is not None:
                hf_quantized.expect_matrices(model, load_config.dtype, is_saved=is_saved)
                vars(model)[_LATER], load_config = True, _unquantized(load_config)
        return load(model, state_dict, checkpoint_files, load_config, *args, **kw)

    return load_later


def around_finish(finish: Any) -> Any:
    @functools.wraps(finish)
    def finish_on_all_ranks(model: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
        is_later = vars(model).pop(_LATER, False)
        quantizer = load_config.hf_quantizer if is_later else None
        load_config = load_config if quantizer is None else _unquantized(load_config)
        with variables(**{SWITCH: "false"}):
            report = finish(model, load_config, *args, **kwargs)
        if quantizer is not None:
            place = functools.partial(unread.parameter, requires_grad=False)
            hf_quantized.quantize_later(model, quantizer.quantization_config, place)
        if is_later:
            hf_loading.replace_deferred(model, _in_place_of)
        return report

    return finish_on_all_ranks
