"""Letting transformers load a model whose weights stay in their files.

Its own `from_pretrained` runs, on deferred tensors. So every rule that it has for names, ties,
dtypes, buffers and new heads applies, and none is repeated here.
"""

import contextlib
import copy
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from shardwise import _private
from shardwise._checkpoint import (
    diffusers_private,
    diffusers_saving,
    hf_private,
    hf_saving,
    parts,
    randomness,
)
from shardwise._checkpoint.restore import matched_names
from shardwise._files import checks, deferred, distributed_safetensors
from shardwise._files.checks import BadFileError, MismatchError
from shardwise._files.deferred import Deferred
from shardwise._files.sources import Source
from shardwise._files.stored import Stored
from shardwise._quantized import has_quantized
from shardwise._quantized.saving import from_saved

_FREE_ELEMENTS = 1 << 26
_NO_HEAD = r"\.\d+\..*\.|\b(embed_tokens|word_embeddings|wte)\.|^(model\.)?norm\."


@contextlib.contextmanager
def _bounded(elements: int, label: str, cure: str) -> Iterator[None]:
    """Limit the elements that transformers initialises, which for the wrong files is all."""
    new: dict[int, int] = {}

    def count(module: nn.Module, name: str, parameter: Any) -> None:
        if type(parameter) is nn.Parameter and not parameter.is_meta:
            new[id(parameter)] = parameter.numel()
            if sum(new.values()) > elements:
                raise MismatchError(
                    f"{label} lacks much of the model, such as {type(module).__name__}.{name}. "
                    + cure
                )

    with register_module_parameter_registration_hook(count):
        yield


@contextlib.contextmanager
def on_the_host() -> Iterator[None]:
    """Build a model as the libraries do by default, whatever context the caller is in."""
    is_elsewhere = torch.get_default_device().type != "cpu"
    with (
        torch.device("cpu") if is_elsewhere else contextlib.nullcontext(),
        torch.inference_mode(False),
    ):
        yield


