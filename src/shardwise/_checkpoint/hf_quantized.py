"""Transformers' models in bitsandbytes' 4 bits, loaded without being read.

Transformers loads deferred matrices, by all its rules for names and shapes. Its quantizer chooses
the layers. Their weights then become bytes that are computed when a rank reads its part.
"""

import copy
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _hf_conventions
from shardwise._files import deferred
from shardwise._files.checks import MismatchError
from shardwise._files.deferred import Deferred
from shardwise._files.stored import Stored
from shardwise._quantized import files, modules, packing
from shardwise._quantized.schemes import FourBit

Place = Callable[[Stored], Tensor]
"""Makes the frozen parameter that stands for bytes which have not been read."""


def check_config(config: Any, what: str) -> None:
    if config not in (None, {}) and not packing.is_four_bit(config):
        method = packing.method_of(config)
        cure = "Load it with transformers, and pass it to shardwise.shard."
        raise ValueError(
            f"{what} is quantized with {method}, which from_pretrained() cannot shard. "
            + (cure if method == "torchao" else "Use bitsandbytes' 4 bits, or unquantized weights.")
        )


def take_quantizer(config: Any, asked: Any) -> tuple[Any, Any]:
    """Return the config of the unquantized model, and the quantizer or `None`. The files' wins."""
    saved = getattr(config, "quantization_config", None)
    if not saved and asked is None:
        return config, None
    from transformers.quantizers import AutoHfQuantizer

    config = copy.deepcopy(config)
    if saved:
        del config.quantization_config
        asked = AutoHfQuantizer.merge_quantization_configs(saved, asked)
    quantizer = AutoHfQuantizer.from_config(asked, pre_quantized=bool(saved))
    quantizer.validate_environment(device_map=None, weights_only=True)
    return config, quantizer


def _linears(model: nn.Module) -> Iterator[tuple[str, Any]]:
    named = model.named_modules()
    return (pair for pair in named if packing.is_a(pair[1], "bitsandbytes.", "Linear4bit"))


def _is_transposed(linear: Any) -> bool:
    return not issubclass(linear.source_cls, nn.Linear)  # As GPT-2's layers are.


def expect_matrices(model: nn.Module, dtype: torch.dtype, *, is_saved: bool) -> None:
    """Let the 4-bit layers of a model that is about to load take plain matrices."""
    for _, each in _linears(model):
        shape = (each.out_features, each.in_features)
        shape = shape[::-1] if _is_transposed(each) and not is_saved else shape
        each.weight = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), False)


def with_layers(model: Any, quantizer: Any) -> None:
    """Put the quantizer's layers into a model that has loaded, with the matrices as they are."""
    before = dict(model.named_modules())
    quantizer.preprocess_model(
        model=model, dtype=model.dtype, device_map=None, checkpoint_files=None
    )
    for name, each in _linears(model):
        each.weight, each.bias = before[name].weight, before[name].bias
        each.train(before[name].training)
    model.hf_quantizer = quantizer
    quantizer.postprocess_model(model)


def refuse_transposed(model: nn.Module) -> None:
    """Refuse saved GPT-2 layers, whose square matrices would load transposed in silence."""
    if any(type(each).__name__ == "Conv1D" for each in model.modules()):
        raise MismatchError(
            f"The Conv1D layers of a {type(model).__name__} cannot be read from 4-bit files. "
            "Pass its unquantized weights, and quantization_config."
        )


def _bytes_for(
    weight: Tensor, config: Any, dtype: torch.dtype, place: Place, *, transposes: bool = False
) -> tuple[Tensor, FourBit]:
    origin = deferred.stored_of(weight)
    while isinstance(origin, deferred.Cast):
        origin = origin.origins[0]
    if isinstance(origin, files.Dequantizing):
        return place(origin.packed), origin.packed.scheme
    source = deferred.stored_of(weight.detach().T if transposes else weight)
    scheme = FourBit(
        source.shape,
        dtype,
        config.bnb_4bit_quant_type,
        _blocksize(),
        config.bnb_4bit_use_double_quant,
    )
    stored = files.Quantizing(source, scheme)
    # A new layer has other values on each rank, until it gets the first rank's.
    is_new = not isinstance(weight, Deferred)
    return nn.Parameter(stored.get(), False) if is_new else place(stored), scheme


def _blocksize() -> int:
    from bitsandbytes.nn import Params4bit

    return Params4bit().blocksize


def quantize_later(
    model: nn.Module,
    config: Any,
    place: Place,
    dtype_of: Callable[[Any], torch.dtype] = lambda weight: weight.dtype,
    *,
    experts: bool = False,
) -> None:
    for _, each in _linears(model):
        weight, transposes = each.weight, _is_transposed(each)
        found = _bytes_for(weight, config, dtype_of(weight), place, transposes=transposes)
        modules.as_linear(each, *found)
    layers = [pair for pair in model.named_modules() if _hf_conventions.is_experts(pair[1])]
    if experts and not layers:
        raise ValueError(
            f"quantize_experts=True needs stacked experts, and a {type(model).__name__} has none. "
            "Leave it out."
        )
    skipped = config.llm_int8_skip_modules or ()
    for path, layer in layers if experts else ():
        if any(re.match(each, path) or path.endswith(each) for each in skipped):
            continue
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight.dim() == 3:
                packed, scheme = _bytes_for(weight, config, dtype_of(weight), place)
                packing.check_experts(f"{path}.{name}", layer, scheme)
                modules.as_parametrized(layer, name, packed, scheme)
