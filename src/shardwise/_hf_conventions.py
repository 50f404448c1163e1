"""Conventions of Hugging Face's models that sharding must respect. It imports none of them."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

LOSS_DIVISOR = "num_items_in_batch"
"""A count that Trainer passes as a float tensor. It must not be rounded to the compute dtype."""


def drops_layers(module: nn.Module) -> bool:
    """Whether it has `layerdrop`, which draws from the host's generator."""
    return bool(vars(module).get("layerdrop"))


def check_method(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """Before a method runs on shards. This one would fail on rank 0, and leave the rest waiting."""
    if name != "save_pretrained" or kwargs.get("state_dict", args[2:]) not in (None, (), (None,)):
        return
    if getattr(function, "__module__", "").startswith("transformers."):
        raise RuntimeError(
            "save_pretrained cannot write shards. Call shardwise.export(path, model) on "
            "every rank, which writes the same files."
        )


# Caches of keys and values


@functools.cache
def _takes_use_cache(kind: Any) -> bool:
    return "use_cache" in inspect.signature(kind.forward).parameters


def fills_cache(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """Transformers fills a cache even in training, which no block can repeat or share code with."""
    if len(args) > 2 or not _takes_use_cache(type(module)):  # type: ignore[arg-type]
        return False
    return kwargs.get("use_cache") is None and kwargs.get("past_key_values") is None


def has_cache(args: Any, kwargs: Any) -> bool:
    if not any(hasattr(each, "get_seq_length") for each in (*args, *kwargs.values())):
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
