"""Every private API of diffusers that loading and saving use."""

import contextlib
import logging
import re
from collections.abc import Iterator
from typing import Any

import torch

from shardwise import _patching


def kept_in_fp32(model: Any, dtype: torch.dtype | None) -> str | None:
    """A pattern for the names of what stays in fp32 when the model is in this dtype."""
    names = model._keep_in_fp32_modules or ()
    names = [names] if isinstance(names, str) else names
    # Diffusers compares each with the parts of a name, so one with a dot never matches.
    pattern = "|".join(re.escape(name) for name in names if "." not in name)
    is_half = dtype in (torch.float16, torch.bfloat16)
    return rf"(^|\.)({pattern})(\.|$)" if pattern and is_half else None


@contextlib.contextmanager
def reading(state: dict[str, Any]) -> Iterator[None]:
    """Have `from_pretrained`, which takes no state dict, find this one in any file."""
    from diffusers.models import modeling_utils

    dtype = torch.get_default_dtype()
    try:
        with _patching.attributes(modeling_utils, load_state_dict=lambda *_, **__: state):
            yield
    finally:
        torch.set_default_dtype(dtype)  # Diffusers leaves it changed if a constructor raises.


def set_origin(model: Any, path: str) -> None:
    model.register_to_config(_name_or_path=path)


def under_current_names(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """Rename old attention blocks, and drop the extra tensors that the class expects in files."""
    from diffusers import ModelMixin

    tensors = dict(tensors)
    ModelMixin._fix_state_dict_keys_on_load(model, tensors)  # A subclass's may edit the model.
    own, extra = model.state_dict().keys(), model._keys_to_ignore_on_load_unexpected or ()
    return {k: v for k, v in tensors.items() if k in own or not any(re.search(e, k) for e in extra)}


@contextlib.contextmanager
def quiet(*, reports: bool) -> Iterator[None]:
    """With `reports=False`, turn off diffusers' warnings."""
    logger = logging.getLogger("diffusers")
    level = logger.level
    logger.setLevel(level if reports else max(level, logging.ERROR))
    try:
        yield
    finally:
        logger.setLevel(level)
