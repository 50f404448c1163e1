"""Building a model on the meta device, with example inputs, from its name or folder."""

import contextlib
import inspect
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._checkpoint import hf_configs, hf_private, hub
from shardwise._checkpoint.hf_saving import CONFIG
from shardwise._cli import diffusion, limits
from shardwise._cli.diffusion import floats
from shardwise._files import storage
from shardwise._files.checks import BadFileError
from shardwise._files.storage import Location
from shardwise._files.store_folder import open_folder
from shardwise._transforms.precision.casts import Cast

MAX_TENSORS = 100_000
SEQUENCE, LATENTS, TEXT = 2048, 4096, 256
"""The default numbers of tokens."""
_PIPELINE = ("transformer", "unet")
"""The subfolders in which a diffusers pipeline keeps the model that is trained."""
_ONE_LABEL = re.compile(r"For(Sequence|Image|Audio|Video)Classification")
_LABELS_FOR_TOKENS = re.compile(r"LM|Generation|TokenClassification")


class Shape(NamedTuple):
    batch: int
    sequence: int | None
    text: int | None
    """Tokens of the prompt, for a diffusion model."""


class Example(NamedTuple):
    model: nn.Module
    inputs: list[dict[str, Any]]
    """Candidate inputs, the likeliest first."""
    assumptions: list[str]
    too_long: str | None = None
    """Why the model may refuse the sequence."""
    quantization: Any = None
    """The config's `quantization_config`, which the model is built without."""


def find_config(name: str, subfolder: str | None, revision: str | None) -> Location:
    path = storage.read_path(name, "plan")
    places = [subfolder] if subfolder else ["", *_PIPELINE]
    if revision and path.exists():
        raise ValueError(f"--revision is for a name on the hub, and {path} is a local path.")
    if path.is_file() and subfolder:
        raise ValueError(f"--subfolder is for a folder or a name on the hub, and {path} is a file.")
    if path.is_file():
        return path
    if path.is_dir():
        files = [path / place / CONFIG for place in places]
        if (found := next((each for each in files if each.exists()), None)) is None:
            raise FileNotFoundError(f"{files[0]} is missing. Pass a model's folder or its config.")
        return found
    if not hub.NAME.fullmatch(name):
        raise FileNotFoundError(f"There is no folder {path}. Check the path.")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for place in places:
        try:
            return Path(hf_hub_download(name, CONFIG, subfolder=place or None, revision=revision))
        except Exception as error:
            problem = type(error).__name__
            if not isinstance(error, EntryNotFoundError):
                break
    raise FileNotFoundError(
        f"There is no folder {path}, and the hub gives no {CONFIG} for {name} ({problem}). Check "
        "the name. A gated model needs `hf auth login`."
    )


@contextlib.contextmanager
def _building(label: str) -> Iterator[None]:
    tensors = iter(range(MAX_TENSORS))

    def count(*_: Any) -> None:
        if next(tensors, None) is None:
            raise ValueError(f"it has more than {MAX_TENSORS:,} parts")

    def hollow(module: nn.Module, name: str, weight: nn.Parameter) -> None:
        if not weight.is_meta:  # `torch.FloatTensor(...)` ignores the default device.
            empty = nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
            torch.utils.swap_tensors(weight, empty)

    on_module = nn.modules.module.register_module_module_registration_hook
    on_parameter = nn.modules.module.register_module_parameter_registration_hook
    try:
        with torch.device("meta"), on_module(count), on_parameter(hollow):
            yield
    except Exception as error:
        text = " ".join(str(error).split())[:300]
        raise BadFileError(
            f"The model of {label} cannot be built ({type(error).__name__}: {text})."
        ) from error


