"""Letting diffusers load a model whose weights stay in their files.

As with transformers, its own `from_pretrained` runs on deferred tensors. So its rules for old
names, dtypes and buffers apply, and none is repeated here.
"""

import copy
import inspect
import json
import math
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise._checkpoint import diffusers_private, hf_saving
from shardwise._checkpoint.hf_saving import CONFIG
from shardwise._files import checks, sources
from shardwise._files.checks import BadFileError, MismatchError
from shardwise._files.sources import Source
from shardwise._files.stored import Stored


def is_auto_class(kind: Any) -> bool:
    module = sys.modules.get("diffusers.models.auto_model")
    return module is not None and kind is module.AutoModel


def is_model_class(kind: Any) -> bool:
    base = getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", ())
    return isinstance(kind, type) and issubclass(kind, base) and hasattr(kind, "from_config")


def is_config(config: dict[str, Any]) -> bool:
    return "_class_name" in config and "transformers_version" not in config


def class_of(config: dict[str, Any], label: str, code: dict[str, Any] | None = None) -> Any:
    """The class that a config names. `code` says where to find its own, if the user trusts it."""
    try:
        import diffusers
    except ImportError:
        raise ImportError(f"{label} is a config of diffusers. Install diffusers.") from None
    from diffusers.utils.dynamic_modules_utils import get_class_from_dynamic_module

    name, reference = config.get("_class_name"), config.get("auto_map", {}).get("AutoModel")
    if code and reference:
        module, name = reference.split(".")
        where = {key: value for key, value in code.items() if key != "code_revision"}
        where["revision"] = code.get("code_revision") or code.get("revision")
        return get_class_from_dynamic_module(
            **where, module_file=f"{module}.py", class_name=name, trust_remote_code=True
        )
    if reference or not is_model_class(kind := getattr(diffusers, str(name), None)):
        cure = "Pass trust_remote_code=True to run its own code, or" if reference else "Upgrade, or"
        raise ValueError(
            f"{label} names the class {name!r:.60}, which is no model of diffusers "
            f"{diffusers.__version__}. {cure} pass the class as model_class."
        )
    return kind


def build(
    kind: Any, config: dict[str, Any], source: Source, dtype: Any, settings: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the model and diffusers' report. Loaded tensors are `Deferred`, and others meta."""
    for name in sorted(settings.keys() - inspect.signature(kind.__init__).parameters.keys()):
        raise ValueError(
            f"from_pretrained() has no option {name!r}: it is neither one of shard()'s nor a "
            f"setting of {kind.__name__}. Check its spelling."
        )
    tensors = {name: each for name, each in source.weights().items() if isinstance(each, Stored)}
    with (
        tempfile.TemporaryDirectory() as folder,  # This rank may not have the files on disk.
        diffusers_private.reading(hf_saving.as_deferred(tensors)),
    ):
        Path(folder, CONFIG).write_text(json.dumps(config))
        Path(folder, f"{sources.DIFFUSERS}.safetensors").touch()
        options = {"output_loading_info": True, "ignore_mismatched_sizes": True, **settings}
        try:
            return kind.from_pretrained(folder, torch_dtype=dtype, **options)
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise BadFileError(
                f"diffusers cannot build a {kind.__name__} for {source.label} from its config: "
                f"{type(error).__name__}: {error}"
            ) from error


def initialise_new(
    model: nn.Module, report: dict[str, Any], label: str, init: Callable[..., Any] | None
) -> None:
    """Give values to the parameters that the files lack, or have in another shape."""
    new = [name for name, each in model.named_parameters() if each.is_meta]
    loaded = {k.rpartition(".")[0] for k, each in model.named_parameters() if not each.is_meta}
    lost = [
        name
        for name in new
        if name in report["missing_keys"] and (init is None or name.rpartition(".")[0] in loaded)
    ]
    if lost:
        raise MismatchError(
            f"{label} lacks {checks.some(lost)}, which {type(model).__name__} needs. Copy or "
            "download it again. If entire modules are new, pass init= to initialise them."
        )
    if init is not None and not (new and callable(init)):
        raise ValueError(
            "init= takes a function for the modules that the files lack. "
            f"It is {init!r:.60}, and the model has {len(new)} new parameters."
        )
    for path in dict.fromkeys(name.rpartition(".")[0] for name in new):
        module = model.get_submodule(path)
        own = [name for name, each in module.named_parameters(recurse=False) if each.is_meta]
        twin = _initialised_twin(module, own, init)
        for name in own:
            value = twin.get_parameter(name)
            if value.is_meta or value.isnan().any():
                raise ValueError(
                    f"{label} has no values that fit {f'{path}.{name}'.lstrip('.')}, and nothing "
                    "initialises it. Pass an init= that does."
                )
            setattr(module, name, value)


def _initialised_twin(module: nn.Module, new: list[str], init: Any) -> nn.Module:
    """A copy with values for `new` alone, so that an initialiser cannot change what was loaded."""
    copies: dict[int, Any] = {
        id(each): torch.empty(each.shape, dtype=each.dtype, device="meta")
        for each in (*module.parameters(), *module.buffers())
    }
    for each in map(module.get_parameter, new):
        unset = torch.full(each.shape, math.nan, dtype=each.dtype)
        copies[id(each)] = nn.Parameter(unset, each.requires_grad)
    twin: Any = copy.deepcopy(module, copies)
    with torch.no_grad():
        if hasattr(twin, "reset_parameters"):
            twin.reset_parameters()
        if init is not None:
            init(twin)
    return twin
