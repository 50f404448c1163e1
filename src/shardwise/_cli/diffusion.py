"""Example inputs for diffusers models, whose forward signatures differ from class to class."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor

from shardwise._files.checks import BadFileError

_TEXT_WIDTHS = (
    *("joint_attention_dim", "caption_channels", "text_embed_dim", "text_dim"),
    *("encoder_hid_dim", "cross_attention_dim", "cap_feat_dim"),
)


def class_of(config: dict[str, Any], label: str) -> Any:
    try:
        import diffusers
    except ImportError:
        raise ImportError(f"{label} is a config of diffusers. Install diffusers.") from None
    name = config["_class_name"]
    kind = getattr(diffusers, name, None) if isinstance(name, str) else None
    if not isinstance(kind, type) or not issubclass(kind, diffusers.ModelMixin):
        raise BadFileError(
            f"{label} names the class {name!r:.60}, which is no model of diffusers "
            f"{diffusers.__version__}. For a pipeline, pass the folder of its transformer or UNet."
        )
    return kind


def floats(*shape: int) -> Tensor:
    return torch.empty(shape, device="meta")


def _setting(config: Any, *names: str) -> Any:
    value = next((config[name] for name in names if config.get(name)), None)
    return value[-1] if isinstance(value, (list, tuple)) else value


def inputs_for(model: Any, batch: int, sequence: int, text: int) -> list[dict[str, Any]]:
    """Return candidate inputs: latents as an image, as tokens, and as video in two dim orders."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    patch = _setting(config, "patch_size") or 1
    channels = _setting(config, "in_channels") or 4
    height = next(each for each in range(math.isqrt(sequence), 0, -1) if sequence % each == 0)
    image = (height * patch, sequence // height * patch)
    frames = _setting(config, "patch_size_t") or 1
    width, pooled = _setting(config, *_TEXT_WIDTHS), _setting(config, "pooled_projection_dim")
    has_classes = _setting(config, "num_embeds_ada_norm", "num_class_embeds")
    numbers = torch.ones(batch, dtype=torch.long)
    known = {
        "timestep": numbers,
        "encoder_hidden_states": width and floats(batch, text, width),
        "pooled_projections": pooled and floats(batch, pooled),
        "class_labels": numbers if has_classes else None,
        "guidance": floats(batch) if config.get("guidance_embeds") else None,
        "img_ids": floats(sequence, 3),
        "txt_ids": floats(text, 3),
        "img_shapes": [[(1, height, sequence // height)]] * batch,
        "added_cond_kwargs": _added(config, batch),
    }
    for name in ("encoder_attention_mask", "encoder_hidden_states_mask"):
        if name in takes and takes[name].default is inspect.Parameter.empty:
            known[name] = torch.ones(batch, text, dtype=torch.bool)
    others = {name: value for name, value in known.items() if name in takes and value is not None}
    shapes = [(channels, *image), (sequence, channels), (channels, frames, *image)]
    shapes.append((frames, channels, *image))
    return [{next(iter(takes)): floats(batch, *shape), **others} for shape in shapes]


def _added(config: Any, batch: int) -> dict[str, Tensor] | None:
    if config.get("addition_embed_type") == "text_time":
        times = 6 * config["addition_time_embed_dim"]
        pooled = config["projection_class_embeddings_input_dim"] - times
        return {"text_embeds": floats(batch, pooled), "time_ids": floats(batch, 6)}
    if config.get("norm_type") == "ada_norm_single":
        return {"resolution": floats(batch, 2), "aspect_ratio": floats(batch, 1)}
    return None