def build(
    kind: Any, config: Any, tensors: dict[str, Any], source: Source, /, **options: Any
) -> Any:
    """Return the model, whose loaded tensors are `Deferred`, and transformers' loading report."""
    label, is_converted = source.label, source.format == distributed_safetensors.FORMAT
    cure = "Check that its config and model_class belong to these weights."
    cure = distributed_safetensors.CURE if is_converted else cure
    tensors = {name: each for name, each in tensors.items() if isinstance(each, Stored)}
    elements = sum(each.nbytes // each.dtype.itemsize for each in tensors.values())
    with (
        _bounded(elements // 2 + _FREE_ELEMENTS, label, cure),
        on_the_host(),
        hf_private.without_unused_work(),
        hf_private.without_conversions() if is_converted else contextlib.nullcontext(),
    ):
        try:
            model, report = kind.from_pretrained(
                None,
                config=config,
                state_dict=hf_saving.as_deferred(tensors),
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **options,
            )
        except RuntimeError as error:
            if "aten::equal" in str(error):  # It compares tied weights that it has not loaded.
                raise MismatchError(
                    f"{label} has tied weights in another shape than the model's. {cure}"
                ) from error
            if "conversion" not in str(error):
                raise
            raise MismatchError(
                f"{label} has tensors that transformers cannot convert for this model, perhaps "
                "because one expert is missing or has another shape. Its report names them."
            ) from error
    if is_converted:
        hf_private.forget_conversions(model)
    return model, report


def replace_deferred(model: nn.Module, make: Callable[[Deferred], Tensor]) -> None:
    """Replace each `Deferred` with `make(it)`, once, so that tied weights stay tied."""
    done: dict[int, tuple[Tensor, Tensor]] = {}  # Keeps the old tensors, so their ids stay unique.
    for module in model.modules():
        for table in (_private.parameters_of(module), _private.buffers_of(module)):
            for name, old in table.items():
                if isinstance(old, Deferred):
                    if id(old) not in done:
                        done[id(old)] = (old, make(old))
                    table[name] = done[id(old)][1]


def check_shapes(report: dict[str, Any], label: str, cure: str) -> None:
    if report["mismatched_keys"]:
        name, found, wanted = min(report["mismatched_keys"])
        raise MismatchError(
            f"{label} has {name} with shape {list(found)}, and the model has {list(wanted)}. {cure}"
        )


def check_nothing_lost(report: dict[str, Any], source: Source) -> None:
    """Raise if what the model lacks or finds too small is due to a file that is lost or stale."""
    missing = sorted(report["missing_keys"])
    for name, problem in source.gone.items():
        # One of the two names may have the base model's prefix.
        if any(f".{k}".endswith(f".{name}") or name.endswith(f".{k}") for k in missing):
            raise BadFileError(problem)
    if source.format == distributed_safetensors.FORMAT:
        check_shapes(report, source.label, distributed_safetensors.CURE)
        if missing:
            raise MismatchError(
                f"{source.label} lacks {checks.some(missing)}. {distributed_safetensors.CURE}"
            )


def check_complete(model: Any, report: dict[str, Any], label: str, *, is_own_class: bool) -> None:
    """Raise if anything but a new head is missing: it would silently train from random values."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    loaded = {re.sub(r"\d+", "#", k) for k, v in parameters.items() if isinstance(v, Deferred)}
    missing = [
        name
        for name in sorted(report["missing_keys"])
        if name in parameters
        and not hf_saving.is_transformers(model.get_submodule(name.rpartition(".")[0]))
        and (is_own_class or not loaded or re.search(_NO_HEAD, name))
    ]
    if missing:
        raise MismatchError(
            f"{label} lacks {checks.some(missing)}, which {type(model).__name__} needs. Copy or "
            "download it again. To start those from random values, load the model with "
            "transformers, and pass it to shardwise.shard."
        )


def under_own_names(
    model: Any, tensors: dict[str, Any], source: Source, *, strict: bool = False
) -> tuple[Any, bool]:
    """Convert published weights to the model's state dict. Also return if it may be partial."""
    is_diffusers = hf_saving.is_diffusers(model)
    if not (hf_saving.is_transformers(model) or hf_saving.is_peft(model) or is_diffusers):
        return tensors, False
    state = {parts.plain_name(name): each for name, each in parts.state_of(model).items()}
    tensors = matched_names(tensors, list(state))
    if hf_saving.has_adapters(model) or hf_saving.has_lora(model):
        if tensors.keys() <= state.keys():
            return tensors, False
        adapter = _adapter_in(model, source, strict=strict)
        if is_diffusers:
            tensors = diffusers_saving.lora_in(model, adapter, tensors, source)
        elif strict:
            hf_saving.check_scaling(model, adapter, source.adapter_config, source.label)
        if model.peft_config[adapter].is_prompt_learning:
            return _prompt(model, adapter, tensors, source.label), True
        return _adapter(model, adapter, tensors, state)
    if is_diffusers:
        return diffusers_private.under_current_names(model, tensors), False
    tensors = from_saved(model, tensors, source.label)
    absent = hf_private.not_saved(model, {name: id(each) for name, each in state.items()})
    # Equal names may still hide a conversion, if this is a model's folder.
    may_differ = source.has_config and hf_private.converts(model, values_only=True)
    if tensors.keys() <= state.keys() and not may_differ:
        return tensors, state.keys() - tensors.keys() <= absent
    if has_quantized(model):
        raise MismatchError(
            f"The names in {source.label} are not the model's, and cannot be converted for a "
            "model that is quantized already. Load it with shardwise.from_pretrained."
        )

    with hf_private.quiet(reports=False), randomness.undisturbed():
        config = copy.deepcopy(model.config)
        twin, report = build(type(model), config, tensors, source, dtype=_widest(state))
    found = {
        name: each.stored
        for name, each in twin.state_dict(keep_vars=True).items()
        if isinstance(each, Deferred)
    }
    check_shapes(report, source.label, "Build the model as it was when saved.")
    # What transformers has no place for may be the user's own addition to the model.
    found |= {name: tensors.get(name) for name in report["unexpected_keys"]}
    lacking = (state.keys() - found.keys()) - (twin.state_dict().keys() - report["missing_keys"])
    return found, not lacking


def _widest(state: dict[str, Any]) -> torch.dtype:
    """The dtype to convert in, so that values are rounded only once, into the model's tensors."""
    wide = any(getattr(each, "dtype", None) == torch.float64 for each in state.values())
    return torch.float64 if wide else torch.float32


def _adapter_in(model: Any, source: Source, *, strict: bool) -> str:
    """Name the adapter in `source`. PEFT saves "default" at the top, and others in subfolders."""
    names, folder = list(model.peft_config), Path(source.label).parent.name
    if len(names) == 1 or folder in names:
        return folder if folder in names else names[0]
    if "default" not in names:
        raise MismatchError(
            f"{source.label} does not say which of the adapters {checks.some(names)} it is for. "
            "Put it in a folder that has the adapter's name."
        )
    if strict and not source.is_named:
        others = checks.some([each for each in names if each != "default"])
        raise MismatchError(
            f"{source.label} has only the adapter 'default', and the model also has {others}. "
            "Pass that file itself to load this one alone, and load each other from its folder."
        )
    return "default"


def _adapter(
    model: Any, adapter: str, tensors: dict[str, Any], state: dict[str, Any]
) -> tuple[Any, bool]:
    """Put back the adapter's name, which its file omits from the keys, by simulating a save."""
    from peft import get_peft_model_state_dict

    stored = {name: deferred.stored_of(each) for name, each in state.items()}
    own_name = {id(each): name for name, each in stored.items()}
    prefix = "base_model.model." if hf_saving.is_transformers(model) else ""

    def names_in_file(*, with_embeddings: bool) -> dict[str, str]:
        saved = get_peft_model_state_dict(
            model, hf_saving.as_deferred(stored), adapter, save_embedding_layers=with_embeddings
        )
        return {prefix + k: own_name.get(id(deferred.stored_of(v)), k) for k, v in saved.items()}

    names = needed = names_in_file(with_embeddings=False)
    if not tensors.keys() <= needed.keys() and hasattr(model, "get_input_embeddings"):
        names = names_in_file(with_embeddings=True) | needed  # PEFT saves them after a resize.
    found = {names.get(name, name.removeprefix(prefix)): each for name, each in tensors.items()}
    return found, set(needed.values()) <= found.keys()


def _prompt(model: Any, adapter: str, tensors: dict[str, Any], label: str) -> dict[str, Any]:
    """PEFT saves what a prompt encoder returns, which is its weight only if it is one table."""
    if list(model.prompt_encoder[adapter].state_dict()) != ["embedding.weight"]:
        raise MismatchError(
            f"{label} has a prompt encoder's output, and not the weights that computed it. Open it "
            "with PeftModel.from_pretrained. To go on training, use shardwise.save and load."
        )
    own = {"prompt_embeddings": f"prompt_encoder.{adapter}.embedding.weight"}
    return {own.get(name, name): each for name, each in tensors.items()}
