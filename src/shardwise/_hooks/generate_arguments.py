"""What the arguments of transformers' `generate` say about the memory that it will need."""

from typing import Any

import torch
from torch import nn

_STATEFUL = (
    *("streamer", "past_key_values", "logits_processor", "stopping_criteria", "synced_gpus"),
    *("prefix_allowed_tokens_fn", "custom_generate", "assistant_model"),
)


def generates(module: nn.Module) -> bool:
    """Whether its `generate` takes transformers' arguments."""
    return hasattr(getattr(module, "config", None), "get_text_config")


def can_generate_again(args: Any, kwargs: Any) -> bool:
    """Whether a `generate` that failed has left no trace in its arguments."""
    return len(args) <= 2 and not any(
        kwargs.get(name) is not None and kwargs[name] is not False for name in _STATEFUL
    )


def bytes_to_generate(model: Any, args: Any, kwargs: Any, itemsize: int) -> int | None:
    """A generous estimate of the cache at its longest, and of the activations. `None`: unknown."""
    given = args[1] if len(args) > 1 else kwargs.get("generation_config")
    configs = (given, getattr(model, "generation_config", None))

    def setting(name: str) -> Any:
        found = (kwargs.get(name), *(getattr(each, name, None) for each in configs))
        return next((each for each in found if each is not None), 0)

    names = ("inputs", "input_ids", "inputs_embeds", "input_features", "pixel_values")
    inputs = (*args[:1], *map(kwargs.get, names))
    prompt = next((e for e in inputs if isinstance(e, torch.Tensor) and e.dim() > 1), None)
    if prompt is None or setting("output_attentions") or kwargs.get("assistant_model") is not None:
        return None
    try:
        text = model.config.get_text_config(decoder=True)
        hidden, layers, heads = text.hidden_size, text.num_hidden_layers, text.num_attention_heads
        key_heads = getattr(text, "num_key_value_heads", None) or heads
        keys = key_heads * (getattr(text, "head_dim", None) or hidden // heads)
        rows = len(prompt) * max(setting("num_beams"), setting("num_return_sequences"), 1)
        new = setting("max_new_tokens") or setting("max_length") or text.max_position_embeddings
        first = prompt.shape[1]
        longest = max(first + new, setting("max_cache_len"))
        # A cache that grows is copied for each token, and leaves gaps. So it counts twice.
        cache = 2 * 2 * layers * keys * longest * itemsize
        states = layers * hidden * longest * itemsize if setting("output_hidden_states") else 0
        at_once = longest if setting("use_cache") is False else first
        inner = getattr(text, "intermediate_size", None) or 4 * hidden
        activations = 4 * at_once * (8 * hidden + 4 * inner + heads * at_once)
        kept_logits = new * (bool(setting("output_scores")) + bool(setting("output_logits")))
        logits = 4 * text.vocab_size * (16 + kept_logits)
        return int(rows * (cache + states + activations + logits))
    except (AttributeError, TypeError, ValueError):  # An unusual config, or a bad argument.
        return None
