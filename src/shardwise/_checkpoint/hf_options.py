"""The keywords that `from_pretrained` shares with those of transformers and diffusers."""

import os
from dataclasses import dataclass
from typing import Any

from shardwise._checkpoint import diffusers_loading, hf_private, hf_quantized, hub

_LOADING = (
    *("attn_implementation", "experts_implementation", "key_mapping", "fusion_config"),
    *("use_kernels", "kernel_config", "kernels_mode", "allow_all_kernels"),
)
_SAME_EITHER_WAY = ("low_cpu_mem_usage", "disable_mmap")
"""They choose how a library reads its files, and not what the model is."""
_UNSUPPORTED = {
    "Shards are put on each rank's device. For host memory, pass offload=True.": (
        *("device_map", "max_memory", "offload_folder", "offload_state_dict", "offload_buffers"),
    ),
    "Pass mesh and tensor_plan instead.": (
        *("tp_plan", "tp_size", "device_mesh", "distributed_config", "parallel_config"),
    ),
    "GGUF files cannot be sharded. Use the model's safetensors.": ("gguf_file",),
    "Load the model with its library, and pass it to shardwise.shard.": (
        *("state_dict", "adapter_kwargs", "use_flashpack"),
    ),
    "Set HTTPS_PROXY instead.": ("proxies",),
}
"""By their cure, the keywords that are accepted only when they are off."""


@dataclass(frozen=True)
class HfOptions:
    kind: Any
    """The model's class, an `Auto` class of transformers, or `None`."""
    fetching: dict[str, Any]
    """For the hub."""
    loading: dict[str, Any]
    """For transformers' `from_pretrained`."""
    settings: dict[str, Any]
    """All other keywords, which are for the config or the constructor."""
    config: Any = None
    generation_config: Any = None
    variant: str | None = None
    use_safetensors: bool | None = None
    trust_remote_code: bool = False
    code_revision: str | None = None
    ignore_mismatched_sizes: bool = False
    output_loading_info: bool = False
    quantization_config: Any = None
    quantize_experts: bool = False

    def for_diffusers(self) -> dict[str, Any]:
        """The constructor's keywords. Those of transformers are among them, to be refused."""
        configs = {"config": self.config, "generation_config": self.generation_config}
        if self.quantization_config is not None or self.quantize_experts:
            raise ValueError(
                "from_pretrained() takes quantization_config only for transformers' models. Load "
                "this one with diffusers, and pass it to shardwise.shard."
            )
        return self.settings | self.loading | {k: v for k, v in configs.items() if v is not None}


def read(kind: Any, given: dict[str, Any]) -> HfOptions:
    from transformers import GenerationConfig, PreTrainedConfig

    kind = None if diffusers_loading.is_auto_class(kind) else kind
    if not (
        kind is None or hf_private.is_model_class(kind) or diffusers_loading.is_model_class(kind)
    ):
        raise ValueError(
            f"model_class={kind!r:.80} is not a class of transformers or diffusers. "
            "Pass one such as AutoModelForCausalLM, or None."
        )
    rest = {key: value for key, value in given.items() if key not in _SAME_EITHER_WAY}
    for cure, keys in _UNSUPPORTED.items():
        for key in keys:
            if (value := rest.pop(key, None)) is not None and value is not False and value != {}:
                raise ValueError(f"from_pretrained() does not support {key}={value!r:.60}. {cure}")
    if rest.pop("weights_only", True) is False:
        raise ValueError("shardwise never runs a pickle. Leave weights_only=False out.")
    types: dict[str, Any] = {
        "config": (PreTrainedConfig, str, os.PathLike),
        "generation_config": GenerationConfig,
        **dict.fromkeys(("variant", "code_revision"), str),
        **dict.fromkeys(("use_safetensors", "trust_remote_code"), int),
        **dict.fromkeys(("ignore_mismatched_sizes", "output_loading_info"), int),
        "quantization_config": object,
        "quantize_experts": int,
    }
    fetching, loading, named = (
        {key: value for key in keys if (value := rest.pop(key, None)) is not None}
        for keys in (hub.OPTIONS, _LOADING, types)
    )
    for key, value in named.items():
        if not isinstance(value, types[key]):
            raise ValueError(f"{key}={value!r:.60} has the wrong type. Pass it as to transformers.")
    hf_quantized.check_config(named.get("quantization_config"), "With this quantization_config, it")
    return HfOptions(kind, fetching, loading, rest, **named)
