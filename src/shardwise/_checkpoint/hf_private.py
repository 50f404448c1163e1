"""Every private API of transformers that loading and saving use."""

import contextlib
import copy
import logging
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from shardwise import _patching


def kept_in_fp32(model: Any, dtype: torch.dtype | None) -> str | None:
    """A pattern for the names of what stays in fp32 when the model is in this dtype."""
    globs = list(model._keep_in_fp32_modules or ()) if dtype == torch.float16 else []
    if dtype in (torch.float16, torch.bfloat16):
        globs += model._keep_in_fp32_modules_strict or ()
    return "|".join(glob.replace("*", ".*") for glob in globs) or None


def not_saved(model: Any, identities: Mapping[str, int]) -> set[str]:
    """The names that `save_pretrained` omits: tied copies, and those that the model ignores."""
    from transformers.modeling_utils import _get_tied_weight_keys

    dropped = set(model._keys_to_ignore_on_save or ())
    patterns, groups = _get_tied_weight_keys(model), dict[int, list[str]]()
    for name in sorted(identities.keys() - dropped):
        groups.setdefault(identities[name], []).append(name)
    for names in groups.values():
        if len(names) > 1:
            tied = [name for name in names if any(re.search(each, name) for each in patterns)]
            dropped.update(tied[: len(names) - 1])
    return dropped


class _LazyPattern:
    """A regular expression that is compiled when it is first used. Its copies are ordinary ones."""

    def __init__(self, pattern: Any, flags: int = 0) -> None:
        self._arguments = (pattern, flags)

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(re.compile(*self._arguments), name)
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return re.compile, self._arguments


def without_unused_work() -> contextlib.AbstractContextManager[None]:
    """Spare transformers two things that take most of its time for deferred tensors.

    It compiles a pattern for each conversion of every model that it knows, and for each tensor
    that it loads, though a model uses only a few. It also copies a converter for each tensor of
    each expert, and keeps only the first copy for each weight.
    """
    from transformers import core_model_loading

    copies: dict[int, tuple[Any, Any]] = {}  # Keeps the originals, so their ids stay unique.

    def deepcopy(original: Any, memo: Any = None) -> Any:
        _, last = copies.get(id(original), (None, None))
        if getattr(last, "layer_targets", True):  # A copy that is kept is given a target at once.
            last = copy.deepcopy(original, memo)
            copies[id(original)] = original, last
        return last

    lazy = types.SimpleNamespace(**{**vars(re), "compile": _LazyPattern})
    return _patching.attributes(core_model_loading, re=lazy, deepcopy=deepcopy)


def converts(model: Any, *, values_only: bool = False) -> bool:
    """Whether the files of such a model differ from its state dict, in names or in values."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    with without_unused_work():
        mapping = get_model_conversion_mapping(model, add_legacy=False)
    return any(isinstance(each, WeightConverter) or not values_only for each in mapping)


def revert_conversions(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, state)


@contextlib.contextmanager
def without_conversions() -> Iterator[None]:
    """Load a state dict that has the model's own names and layout, and not the published ones."""
    from transformers import modeling_utils

    with _patching.attributes(modeling_utils, get_model_conversion_mapping=lambda *_, **__: []):
        yield


def forget_conversions(model: Any) -> None:
    """Save the model in its class's published layout, whatever it was loaded from."""
    vars(model).pop("_weight_conversions", None)


def with_generation(kind: Any) -> Any:
    """Give `generate` to a class of remote code that expects it from `PreTrainedModel`."""
    from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

    return add_generation_mixin_to_remote_model(kind)


def is_model_class(kind: Any) -> bool:
    known = hasattr(kind, "_model_mapping") or hasattr(kind, "base_model_prefix")
    return isinstance(kind, type) and known


def chosen_by(auto: Any, config: Any) -> tuple[Any, Any]:
    """The class that an `Auto` class loads for a config, and its part of the config."""
    from transformers.models.auto.auto_factory import _get_model_class

    if type(config) not in auto._model_mapping:
        raise ValueError(
            f"{auto.__name__} has no class for a {config.model_type!r} model. "
            "Pass another model_class, or None for the one that the config names."
        )
    kind = _get_model_class(config, auto._model_mapping)
    is_for_text = config.sub_configs.get("text_config", False) == kind.config_class
    return kind, config.get_text_config() if is_for_text else config


def from_config(kind: Any, config: Any) -> Any:
    """Build the model in fp32, with the attention that `from_pretrained` would choose."""
    return kind._from_config(config, dtype=torch.float32)


def mark_as_loaded(tensor: Any) -> None:
    """Keep transformers' initialisers from overwriting the tensor."""
    tensor._is_hf_initialized = True


def files_named_by(config: Any) -> tuple[str | None, tuple[str, ...]]:
    """Return the weight file that a config names, if any, and its class's extra files."""
    from transformers import CONFIG_MAPPING

    if not isinstance(config, dict):
        return getattr(config, "transformers_weights", None), getattr(
            type(config), "extra_files", ()
        )
    name = config.get("model_type")
    kind = CONFIG_MAPPING[name] if isinstance(name, str) and name in CONFIG_MAPPING else None
    return config.get("transformers_weights"), getattr(kind, "extra_files", ())


def saving_here(model: Any) -> contextlib.AbstractContextManager[None]:
    """Let this rank save. Transformers saves only on global rank 0, which a mesh may not have."""
    return _patching.attributes(model, should_save_on_this_rank=bool)


@contextlib.contextmanager
def quiet(*, reports: bool = True) -> Iterator[None]:
    """Turn off transformers' progress bars, and with `reports=False` its warnings too."""
    from transformers.utils import logging as settings

    logger = logging.getLogger("transformers")
    bars, level = settings._tqdm_active, logger.level
    settings._tqdm_active = False
    if not reports:
        logger.setLevel(max(level, logging.ERROR))
    try:
        yield
    finally:
        settings._tqdm_active = bars
        logger.setLevel(level)
