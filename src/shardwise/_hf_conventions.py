"""Conventions of Hugging Face's models that sharding must respect. It imports none of them."""

import functools
import inspect
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

LOSS_DIVISOR = "num_items_in_batch"
"""A count that Trainer passes as a float tensor. It must not be rounded to the compute dtype."""


MARKED_AS_EXPERTS = "_shardwise_experts"
"""The attribute by which a module of the user's own joins transformers' convention for experts."""


def drops_layers(module: nn.Module) -> bool:
    """Whether it has `layerdrop`, which draws from the host's generator."""
    return bool(vars(module).get("layerdrop"))


def is_experts(module: nn.Module) -> bool:
    """Whether it is behind transformers' interface for experts, and so treats each token alone."""
    is_theirs = hasattr(type(module), "_apply_gate") and "is_transposed" in vars(module)
    return is_theirs or MARKED_AS_EXPERTS in vars(module)


def adapted_experts(module: nn.Module) -> list[Any]:
    """PEFT's wrappers around experts, outermost first, and then the experts. Empty for others."""
    chain = [module]
    while type(chain[-1]).__name__ == "ParamWrapper":
        chain.append(chain[-1].base_layer)  # type: ignore[arg-type]
    return chain if is_experts(chain[-1]) else []


def only_saves(method: str) -> bool:
    """Whether a model's method of this name only writes weights out, so one rank may call it."""
    return method.startswith(("save", "push_to_hub")) or "state_dict" in method


def is_transformers_save(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return name == "save_pretrained" and function.__module__.startswith("transformers.")


def has_own_adapters(model: nn.Module) -> bool:
    """Whether a transformers model has adapters from its own `add_adapter`."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


# Caches of keys and values


@functools.cache
def _takes_use_cache(kind: Any) -> bool:
    return "use_cache" in inspect.signature(kind.forward).parameters


def fills_cache(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """Transformers fills a cache even in training, which no block can repeat or share code with."""
    if len(args) > 2 or not _takes_use_cache(type(module)):  # type: ignore[arg-type]
        return False
    own = getattr(vars(module).get("_shardwise"), "calls", None)
    if own is not None and "forward" in own.own_methods:  # The user has replaced it.
        given = inspect.signature(own.own_methods["forward"]).parameters
        if "use_cache" not in given and all(e.kind is not e.VAR_KEYWORD for e in given.values()):
            return False
    return kwargs.get("use_cache") is None and kwargs.get("past_key_values") is None


def is_cache(value: Any) -> bool:
    return hasattr(value, "get_seq_length")


def holds_cache(values: Iterable[Any]) -> bool:
    return any(map(is_cache, values))


def has_cache(args: Any, kwargs: Any) -> bool:
    if not holds_cache((*args, *kwargs.values())):
        return False
    if torch.is_grad_enabled():
        warnings.warn(
            "Blocks that are given a cache of keys and values are neither recomputed nor "
            "compiled. Pass use_cache=False.",
            stacklevel=1,
        )
    return True


# Tied embeddings


def refuse_ties_broken_by_styles(model: Any) -> None:
    """`parallelize_module` gives each module a new weight, and the two would train apart."""
    if getattr(getattr(model, "config", None), "tie_word_embeddings", True) is False:
        return
    own = dict(model.named_parameters(remove_duplicate=False))
    for name, source in getattr(model, "all_tied_weights_keys", {}).items():
        if own.get(name) is not own.get(source) and name in own and source in own:
            raise ValueError(
                f"{name} is no longer tied to {source}, since parallelize_module gives each module "
                "a new weight. Tie them again before sharding, or pass tensor_plan instead. To "
                "train them apart, set config.tie_word_embeddings = False."
            )


def half_of_a_tie(model: nn.Module) -> str | None:
    """The name of a trainable weight that the config ties to one which has been cut out."""
    ties = getattr(model, "all_tied_weights_keys", None)
    if not ties or not getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        return None
    own = dict(model.named_parameters(remove_duplicate=False))
    halves = (own.keys() & pair for pair in ties.items())
    return next(
        (n for names in halves if len(names) == 1 for n in names if own[n].requires_grad), None
    )


def refuse_ties_broken_by_xla(model: nn.Module) -> None:
    if getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        head = getattr(model, "get_output_embeddings", lambda: None)()
        weight = getattr(head, "weight", None)
        if weight is not None and weight.device.type == "xla":
            names = model.named_parameters(remove_duplicate=False)
            if sum(each is weight for _, each in names) == 1:
                raise ValueError(
                    f"The config of this {type(model).__name__} ties its embeddings, and they are "
                    'separate, as .to("xla") leaves them. Call model.tie_weights() after moving '
                    "it, or shard it from the CPU. To train them apart, set "
                    "config.tie_word_embeddings = False."
                )
