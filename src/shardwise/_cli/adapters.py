"""LoRA and 4 bits for a model on the meta device, as PEFT and `from_pretrained` would add them."""

import argparse
import importlib.util
import warnings
from typing import Any

import torch

from shardwise import _hf_conventions
from shardwise._checkpoint import hf_quantized, hf_saving
from shardwise._cli.models import Example
from shardwise._planner.four_bits import hollow
from shardwise._planner.outline import note_sharded_here
from shardwise._quantized import modules, packing
from shardwise._quantized.schemes import FourBit

ALL = "all-linear"


def check(given: argparse.Namespace) -> None:
    if given.lora is None and given.lora_targets is not None:
        raise ValueError("--lora-targets needs the adapters' rank. Add it, as in --lora 16.")
    if given.lora is None and given.quantize:
        raise ValueError("Weights in 4 bits cannot train. Add adapters, as in --lora 16.")
    for flag in ("no_double_quant", "quantize_experts"):
        if vars(given)[flag] and not given.quantize:
            raise ValueError(f"--{flag.replace('_', '-')} needs --quantize. Add --quantize nf4.")
    if given.lora and (given.tensor or 1) > 1:
        raise ValueError("--lora cannot be planned with a tensor axis. Leave --tensor out.")


def read_targets(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    if not names or (ALL in names and names[1:]):
        raise ValueError(f"Use {ALL} alone, or names of modules, such as q_proj,v_proj.")
    return names


def adapted(example: Example, given: argparse.Namespace) -> Example:
    """The model is changed in place."""
    model, words = example.model, list(example.assumptions)
    config = _four_bits(example.quantization, given)
    if config is not None:
        _quantize(model, config, given)
    elif example.quantization is not None:
        words.append("no quantization, though the config has one")
    if given.lora:
        targets = given.lora_targets or [ALL]
        note_sharded_here(model, given.units)
        _add_lora(model, given.lora, targets)
        trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
        words.append(
            f"LoRA of rank {given.lora} on {', '.join(targets)}, without dropout, and that only "
            f"its {trained:,} parameters train"
        )
    return example._replace(assumptions=words)


def _need(package: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ImportError(f"{purpose} needs {package}. Run `pip install {package}`.")


def _four_bits(saved: Any, given: argparse.Namespace) -> Any:
    """Transformers' config. Files that are in 4 bits stay so, as in `from_pretrained`."""
    is_saved = bool(given.lora) and isinstance(saved, dict) and packing.is_four_bit(saved)
    if saved is not None and given.quantize:
        cure = "Leave --quantize out." if is_saved else "Plan the unquantized model instead."
        raise ValueError(f"{given.model} is quantized already, as its config says. {cure}")
    if not is_saved and not given.quantize:
        return None
    _need("bitsandbytes", "A plan for 4 bits")
    from transformers import BitsAndBytesConfig

    if is_saved:
        try:
            return BitsAndBytesConfig.from_dict(saved)
        except (TypeError, AttributeError) as error:
            raise ValueError(f"The quantization_config is not valid ({error}).") from error
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=given.quantize,
        bnb_4bit_use_double_quant=not given.no_double_quant,
        bnb_4bit_compute_dtype=_COMPUTE.get(given.precision, given.dtype),
    )


_COMPUTE = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def _quantize(model: Any, config: Any, given: argparse.Namespace) -> None:
    kind = type(model).__name__
    if not hf_saving.is_transformers(model):
        raise ValueError(f"4 bits are planned only for transformers' models, unlike a {kind}.")
    from bitsandbytes.nn import Linear4bit, Params4bit
    from transformers.quantizers import AutoHfQuantizer

    def scheme_of(*shape: int) -> FourBit:
        settings = config.bnb_4bit_quant_type, blocksize, config.bnb_4bit_use_double_quant
        return FourBit(shape, given.dtype, *settings)

    blocksize = Params4bit().blocksize
    hf_quantized.with_layers(model, AutoHfQuantizer.from_config(config, pre_quantized=False))
    for each in list(model.modules()):
        if isinstance(each, Linear4bit):
            scheme = scheme_of(each.out_features, each.in_features)
            modules.as_linear(each, hollow(scheme), scheme)
    layers = [pair for pair in model.named_modules() if _hf_conventions.is_experts(pair[1])]
    if given.quantize_experts and not layers:
        raise ValueError(f"--quantize-experts needs stacked experts, and a {kind} has none.")
    for path, layer in layers if given.quantize_experts else ():
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight.dim() == 3:
                packing.check_experts(f"{path}.{name}", layer, scheme := scheme_of(*weight.shape))
                modules.as_parametrized(layer, name, hollow(scheme), scheme)


def _add_lora(model: Any, rank: int, targets: list[str]) -> None:
    _need("peft", "--lora")
    from peft import LoraConfig, get_peft_model

    paths = [f".{name}" for name, _ in model.named_modules()]
    for target in () if targets == [ALL] else targets:
        if not any(each.endswith(f".{target}") for each in paths):  # PEFT would pass over it.
            linears = (n for n, m in model.named_modules() if hasattr(m, "out_features"))
            known = ", ".join(sorted({each.rpartition(".")[2] for each in linears}))
            raise ValueError(
                f"--lora-targets: the model has no module {target!r:.60}. Use {ALL}, or names "
                f"such as: {known:.300}"
            )
    config = LoraConfig(r=rank, target_modules=ALL if targets == [ALL] else targets)
    try:
        with torch.device("meta"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            get_peft_model(model, config)
    except Exception as error:
        text = " ".join(str(error).split())[:300]
        raise ValueError(
            f"PEFT cannot add LoRA to {', '.join(targets)} ({type(error).__name__}: {text}). Name "
            "linear layers in --lora-targets."
        ) from error