def example_of(
    path: Location, shape: Shape, dtype: torch.dtype, code: dict[str, Any] | None
) -> Example:
    """`code` says where to find the model's own code, if the user trusts it."""
    with contextlib.closing(open_folder(path.parent)) as folder:
        config = folder.read_json(path.name)
    limits.check(config, str(path))
    if "_class_name" in config and "model_type" not in config:
        kind = diffusion.class_of(config, str(path))
        with limits.deadline(config, str(path)), _building(str(path)):
            model = kind.from_config(config)
        tokens = shape.sequence or LATENTS, shape.text or TEXT
        example = Example(model, diffusion.inputs_for(model, shape.batch, *tokens), [])
    else:
        with limits.deadline(config, str(path)):
            model = _of_transformers(config, str(path), code)
        example = _example_for(model, shape)
    if shape.text and "encoder_hidden_states" not in example.inputs[0]:
        raise ValueError(f"--text-tokens is for a diffusion model with a prompt, unlike {path}.")
    for each in example.model.parameters():
        each.data = each.data.to(dtype) if each.is_floating_point() else each.data
    inputs = [Cast(dtype)(each) for each in example.inputs]
    return example._replace(inputs=inputs, quantization=config.get("quantization_config"))


def _example_for(model: Any, shape: Shape) -> Example:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    positions = positions if isinstance(positions, int) and positions > 0 else math.inf
    sequence = shape.sequence or int(min(SEQUENCE, positions))
    inputs, words = _inputs_for(model, shape.batch, sequence), ["no key-value cache"]
    if (name := model.main_input_name) in ("pixel_values", "input_features"):
        words.append(f"{name} of the config's size, whatever --sequence is")
    if "input_ids" not in inputs or sequence <= positions:
        return Example(model, [inputs], words)
    words.append(f"that the model takes more tokens than its config's {positions:,} positions")
    too_long = f"--sequence {sequence} is more than the model's {positions:,} positions."
    return Example(model, [inputs], words, too_long)


def _of_transformers(raw: dict[str, Any], label: str, code: dict[str, Any] | None) -> Any:
    import transformers

    kind = raw.get("model_type")
    if not isinstance(kind, str):
        raise BadFileError(f'{label} has no "model_type" or "_class_name" to say what model it is.')
    code = code if "auto_map" in raw else None
    if kind not in transformers.CONFIG_MAPPING and code is None:
        cure = "Check its spelling, or upgrade transformers."
        if "auto_map" in raw:
            cure = "It comes with code of its own, which --trust-remote-code runs."
        raise BadFileError(
            f"{label} has the model_type {kind!r:.60}, which transformers "
            f"{transformers.__version__} does not know. {cure}"
        )
    plain = {key: value for key, value in raw.items() if key != "quantization_config"}
    with hf_private.quiet(reports=False):
        config, _ = hf_configs.read_configs({CONFIG: plain}, label, None, {}, code)
        built, config = hf_configs.concrete(None, config, label, code)
        for each in (config, config.get_text_config()):
            each.use_cache = False
        with _building(label):
            return hf_private.from_config(built, config)


def _tokens(*shape: int) -> Tensor:
    """Token ids of 1, since 0 is often the padding token."""
    return torch.ones((), dtype=torch.long).expand(shape)


def _inputs_for(model: Any, batch: int, sequence: int) -> dict[str, Any]:
    config, name, kind = model.config, model.main_input_name, type(model).__name__
    takes = inspect.signature(model.forward).parameters
    tokens = _tokens(batch, sequence)
    inputs: dict[str, Any] = {"input_ids": tokens} if "input_ids" in takes else {}
    vision = getattr(config, "vision_config", config)
    if name == "pixel_values" or (vision is not config and not model.can_generate()):
        side = getattr(vision, "image_size", 224)
        sides = side if isinstance(side, (list, tuple)) else (side, side)
        inputs["pixel_values"] = floats(batch, getattr(vision, "num_channels", 3), *sides)
    elif name == "input_features":
        frames = 2 * getattr(config, "max_source_positions", sequence)
        inputs[name] = floats(batch, getattr(config, "num_mel_bins", 80), frames)
    elif name == "input_values":
        inputs[name] = floats(batch, sequence)
    if "start_positions" in takes:
        inputs |= {"start_positions": _tokens(batch), "end_positions": _tokens(batch)}
    elif "labels" in takes and _ONE_LABEL.search(kind) and config.num_labels > 1:
        inputs["labels"] = _tokens(batch)
    elif "labels" in takes and (_LABELS_FOR_TOKENS.search(kind) or model.can_generate()):
        inputs["labels"] = tokens
    elif "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = tokens
    return inputs
